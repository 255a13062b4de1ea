"""The calls on which candidates are checked and timed, those that matter most first."""

import dataclasses
import itertools
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

import jaxops
from jaxops._quant.formats import FORMATS
from jaxops._tuning.inputs import cache, integers, keys, normal, paged, weight

_BF16 = jnp.bfloat16
_VOCABULARY = 131072
_ROWS = {"few rows": 1, "many rows": 32}
_STORES = {"16-bit": jnp.float16, "int8": jnp.int8, "float32": jnp.float32}


@dataclasses.dataclass(frozen=True)
class Trial:
    """One call of an op.

    Attributes:
        kind: What the op calls calls like it, for all of which its time stands. With None it is
            not timed, and only checks the op's other forms.
        tolerance: Of the largest value, between a candidate and plain JAX.
        has_state: Whether the first input is updated in place, and returned last.
        answer: What to compare of the result.
    """

    op: str
    kind: str | None
    function: Callable[..., Any]
    inputs: Callable[[], tuple[Any, ...]]
    tolerance: float = 1e-4
    has_state: bool = False
    answer: Callable[[Any], Any] = lambda result: result


def _each(function: Callable[..., Any]) -> Callable[..., Any]:
    """One program for many small calls, since compiling takes longer than they do."""
    return lambda *calls: [function(*arguments) for arguments in calls]


def _products() -> Iterator[Trial]:
    def inputs(format: str, rows: int, out: int = 4096, width: int = 4096) -> tuple[Any, ...]:
        return normal(rows, width), weight(format, out, width)

    def formats() -> tuple[Any, ...]:
        return tuple(inputs(format, 3, 40, 512) for format in [*FORMATS, "float16", "float32"])

    yield Trial("linear", None, _each(jaxops.linear), formats, 0.03)
    for name, rows in ("few rows", 1), ("many rows", 256):
        packed, exactly = partial(inputs, "q4_k", rows), partial(jaxops.linear, exact=True)
        yield Trial("linear", f"packed, {name}", jaxops.linear, packed, 0.03)
        yield Trial("linear", f"packed and exact, {name}", exactly, packed)
    yield Trial("linear", "dense, few rows", jaxops.linear, partial(inputs, "bfloat16", 1), 0.01)


def _experts() -> Iterator[Trial]:
    def inputs(format: str, tokens: int) -> tuple[Any, ...]:
        return normal(tokens, 4, 1024), weight(format, 32, 512, 1024), integers(32, tokens, 4)

    for storage, format in ("packed", "q4_k"), ("dense", "bfloat16"):
        for name, tokens in ("few rows", 1), ("many rows", 256):
            call = jaxops.expert_linear, partial(inputs, format, tokens)
            yield Trial("expert_linear", f"{storage}, {name}", *call, 0.03)


def _per_head(query: Array) -> dict[str, Any]:
    levels = jnp.linspace(0, 1, query.shape[-2])
    return {"alibi_slopes": levels, "sinks": levels}


def _attention() -> Iterator[Trial]:
    causal = partial(jaxops.attention, is_causal=True)

    def sparse(query: Array, cache: jaxops.KVCache, indices: Array) -> Array:
        return jaxops.attention(query, cache, kv_indices=indices)

    def cached(dtype: Any, batch: int, queries: int, *more: Any) -> tuple[Any, ...]:
        return normal(batch, queries, 32, 128), cache(dtype, batch, 4096, 8, 128), *more

    def arrays(tokens: int, size: int = 128) -> tuple[Any, ...]:
        heads = enumerate([32, 8, 8])
        return tuple(normal(2, tokens, n, size, dtype=_BF16, seed=seed) for seed, n in heads)

    def other_forms(query: Array, key: Array, value: Array, lengths: Array) -> list[Any]:
        both: dict[str, Any] = {"query_seq_lengths": lengths, "key_value_seq_lengths": lengths}
        bias, ids = key[:1, :, 0, 0].reshape(-1), jnp.cumsum(key[..., 0, 0] > 1, axis=1)
        traced: dict[str, Any] = {"scale": bias[0] / 8, "local_window_size": lengths[0]}
        return [
            causal(query, key, value, **both, local_window_size=20),
            jaxops.attention(query[:, :3], key, value, key_value_seq_lengths=lengths),
            jaxops.attention(query, key, value, bias, softcap=2, return_residual=True),
            causal(query, key, value, segment_ids=ids, **traced, **_per_head(query)),
        ]

    def padded() -> tuple[Any, ...]:
        return *arrays(63, 64), integers(63, 2)

    yield Trial("attention", None, other_forms, padded, 0.02)
    yield Trial("attention", "prompt, 16-bit arrays", causal, partial(arrays, 1024), 0.02)
    for name, dtype in _STORES.items():
        yield Trial("attention", f"decoding, {name}", causal, partial(cached, dtype, 4, 1), 0.01)
        yield Trial("attention", f"prompt, {name}", causal, partial(cached, dtype, 1, 256), 0.01)
        listed = partial(cached, dtype, 4, 1, integers(2048, 4, 1, 512))
        yield Trial("attention", f"sparse, {name}", sparse, listed, 0.01)


def _appends() -> Iterator[Trial]:
    def append(cache: jaxops.KVCache, key: Array, value: Array) -> tuple[jaxops.KVCache]:
        return (cache.truncate(7).append(key, value),)

    def inputs(dtype: Any, batch: int, tokens: int) -> tuple[Any, ...]:
        new = (normal(batch, tokens, 8, 128, seed=seed) for seed in (3, 4))
        return cache(dtype, batch, 8, 8, 128, room=512), *new

    def held(result: tuple[jaxops.KVCache]) -> Any:
        return result[0].read(), result[0].lengths

    for store, dtype in ("floats", jnp.float16), ("int8", jnp.int8):
        for name, sizes in ("decoding", (8, 1)), ("prompt", (1, 256)):
            call = append, partial(inputs, dtype, *sizes)
            yield Trial("kv_cache_append", f"{name}, {store}", *call, 0.01, True, held)


def _paged_attention() -> Iterator[Trial]:
    def inputs(dtype: Any, counts: list[int], tokens: int, page_size: int = 16) -> tuple[Any, ...]:
        return normal(sum(counts), 32, 128), *paged(dtype, counts, tokens, 8, 128, page_size)

    def other_forms(query: Array, *pages: Any) -> Any:
        query = jnp.pad(query, [(0, 5), (0, 0), (0, 0)])
        return jaxops.paged_attention(query, *pages, local_window_size=20, **_per_head(query))

    small = partial(inputs, _BF16, [30, 0, 1, 2], 63, 5)
    yield Trial("paged_attention", None, other_forms, small, 0.01)
    for name, dtype in _STORES.items():
        for use, sizes in ("decoding", ([1] * 4, 4096)), ("prompt", ([253, 1, 1, 1], 2048)):
            call = jaxops.paged_attention, partial(inputs, dtype, *sizes)
            yield Trial("paged_attention", f"{use}, {name}", *call, 0.01)


def _paged_writes() -> Iterator[Trial]:
    def write(pool: jaxops.PagedKVCache, *others: Any) -> tuple[Any, ...]:
        return others[2:4], pool.write(*others)

    def inputs(dtype: Any, counts: list[int]) -> tuple[Any, ...]:
        pool, *table = paged(dtype, counts, 512, 8, 128)
        return pool, *(normal(sum(counts), 8, 128, seed=seed) for seed in (3, 4)), *table

    def held(result: tuple[Any, ...]) -> Any:
        return result[1].read(*result[0])

    for store, dtype in ("floats", jnp.float16), ("int8", jnp.int8):
        for name, counts in ("decoding", [1] * 8), ("prompt", [256]):
            call = write, partial(inputs, dtype, counts)
            yield Trial("paged_kv_cache_write", f"{name}, {store}", *call, 0.01, True, held)


def _sampling() -> Iterator[Trial]:
    def logits(*rows: int, seed: int = 0) -> Any:
        return 4 * normal(*rows, _VOCABULARY, seed=seed)

    def drawn(rows: int) -> tuple[Any, ...]:
        return keys(rows), logits(rows)

    def drafted(rows: int) -> tuple[Any, ...]:
        return keys(rows), logits(rows, 3).argmax(-1), logits(rows, 3), logits(rows, 4) / 1.1

    def guided(rows: int) -> tuple[Any, ...]:
        return logits(rows), logits(rows, seed=1), 1.5

    filters: dict[str, Any] = {"temperature": 0.7, "top_p": 0.9}
    others: dict[str, Any] = {"top_k": [0, 40, 9], "typical_p": [0.8, 1, 1], "min_p": 0.01}
    yield Trial("sample", None, partial(jaxops.sample, **others), partial(drawn, 3))
    for name, rows in _ROWS.items():
        yield Trial("sample", name, partial(jaxops.sample, **filters), partial(drawn, rows))
    yield Trial(
        "filter_logits", None, partial(jaxops.filter_logits, **others), lambda: (logits(3),)
    )
    for name, rows in _ROWS.items():
        call = partial(jaxops.filter_logits, **filters), lambda rows=rows: (logits(rows),)
        # Rounding may decide about the last token, which has little weight.
        yield Trial("filter_logits", name, *call, 0.02, answer=jax.nn.softmax)
    for name, rows in _ROWS.items():
        yield Trial("apply_guidance", name, jaxops.apply_guidance, partial(guided, rows))
    for name, rows in _ROWS.items():
        yield Trial("speculative_verify", name, jaxops.speculative_verify, partial(drafted, rows))


def _top_k() -> Iterator[Trial]:
    def other_forms(x: Array, lengths: Array) -> list[Any]:
        return [
            jaxops.top_k(x.astype(_BF16), 40, lengths=lengths, largest=False),
            jnp.sort(jaxops.top_k((100 * x).astype(jnp.int32), 300, sorted=False)[1]),
        ]

    yield Trial("top_k", None, other_forms, lambda: (normal(3, 5000), integers(5000, 3)), 0)
    sizes = {"short rows, small k": (256, 8), "long rows, small k": (_VOCABULARY, 50)}
    sizes |= {"long rows, large k": (_VOCABULARY, 2048)}
    for (size, (length, k)), (name, rows) in itertools.product(sizes.items(), _ROWS.items()):
        rows *= 128 if length == 256 and rows > 1 else 1
        call = partial(jaxops.top_k, k=k), lambda shape=(rows, length): (normal(*shape),)
        yield Trial("top_k", f"{size}, {name}", *call, 0)


def _mamba() -> Iterator[Trial]:
    def convolve(state: Array, x: Array, weight: Array, op: Any) -> Any:
        return op(state=state, x=x, weight=weight, bias=weight[:, 0], activation="silu")

    def recur(state: Array, x: Array, dt: Array, B: Array, C: Array, op: Any) -> Any:
        A = -jnp.linspace(0.1, 4, x.shape[-2], dtype=jnp.float32)
        return op(state=state, x=x, dt=dt, A=A, B=B, C=C, D=-A, dt_softplus=True)

    def conv_inputs(batch: int, tokens: int) -> tuple[Any, ...]:
        return normal(batch, 3, 4096), normal(batch, tokens, 4096, seed=1), normal(4096, 4, seed=2)

    def ssm_inputs(batch: int, tokens: int, size: int) -> tuple[Any, ...]:
        shapes = (48, 64), (48,), (1, size), (1, size)
        rest = (normal(batch, tokens, *shape, seed=1 + i) for i, shape in enumerate(shapes))
        return normal(batch, 48, 64, size), *rest

    def ragged(function: Callable[..., Any], op: Any, inputs: Any) -> Trial:
        pooled = partial(function, op=partial(op, slots=[2, -1, 0], lengths=[37, 40, 5]))
        return Trial(op.__name__, None, pooled, inputs, 1e-3, has_state=True)

    for op, sizes in (jaxops.causal_conv1d, (1, 1024)), (jaxops.causal_conv1d_update, (8, 1)):
        yield ragged(convolve, op, partial(conv_inputs, 3, 40))
        call = partial(convolve, op=op), partial(conv_inputs, *sizes)
        yield Trial(op.__name__, "all", *call, has_state=True)
    yield ragged(recur, jaxops.mamba_chunk_scan, partial(ssm_inputs, 3, 40, 64))
    for name, size in ("in chunks", 128), ("token by token", 256):
        call = partial(recur, op=jaxops.mamba_chunk_scan), partial(ssm_inputs, 1, 1024, size)
        yield Trial("mamba_chunk_scan", name, *call, 1e-3, has_state=True)
    yield ragged(recur, jaxops.selective_state_update, partial(ssm_inputs, 3, 40, 64))
    call = partial(recur, op=jaxops.selective_state_update), partial(ssm_inputs, 8, 1, 128)
    yield Trial("selective_state_update", "all", *call, has_state=True)


def _delta_rule() -> Iterator[Trial]:
    def recur(state: Array, q: Array, k: Array, v: Array, gates: Array, **keywords: Any) -> Any:
        g, beta = -jnp.exp(gates[..., 0] - 3), jax.nn.sigmoid(gates[..., 1])
        return jaxops.gated_delta_rule(q, k, v, g, beta, normalize=True, state=state, **keywords)

    def inputs(batch: int, tokens: int, size: int = 128) -> tuple[Any, ...]:
        shapes = (16, size), (16, size), (32, size), (32, 2)
        rest = (normal(batch, tokens, *shape, seed=1 + i) for i, shape in enumerate(shapes))
        return normal(batch, 32, size, size), *rest

    ragged = partial(recur, slots=[2, -1, 0], lengths=[37, 40, 5]), partial(inputs, 3, 40, 18)
    yield Trial("gated_delta_rule", None, *ragged, has_state=True)
    for name, sizes in ("decoding", (8, 1)), ("prompt", (1, 1024)):
        yield Trial("gated_delta_rule", name, recur, partial(inputs, *sizes), has_state=True)


def _decoding() -> Iterator[Trial]:
    def formats() -> tuple[Any, ...]:
        return tuple((weight(format, 8, 256),) for format in FORMATS)

    def table() -> tuple[Any, ...]:
        return weight("q6_k", 8192, 4096), integers(8192, 256)

    yield Trial("embed", "packed", jaxops.embed, table, 1e-6)
    yield Trial("dequantize", None, _each(jaxops.dequantize), formats, 1e-6)
    yield Trial("dequantize", "all", jaxops.dequantize, lambda: (weight("q4_k", 4096, 4096),), 1e-6)


def _nvfp4() -> Iterator[Trial]:
    def values() -> tuple[Any, ...]:
        return (normal(2048, 4096, dtype=_BF16),)

    def encoded(layout: str) -> tuple[Any, ...]:
        return jaxops.quantize_nvfp4(*values(), layout=layout, implementation="xla")

    def small() -> tuple[Any, ...]:
        return (normal(3, 130, 48),)

    yield Trial("quantize_nvfp4", None, partial(jaxops.quantize_nvfp4, recipe="flash_rt"), small, 0)
    for layout in "rows", "tiled":
        encode = partial(jaxops.quantize_nvfp4, layout=layout, global_scale=0.3)
        yield Trial("quantize_nvfp4", layout, encode, values, 0)
    for layout in "rows", "tiled":
        decode = partial(jaxops.dequantize_nvfp4, layout=layout, global_scale=0.3)
        yield Trial("dequantize_nvfp4", layout, decode, partial(encoded, layout), 1e-6)


_GROUPS = (
    *(_products, _attention, _appends, _paged_attention, _paged_writes),
    *(_sampling, _top_k, _experts, _mamba, _delta_rule, _decoding, _nvfp4),
)
ALL = [trial for group in _GROUPS for trial in group()]
