"""Damages model files at random: `python -m tests.files.fuzz [CASES [SEED]]`.

Each must load, or be refused in one line, under a cap on memory. The absurd files come first.
"""

import contextlib
import copy
import json
import math
import random
import resource
import shutil
import struct
import sys
import tempfile
import time
import traceback
import warnings
from pathlib import Path

import numpy as np

import jaxops
from jaxops._files.gguf import container
from jaxops._models.saving import save_gguf
from tests.files import absurd, samples, vocabularies
from tests.files.test_nvfp4_checkpoints import DOWN, uniform, write
from tests.models import scripted
from tests.models.test_loading import write_shards

MEMORY_CAP = 600 << 20
EDGES = [0, 1, 2, 3, 255, 4097, 2**16, 2**31 - 1, 2**31, 2**32 - 1, 2**40, 2**63, 2**64 - 1]
TEXTS = ["", "a\nb", "\0", "../x", "/etc", "\ud800", "é" * 5000, "none", "llama", "mamba2", "F16"]
WILD_JSON = [
    *EDGES, *TEXTS, -1, 10**400, 0.5, 1e-320, 1e308, math.nan, math.inf, None, True, False, [], {},
    [[]], [1, 10**400], [0, 0], ["a"], {"a": None}, {"__float__": "x"}, {"__float__": 10**400},
]  # fmt: skip
WILD_GGUF = [
    *map(np.uint64, EDGES), *TEXTS, np.int32(-1), np.bool(True), np.bool(False), [], ["a b", ""],
    *map(np.float32, [0, -1, 1e-45, 3e38, math.nan, math.inf]), np.float64(1e-320),
    np.zeros(0, np.int32), np.int32([0, 2]), np.float32([math.nan, 1]), np.uint64([2**63, 2]),
]  # fmt: skip
# Keys that the samples leave out.
MORE_JSON_KEYS = [
    "head_dim", "rope_scaling", "rope_parameters", "sliding_window", "layer_types", "hidden_act",
    "quantization_config", "mamba_expand", "mamba_d_head", "time_step_limit", "chat_template",
    "is_causal", "suppress_tokens", "bad_words_ids", "stop_strings", "temperature", "top_k",
]  # fmt: skip
MORE_GGUF_KEYS = [
    "split.no", "split.count", "general.alignment", "tokenizer.ggml.add_eos_token",
    "tokenizer.ggml.unknown_token_id", "llama.rope.scaling.factor", "llama.rope.scale_linear",
    "llama.attention.scale", "llama.expert_count", "llama.rope.scaling.type",
    "llama.attention.causal", "llama.attention.sliding_window", "tokenizer.ggml.suppress_tokens",
    "tokenizer.ggml.eos_token_ids",
]  # fmt: skip


def damage_bytes(rng, data, reach):
    at = rng.randrange(min(reach, len(data)))
    number = struct.pack("<Q", rng.choice(EDGES))[: rng.choice([1, 4, 8])]
    head, tail = data[:at], data[at:]
    return rng.choice(
        [
            head,
            head + tail[1:],
            head + number + tail[len(number) :],
            head + rng.randbytes(1) + tail[1:],
        ]
    )


def damage_value(rng, value):
    """Replaces, adds or removes something, at any depth."""
    if not (isinstance(value, dict | list) and value) or rng.random() < 0.1:
        return rng.choice(WILD_JSON)
    value = copy.copy(value)
    key = rng.choice(list(value) if isinstance(value, dict) else range(len(value)))
    if rng.random() < 0.1:
        del value[key]
    elif rng.random() < 0.15 and isinstance(value, dict):
        value[rng.choice(MORE_JSON_KEYS)] = rng.choice(WILD_JSON)
    else:
        value[key] = damage_value(rng, value[key])
    return value


def damage_gguf(rng, path):
    old = container.read(shutil.copy(path, path.with_suffix(".old")))
    key = rng.choice([*old.metadata, *MORE_GGUF_KEYS])
    value = old.metadata.get(key)
    if isinstance(value, list) and value and rng.random() < 0.7:
        value[rng.randrange(len(value))] = rng.choice([*TEXTS, value[0]])
    elif isinstance(value, np.ndarray) and rng.random() < 0.7:
        old.metadata[key] = np.array(rng.choices(range(-1, 7), k=value.size), value.dtype)
    elif value is not None and rng.random() < 0.2:
        del old.metadata[key]
    else:
        old.metadata[key] = rng.choice(WILD_GGUF)
    with path.open("wb") as file:
        container.write(file, old, lambda fraction: None)


def damage(rng, path):
    data = path.read_bytes()
    header = 8 + int.from_bytes(data[:8], "little") if path.suffix == ".safetensors" else len(data)
    if rng.random() < 0.35:
        # A GGUF file's table of tensors ends with these, or soon after.
        reach = data.rindex(b".weight") + 200 if path.suffix == ".gguf" else header
        path.write_bytes(damage_bytes(rng, data, reach))
    elif path.suffix == ".gguf":
        damage_gguf(rng, path)
    elif path.suffix == ".json":
        path.write_text(json.dumps(damage_value(rng, json.loads(data))))
    else:
        text = json.dumps(damage_value(rng, json.loads(data[8:header]))).encode()
        path.write_bytes(struct.pack("<Q", len(text)) + text + data[header:])


def originals(root):
    folders = [samples.folder(root, name) for name in ("llama3", "hybrid-experts", "mamba2")]
    for kind in ("llama-bpe", "sentencepiece"):
        (root / kind).mkdir()
        folders.append(vocabularies.folder(root / kind, vocabularies.tokenizer(kind)))
    folders += [
        scripted.write(root / "chat"),
        write_shards(root / "shards", "llama"),
        write(root / "nvfp4", "modelopt", {DOWN: uniform((32, 64), 1, 1, 1)}),
    ]
    files = [root / f"{index}.gguf" for index in range(6)]
    for folder, file in zip(folders, files, strict=False):
        save_gguf(folder, file, "f32")
    return folders + files


def attempt(source, convert=False):
    """The message that `source` is refused with, or None."""
    try:
        tokenizer = jaxops.load(source).tokenizer
        if tokenizer:
            tokenizer.decode(tokenizer.encode("A é 日本 <|end|>"))
        if convert:
            save_gguf(source, source.with_name("converted.gguf"), "f32")
    except (ValueError, FileNotFoundError) as error:
        message = str(error)
        is_ours = "jaxops/_" in traceback.extract_tb(error.__traceback__)[-1].filename
        assert is_ours and type(error) in (ValueError, FileNotFoundError), "not a refusal"
        assert message.isprintable() and len(message) < 600, "not one line"
        return message
    return None


@contextlib.contextmanager
def capped_memory():
    """Counts private mappings, touched or not, on top of those that there are."""
    status = Path("/proc/self/status").read_text()
    used = int(status.split("VmData:")[1].split()[0]) << 10
    limits = resource.getrlimit(resource.RLIMIT_DATA)
    resource.setrlimit(resource.RLIMIT_DATA, (used + MEMORY_CAP, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_DATA, limits)


def main(cases=2000, seed=0):
    warnings.simplefilter("ignore", UserWarning)
    warnings.simplefilter("error", RuntimeWarning)
    with tempfile.TemporaryDirectory() as name:
        root = Path(name)
        sources = originals(root)
        assert [attempt(source) for source in sources] == [None] * len(sources)
        for index, (make, cause) in enumerate(absurd.FILES):
            source, start = make(root / f"absurd-{index}"), time.process_time()
            with capped_memory():
                message = attempt(source)
            print(f"{make.__name__}: {time.process_time() - start:.2f} s", flush=True)
            assert cause in (message or "loaded"), message

        refused = 0
        for case in range(seed, seed + cases):
            rng = random.Random(case)
            source = rng.choice(sources)
            path = rng.choice(sorted(source.iterdir())) if source.is_dir() else source
            intact = path.read_bytes()
            damage(rng, path)
            try:
                with capped_memory():
                    refused += attempt(source, convert=case % 4 == 0) is not None
            except BaseException as error:
                error.add_note(
                    f"Case {case} damaged {path.name}; run it with the arguments 1 {case}"
                )
                raise
            path.write_bytes(intact)
        print(f"{refused} of {cases} damaged files were refused, and the others loaded")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
