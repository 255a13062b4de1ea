"""Other libraries' attention, on NumPy arrays. The live tests use these as oracles too.

Each takes one sequence, as query [N, T, D], key [K, S, D] and value [K, S, Dv], prepares all that
it can, and returns a function that computes [N, T, Dv].
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from bench.case import import_torch, threads, to_torch

Attend = Callable[[], Any]


def batched(x: np.ndarray) -> np.ndarray:
    """[heads, tokens, D] in the layout of `jaxops.attention`."""
    return x.swapaxes(0, 1)[None]


def unbatched(x: Any) -> np.ndarray:
    return np.asarray(x)[0].swapaxes(0, 1)


def torch_sdpa(query: np.ndarray, key: np.ndarray, value: np.ndarray) -> Attend:
    """Causal, for one query or as many as there are keys."""
    attention = import_torch().nn.functional.scaled_dot_product_attention
    q, k, v = (to_torch(x)[None] for x in (query.astype(key.dtype), key, value))
    if query.shape[1] > 1:
        return lambda: attention(q, k, v, is_causal=True, enable_gqa=True)[0]
    # Passed as queries, the heads of a group share one reading of their keys.
    grouped = q.reshape(1, len(key), -1, q.shape[-1])
    return lambda: attention(grouped, k, v).reshape(len(query), 1, -1)


def _ncnn_layer(inputs: list[str], outputs: list[str], parameters: str) -> Any:
    import ncnn

    net = ncnn.Net()
    net.opt.num_threads = threads()
    for option in "fp16_packed", "fp16_storage", "fp16_arithmetic", "bf16_storage":
        setattr(net.opt, f"use_{option}", False)
    lines = [
        "7767517",
        f"{len(inputs) + 1} {len(inputs) + len(outputs)}",
        *(f"Input {name} 0 1 {name}" for name in inputs),
        f"SDPA sdpa {len(inputs)} {len(outputs)} {' '.join(inputs + outputs)} {parameters}",
    ]
    if net.load_param_mem("\n".join(lines) + "\n") or net.load_model(ncnn.DataReaderFromEmpty()):
        raise RuntimeError("ncnn could not build its SDPA layer")
    return net


def _ncnn_inputs(**arrays: np.ndarray | None) -> dict[str, Any]:
    import ncnn

    present = {name: np.ascontiguousarray(x, "f") for name, x in arrays.items() if x is not None}
    return {name: ncnn.Mat(x).clone() for name, x in present.items()}


def _ncnn_extractor(net: Any, inputs: dict[str, Any]) -> Any:
    extractor = net.create_extractor()
    for name, mat in inputs.items():
        extractor.input(name, mat)
    return extractor


def ncnn_sdpa(
    query: np.ndarray,
    key: np.ndarray,
    value: np.ndarray,
    bias: np.ndarray | None = None,
    scale: float | None = None,
) -> Attend:
    """In float32. It has no causal flag; `bias` is [T, S] or [N, T, S]."""
    inputs = _ncnn_inputs(q=query, k=key, v=value, bias=bias)
    net = _ncnn_layer(list(inputs), ["out"], f"5={int(bias is not None)} 6={scale or 0:e}")
    return lambda: _ncnn_extractor(net, inputs).extract("out")[1]


def onnxruntime_gqa(
    query: np.ndarray,
    key: np.ndarray,
    value: np.ndarray,
    bias: np.ndarray | None = None,
    scale: float | None = None,
) -> Attend:
    """Causal, with the queries last. `key` and `value` become its cache, which is not copied."""
    import onnxruntime
    from onnx import helper

    (heads, queries, width), (kv_heads, keys, _) = query.shape, key.shape

    def new_tokens(x: np.ndarray) -> np.ndarray:
        return np.ascontiguousarray(x[:, -queries:].swapaxes(0, 1), key.dtype).reshape(
            1, queries, -1
        )

    inputs = {
        "query": new_tokens(query),
        "key": new_tokens(key),
        "value": new_tokens(value),
        "past_key": key[None],
        "past_value": value[None],
        "last_position": np.array([keys - 1], np.int32),
        "length": np.array(keys, np.int32),
    }
    names = list(inputs)
    if bias is not None:
        inputs["bias"] = np.ascontiguousarray(bias[None])
        names += ["", "", "", "bias"]  # After the optional inputs of its rotary embedding.
    out = np.empty_like(inputs["query"])
    outputs = {"out": out, "present_key": key[None], "present_value": value[None]}
    attributes: dict[str, Any] = {
        "num_heads": heads,
        "kv_num_heads": kv_heads,
        "scale": scale or 0.0,
    }
    node = helper.make_node(
        "GroupQueryAttention", names, list(outputs), domain="com.microsoft", **attributes
    )

    def declared(arrays: dict[str, np.ndarray]) -> list[Any]:
        return [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
            for name, x in arrays.items()
        ]

    model = helper.make_model(
        helper.make_graph([node], "attention", declared(inputs), declared(outputs)),
        opset_imports=[helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)],
        ir_version=10,
    )
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads()
    # Several sessions take turns, and the idle ones must not spin.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    binding = session.io_binding()
    for bind, arrays in (binding.bind_input, inputs), (binding.bind_output, outputs):
        for name, x in arrays.items():
            bind(name, "cpu", 0, x.dtype.type, x.shape, x.ctypes.data)

    def attend(_bound: Any = inputs) -> np.ndarray:  # The binding holds only addresses.
        session.run_with_iobinding(binding)
        return out.reshape(queries, heads, width).swapaxes(0, 1)

    return attend
