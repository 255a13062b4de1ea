import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxops
from tests.support import FLOATS, assert_same_bits, compiled, kernels_in, normal, without_payloads

pytestmark = pytest.mark.same_kernels_on("avx512_vnni", "avx512_bf16")

INTEGERS = [jnp.int8, jnp.uint8, jnp.int16, jnp.uint16, jnp.int32, jnp.uint32]


def best_first(x, largest=True):
    """Every index of each row, in the total order, by a stable sort of sign and magnitude."""
    if jnp.issubdtype(x.dtype, jnp.floating):
        bits = x.view(f"i{x.itemsize}").astype(np.int64)
        magnitude = bits & (2 ** (8 * x.itemsize - 1) - 1)
        x = np.where(bits < 0, -1 - magnitude, magnitude)
    return np.argsort(~x if largest else x, axis=-1, kind="stable")


def check(x, k, largest=True, sorted=True):
    values, indices = jaxops.top_k(x, k, largest=largest, sorted=sorted)
    expected = best_first(x, largest)[..., :k]
    assert indices.dtype == np.int32
    arrange = np.asarray if sorted else np.sort
    np.testing.assert_array_equal(arrange(indices), arrange(expected))
    assert_same_bits(values, np.take_along_axis(x, np.asarray(indices), -1))


def random_bits(seed, rows, n, dtype):
    size = np.dtype(dtype).itemsize
    return np.random.default_rng(seed).integers(0, 256, (rows, n * size), np.uint8).view(dtype)


def hard_rows(n, dtype=np.float32):
    """Random, ascending, descending, equal, few distinct, mostly -inf and periodic rows."""
    random = normal(n, n)
    masked = np.where(random > 2.7, random, -np.inf)
    ramp = np.sort(random)
    rows = [random, ramp, ramp[::-1], np.ones(n), np.round(random), masked, np.arange(n) % 16]
    return np.stack([*rows, random + 10 * (np.arange(n) % 16 == 0)]).astype(dtype)


@pytest.mark.parametrize("dtype", FLOATS + INTEGERS)
def test_any_bits_match_lax_top_k(implementation, dtype):
    x = random_bits(0, 3, 2500, dtype)
    if jnp.issubdtype(dtype, jnp.floating):
        x[1] = np.resize(np.array([0, -0.0, np.nan, -np.nan, np.inf, -np.inf], dtype), 2500)
        x[2] = np.resize(np.array([-0.0] * 30 + [0, -1], dtype), 2500)
    if dtype == jnp.bfloat16:
        values, indices = jaxops.top_k(x, 150)
        values, x = without_payloads(values), without_payloads(x)
        np.testing.assert_array_equal(indices, best_first(x)[:, :150])
        assert_same_bits(values, np.take_along_axis(x, np.asarray(indices), -1))
    for actual, expected in zip(jaxops.top_k(x, 150), lax.top_k(x, 150), strict=True):
        assert_same_bits(actual, expected)


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.float16, jnp.int8, jnp.uint16, jnp.uint32])
def test_smallest(implementation, dtype):
    check(random_bits(1, 3, 1001, dtype), 40, largest=False)


@pytest.mark.parametrize(("dtype", "largest"), [(np.int64, True), (np.uint64, False)])
def test_64_bit_integers(implementation, dtype, largest):
    x = random_bits(2, 4, 3000, dtype)
    x[1], x[2], x[3] = x[1] % 7, np.sort(x[2]), np.sort(x[3])[::-1]
    with jax.enable_x64():
        check(x, 33, largest)
        check(x[:, :40], 33, largest, sorted=False)


@pytest.mark.parametrize("dtype", [jnp.float64, jnp.float8_e4m3fn, jnp.int4])
def test_dtypes_without_a_kernel(dtype):
    x = (normal(0, 2, 50) * 2).astype(dtype)
    with jax.enable_x64():
        values, indices = jaxops.top_k(x, 9, lengths=[50, 0])
        with pytest.raises(ValueError, match="runs on 'xla' only"):
            jaxops.top_k(x, 9, implementation="native")
    np.testing.assert_array_equal(indices, [best_first(x.astype(np.float64))[0, :9], [-1] * 9])
    assert values.dtype == dtype
    assert (np.asarray(values)[1].astype(np.float64) <= -8).all()


@pytest.mark.parametrize(
    ("n", "k"),
    [(1, 1), (5, 0), (17, 17), (64, 6), (1025, 1), (1025, 100), (700, 699), (20011, 2051)],
)
def test_every_order_of_the_data(implementation, n, k):
    check(hard_rows(n), k)


@pytest.mark.parametrize(
    ("n", "k", "dtype"),
    [(3, 3, np.int8), (64, 6, np.float32), (71, 8, np.float16), (256, 1, np.uint32)],
)
def test_many_short_rows(implementation, n, k, dtype):
    x = np.concatenate([random_bits(0, 37, n, dtype), np.zeros((2, n), dtype)])
    x[:10] = x[:10, :2].take(np.arange(n) % 2, axis=1)
    check(x, k)
    check(x, k, largest=False)


@pytest.mark.parametrize(("n", "k", "dtype"), [(70, 6, np.float32), (9001, 300, jnp.bfloat16)])
def test_unsorted_gives_the_same_set(implementation, n, k, dtype):
    check(hard_rows(n, dtype), k, sorted=False)


@pytest.mark.parametrize("n", [16385, 16512])
def test_clustered_values_stay_exact(implementation, n):
    check(np.random.default_rng(n).uniform(1, 1.245, (33, n)).astype(np.float32), 2048)


def test_a_long_row_that_threads_share(implementation):
    with jaxops.options(threads=3):
        check(normal(0, 300_001), 50)


def test_fewer_finite_entries_than_k(implementation):
    values, indices = jaxops.top_k(np.float32([-np.inf, 5, -np.inf, -np.inf]), 3)
    np.testing.assert_array_equal(values, [5, -np.inf, -np.inf])
    np.testing.assert_array_equal(indices, [1, 0, 2])


@pytest.mark.parametrize(
    ("dtype", "largest", "sorted", "worst"),
    [
        (np.float32, True, True, -np.inf),
        (np.float32, True, False, -np.inf),
        (np.float16, False, True, np.inf),
        (np.int32, True, True, -(2**31)),
        (np.uint8, False, False, 255),
    ],
)
def test_every_length(implementation, dtype, largest, sorted, worst):
    n, k = 600, 20
    lengths = np.array([-(2**40), -1, *range(n + 2), 2**32 + 1])
    x = random_bits(3, len(lengths), n, dtype)
    x[::3].view(np.uint8)[:] = 0xFF  # For floats, the lowest NaN, which padding must not displace.
    x[1::7] = worst
    results = jaxops.top_k(x, k, largest=largest, sorted=sorted, lengths=lengths)
    arrange = np.asarray if sorted else np.sort
    for row, length, values, indices in zip(x, lengths, *map(np.asarray, results), strict=True):
        expected = best_first(row[: max(length, 0)], largest)[:k]
        real = len(expected)
        np.testing.assert_array_equal(arrange(indices[:real]), arrange(expected))
        assert_same_bits(values[:real], row[indices[:real]])
        assert (indices[real:] == -1).all() and (values[real:] == worst).all()


def test_axis_with_broadcast_lengths(implementation):
    x = normal(0, 2, 40, 3)
    values, indices = jaxops.top_k(x, 4, axis=-2, lengths=[[40], [10]])
    x[1, 10:] = -np.inf
    np.testing.assert_array_equal(indices, np.argsort(-x, axis=1)[:, :4])
    np.testing.assert_array_equal(values, -np.sort(-x, axis=1)[:, :4])


def test_the_gradient_reaches_only_the_winners():
    gradient = jax.grad(lambda x: jaxops.top_k(x, 2, lengths=[4, 1])[0].clip(-9).sum())
    x = np.float32([[1, 4, 2, 3], [1, 4, 2, 3]])
    np.testing.assert_array_equal(gradient(x), [[0, 1, 0, 1], [1, 0, 0, 0]])


@pytest.mark.parametrize("k", [1, 4])
def test_a_sharded_axis_keeps_its_winner(implementation, k):
    x = normal(0, 2, 8192)
    x[:, -1] = 10
    sharding = NamedSharding(Mesh(np.array(jax.devices()), "n"), P(None, "n"))
    _, indices = jax.jit(lambda x: jaxops.top_k(x, k))(jax.device_put(x, sharding))
    np.testing.assert_array_equal(indices, best_first(x)[:, :k])


def test_many_rows_are_one_call():
    x = jax.ShapeDtypeStruct((4096, 1024), np.float32)
    function = jax.vmap(lambda x: jaxops.top_k(x, 16, implementation="native"))
    assert kernels_in(compiled(function, x)) == ["top_k"]


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16, jnp.int32])
def test_plain_jax_sorts_no_row_on_the_cpu(dtype):
    x = jax.device_put(np.zeros((2, 5000), dtype), jax.devices("cpu")[0])
    program = compiled(lambda x: jaxops.top_k(x, 8, largest=False, implementation="xla"), x)
    assert " sort(" not in program.as_text()


def llama_cpp_sweep():
    """The row lengths that llama.cpp's test-backend-ops runs, for each k."""
    few = 1, 2, 3, 7, 15
    sweep = [(n, range(1, n + 1)) for n in range(1, 5)]
    for power in (2**i for i in range(20)):
        ks = [k for k in (*few, 100, 500, 1023, 9999) if k <= power]
        sweep += [(power, ks), (power + 11, ks)]
    sweep += [(n, (4, 8, 16, 32)) for n in (8192, 8193, 151936, 202048)]
    sweep += [(n, few) for n in (16, 60, 1023, 1025, 2047, 2049)]
    sweep += [(n, (1024, 2048, 2051)) for n in (1024, 2048, 4096, 8192, 33024)]
    every_k = sorted({k for _, ks in sweep for k in ks})
    return {k: [n for n, ks in sweep if k in ks and k <= n] for k in every_k}


def shuffled_rows(k, dtype):
    """One row without ties and one with, for each length, then padding; and their best k."""
    lengths = np.repeat(llama_cpp_sweep()[k], 2)
    x, random = np.zeros((len(lengths), lengths.max()), dtype), np.random.default_rng(k)
    for i, n in enumerate(lengths):
        x[i, :n] = random.permutation(n) // (np.clip(k // 2, 2, 10) if i % 2 else 1)
    expected = []
    for row, n in zip(x, lengths, strict=True):
        candidates = np.flatnonzero(row[:n] >= np.partition(np.float32(row[:n]), -k)[-k])
        expected.append(candidates[best_first(row[candidates])[:k]])
    return jnp.asarray(x), lengths, expected


@pytest.mark.live
@pytest.mark.parametrize("k", llama_cpp_sweep())
@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_llama_cpp_shapes(k, dtype):
    """Its lengths share a call, through `lengths`, or it would take hundreds of compilations."""
    x, lengths, expected = shuffled_rows(k, dtype)
    for isa in set(jaxops.info()["isas"] or [None]) - set(pytestmark.args):
        with jaxops.options(implementation="native", isa=isa):
            np.testing.assert_array_equal(
                jaxops.top_k(x, k, lengths=lengths)[1], expected, str(isa)
            )


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"k": 9}, ValueError, "k must be from 0 to the axis's length 8, got 9"),
        ({"k": -1}, ValueError, "k must be from 0"),
        ({"k": 2.0}, TypeError, "k must be a Python integer"),
        ({"axis": 2}, ValueError, r"axis must be an axis of x \[2, 8\], got 2"),
        ({"x": np.float32(1)}, ValueError, "axis must be an axis of x"),
        ({"x": np.ones(8, bool)}, TypeError, "x must hold floats or integers, got bool"),
        ({"lengths": [1, 2, 3]}, ValueError, r"lengths must broadcast to shape \[2\], got \[3\]"),
        ({"lengths": [1.0, 2.0]}, TypeError, "lengths must hold integers"),
    ],
)
def test_bad_arguments_are_named(arguments, error, message):
    with pytest.raises(error, match=f"top_k: {message}"):
        jaxops.top_k(**{"x": normal(0, 2, 8), "k": 2} | arguments)


@pytest.mark.parametrize(
    "x", [np.array([1, 2**32, 5]), np.uint64([1, 2**32]), [np.array([-(2**31) - 1])], [1, 2**40]]
)
def test_integers_that_jax_would_wrap_are_refused(x):
    with pytest.raises(ValueError, match="top_k: x holds an integer too large"):
        jaxops.top_k(x, 1)
    assert jaxops.top_k(np.array([1, 2**31 - 1, 5]), 1)[0] == 2**31 - 1
