"""llama.cpp as a peer, on a GGUF file that holds the same weights as jaxops reads."""

import importlib
import json
import timeit
from collections.abc import Callable, Sequence
from pathlib import Path

import jax.numpy as jnp
import numpy as np

from bench.case import Run, threads
from bench.models import files
from bench.models.work import Work

_TRIAL_STEPS = 16


def _write_gguf(path: Path, repo: str, format: str) -> None:
    """Converts a Llama with a tied head. It gets no tokenizer, since it is only given ids."""
    import gguf
    from huggingface_hub import hf_hub_download
    from safetensors.numpy import load_file

    config = json.loads(Path(hf_hub_download(repo, "config.json")).read_text())
    heads = {"q_proj": config["num_attention_heads"], "k_proj": config["num_key_value_heads"]}
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(config["vocab_size"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(heads["q_proj"])
    writer.add_head_count_kv(heads["k_proj"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_theta"])

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    for name, stored in load_file(hf_hub_download(repo, "model.safetensors")).items():
        values = stored.astype(jnp.float32)
        if count := heads.get(name.split(".")[-2]):
            # ggml turns adjacent channels together, not the two halves of a head.
            halves = values.reshape(count, 2, -1, values.shape[-1])
            values = halves.transpose(0, 2, 1, 3).reshape(values.shape)
        kind = "q8_0" if format == "q4_0" and "embed_tokens" in name else format
        ggml_type = gguf.GGMLQuantizationType["F32" if values.ndim == 1 else kind.upper()]
        writer.add_tensor(
            str(names.get_name(name, try_suffixes=[".weight"])),
            gguf.quantize(values, ggml_type),
            raw_dtype=ggml_type,
        )
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


class _Engine:
    def __init__(self, path: Path, work: Work, flash_attention: bool) -> None:
        import llama_cpp

        self._library = llama_cpp
        self._llama = llama_cpp.Llama(
            str(path),
            n_ctx=work.tokens,
            n_threads=threads(),
            n_threads_batch=threads(),
            flash_attn=flash_attention,
            verbose=False,
        )
        system = llama_cpp.llama_print_system_info().decode().strip(" |")
        flash = "on" if flash_attention else "off"
        self.note = f"{llama_cpp.__version__}, {path.name}, flash attention {flash}, {system}"

    def evaluate(self, steps: Sequence[list[int]]) -> np.ndarray:
        self._llama.reset()
        for tokens in steps:
            self._llama.eval(tokens)
            address = self._library.llama_get_logits_ith(self._llama.ctx, -1)
            logits = np.ctypeslib.as_array(address, (self._llama.n_vocab(),))
            logits.argmax()
        return logits

    def seconds(self, steps: Sequence[list[int]]) -> float:
        self.evaluate([[0]])  # Pages the weights in.
        return timeit.timeit(lambda: self.evaluate(steps), number=1)


def converted(repo: str, format: str) -> Path:
    name = f"{repo.split('/')[-1]}-{format}.gguf"
    return files.cached(name, lambda path: _write_gguf(path, repo, format))


def prepare(candidates: Sequence[Callable[[], Path]], work: Work) -> Run:
    """With whichever file and setting of flash attention is fastest at the start of this work."""
    importlib.import_module("llama_cpp")  # If it is absent, no file is written.
    engines = (_Engine(path(), work, flash) for path in candidates for flash in (False, True))
    best = min(engines, key=lambda engine: engine.seconds(work.inputs[:_TRIAL_STEPS]))
    return Run(lambda: best.evaluate(work.inputs), note=best.note)
