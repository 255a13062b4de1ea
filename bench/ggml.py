"""ggml's matrix product, from the libraries that llama-cpp-python compiled for this CPU."""

import ctypes
import functools
import itertools
import logging
import weakref
from collections.abc import Sequence
from ctypes import c_bool, c_int, c_int64, c_size_t, c_void_p
from pathlib import Path
from typing import Any

import numpy as np

from bench.case import Run, threads

_DENSE_TYPES = {"float32": "F32", "bfloat16": "BF16", "float16": "F16"}

# What ggml interleaves at load on x86, as llama.cpp has it do.
_REPACKED = {"q4_0", "q4_k", "iq4_nl", "mxfp4"}
_INTERLEAVED_ROWS = 8


class _InitParams(ctypes.Structure):
    _fields_ = (("size", c_size_t), ("buffer", c_void_p), ("no_alloc", c_bool))


@functools.cache
def _function(name: str, result: Any, *arguments: Any) -> Any:
    import llama_cpp

    logging.getLogger("llama-cpp-python").setLevel(logging.ERROR)
    library = ctypes.CDLL(str(Path(llama_cpp.__file__).parent / "lib" / "libggml-cpu.so"))
    function = getattr(library, f"ggml_{name}")
    function.restype, function.argtypes = result, arguments
    return function


def _pointers(name: str, *arguments: int) -> int:
    """Calls a function that takes and returns only pointers."""
    return _function(name, c_void_p, *[c_void_p] * len(arguments))(*arguments)


def _repacking_buffer_type() -> int:
    lookup = _function("backend_reg_get_proc_address", c_void_p, c_void_p, ctypes.c_char_p)
    address = lookup(_pointers("backend_cpu_reg"), b"ggml_backend_dev_get_extra_bufts")
    found = ctypes.CFUNCTYPE(ctypes.POINTER(c_void_p), c_void_p)(address)(None)
    name = _function("backend_buft_name", ctypes.c_char_p, c_void_p)
    return next(t for t in itertools.takewhile(bool, found) if name(t) == b"CPU_REPACK")


def matrix_products(x: np.ndarray, matrices: Sequence[np.ndarray], kind: str) -> Run:
    """One graph that multiplies `x` by each matrix, repacked if ggml has a faster layout for it."""
    import gguf

    (tokens, width), out = x.shape, len(matrices[0])
    type_id = gguf.GGMLQuantizationType[_DENSE_TYPES.get(kind, kind.upper())]
    backend = _pointers("backend_cpu_init")
    _function("backend_cpu_set_n_threads", None, c_void_p, c_int)(backend, threads())
    init = _function("init", c_void_p, _InitParams)
    new_matrix = _function("new_tensor_2d", c_void_p, c_void_p, c_int, c_int64, c_int64)
    contexts = [init(_InitParams(4 << 20, None, True)) for _ in range(2)]
    weights = [new_matrix(contexts[0], type_id, width, out) for _ in matrices]
    activations = new_matrix(contexts[1], 0, width, tokens)
    graph = _pointers("new_graph", contexts[1])
    for weight in weights:
        product = _pointers("mul_mat", contexts[1], weight, activations)
        _pointers("build_forward_expand", graph, product)

    plain = _pointers("backend_cpu_buffer_type")
    is_repacked = kind in _REPACKED and out % _INTERLEAVED_ROWS == 0
    layouts = [_repacking_buffer_type() if is_repacked else plain, plain]
    buffers = [
        _pointers("backend_alloc_ctx_tensors_from_buft", context, layout)
        for context, layout in zip(contexts, layouts, strict=True)
    ]
    for tensor, data in zip([*weights, activations], [*matrices, x], strict=True):
        _pointers("backend_tensor_set", tensor, data.ctypes.data, 0, data.nbytes)

    def answer(_: Any) -> np.ndarray:
        y = np.empty((tokens, out), np.float32)
        _pointers("backend_tensor_get", product, y.ctypes.data, 0, y.nbytes)
        return y

    run = Run(lambda: _pointers("backend_graph_compute", backend, graph), answer, len(matrices))
    for buffer in buffers:
        weakref.finalize(run, _pointers, "backend_buffer_free", buffer)
    return run
