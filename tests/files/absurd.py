"""Files that ask for too much. Each comes with a part of the message that must refuse it."""

import json
import os
import struct

from tests.files import samples
from tests.models import tiny

FILES = []


def refused_with(cause):
    return lambda make: FILES.append((make, cause))


def _string(text):
    return struct.pack("<Q", len(text)) + text.encode()


def _gguf(path, keys=(), tensors=(), size=1 << 36):
    """What follows the header is a hole, which reads as zeros and takes no space."""
    header = b"GGUF" + struct.pack("<IQQ", 3, len(tensors), len(keys))
    header += b"".join(_string(f"key {i}") + value for i, value in enumerate(keys))
    for i, (rows, width, offset) in enumerate(tensors):
        header += _string(f"tensor {i}") + struct.pack("<IQQIQ", 2, width, rows, 0, offset)
    path.write_bytes(header)
    os.truncate(path, size)
    return path


def _folder(path, name, data, size=None):
    (tiny.write(path, "llama") / name).write_bytes(data)
    os.truncate(path / name, size or len(data))
    return path


@refused_with("claims 1152921504606846976 tensors")
def too_many_tensors(path):
    path.write_bytes(b"GGUF" + struct.pack("<IQQ", 3, 2**60, 0))
    return path


@refused_with("header over the limit")
def a_string_of_gigabytes(path):
    return _gguf(path, [struct.pack("<IQ", 8, 1 << 35)])


@refused_with("an array of 1000000000")
def a_billion_empty_strings(path):
    return _gguf(path, [struct.pack("<IIQ", 9, 8, 10**9)])


@refused_with("has no general.architecture")
def as_many_strings_as_are_allowed(path):
    return _gguf(path, [struct.pack("<IIQ", 9, 8, 1 << 21) + _string("abcdefg") * (1 << 21)])


@refused_with("nested array")
def arrays_within_arrays(path):
    return _gguf(path, [struct.pack("<I", 9) + struct.pack("<IQ", 9, 1) * 10**5])


@refused_with("is truncated")
def a_size_that_wraps_round_to_zero(path):
    return _gguf(path, tensors=[(2**31, 2**31, 0)])


@refused_with("is truncated")
def an_offset_that_wraps_round(path):
    return _gguf(path, tensors=[(1, 8, 2**64 - 32)])


@refused_with("overlaps")
def one_gigabyte_for_many_tensors(path):
    return _gguf(path, tensors=[(2**14, 2**14, 0)] * 1000)


@refused_with("block_count must be")
def a_billion_layers_in_gguf(path):
    return samples.write(path, keys={"llama.block_count": 10**9})


@refused_with("implies")
def a_head_of_its_own_for_every_layer(path):
    keys = {
        "block_count": 4096,
        "attention.head_count": 2**31 - 2**31 % 720720,
        "attention.head_count_kv": [n for n in range(1, 720721) if 720720 % n == 0] * 18,
        "attention.key_length": 4096,
    }
    keys["attention.head_count_kv"] = keys["attention.head_count_kv"][:4096]
    return samples.write(path, keys={f"llama.{key}": value for key, value in keys.items()})


def _pieces(path, tokens):
    return samples.write(
        path, keys={"tokenizer.ggml.model": "llama", "tokenizer.ggml.tokens": tokens}
    )


@refused_with("pieces of over")
def a_token_of_megabytes(path):
    return _pieces(path, ["a" * (1 << 22)])


@refused_with("merges")
def tokens_that_split_in_every_way(path):
    return _pieces(path, [chr(0x4E00 + i) * n for i in range(250) for n in range(1, 129)])


@refused_with("num_hidden_layers must be")
def a_billion_layers(path):
    return tiny.write(path, "llama", num_hidden_layers=10**9)


@refused_with("config.json implies")
def sizes_that_overflow(path):
    return tiny.write(
        path, "hybrid-experts", intermediate_size=2**31 - 1, num_local_experts=2**31 - 1
    )


@refused_with("larger than the limit")
def a_config_of_gigabytes(path):
    return _folder(path, "config.json", b"{", 1 << 34)


@refused_with("larger than the limit")
def a_tokenizer_of_gigabytes(path):
    return _folder(path, "tokenizer.json", b"{", 1 << 34)


@refused_with("has no model_type")
def a_config_with_as_many_objects_as_fit(path):
    return _folder(path, "config.json", b'{"a":[' + b"{}," * ((8 << 20) // 3 - 9) + b"{}]}")


def _tokenizer(path, lists):
    return _folder(path, "tokenizer.json", b'{"model":{"a":[' + b"[0]," * lists + b"0]}}")


@refused_with("more items than the limit")
def a_tokenizer_of_millions_of_lists(path):
    return _tokenizer(path, 5_000_000)


@refused_with("tokenizer cannot be read")
def a_tokenizer_with_as_many_lists_as_are_allowed(path):
    return _tokenizer(path, 1_049_000)


@refused_with("not valid JSON")
def a_config_nested_a_million_deep(path):
    return _folder(path, "config.json", b"[" * 10**6)


@refused_with("its header is over")
def a_safetensors_header_of_gigabytes(path):
    return _folder(path, "model.safetensors", struct.pack("<Q", 1 << 33), 1 << 34)


@refused_with("is damaged")
def a_safetensors_shape_that_overflows(path):
    header = json.dumps({"x": {"dtype": "F32", "shape": [2**32, 2**32], "data_offsets": [0, 0]}})
    return _folder(path, "model.safetensors", _string(header))


@refused_with("not a file in its own folder")
def a_shard_outside_the_folder(path):
    index = json.dumps({"weight_map": {"x": "../llama3/model.safetensors"}})
    (_folder(path, "model.safetensors.index.json", index.encode()) / "model.safetensors").unlink()
    return path


@refused_with("regular file")
def a_pipe_that_nobody_writes_to(path):
    os.mkfifo(path)
    return path
