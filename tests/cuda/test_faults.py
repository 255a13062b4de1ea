"""The interpreter can fail: each test breaks a real kernel's PTX, and expects a report."""

import contextlib
import functools
import re

import jax
import numpy as np
import pytest

import jaxops
from tests.cuda import emulation
from tests.cuda.coverage import Coverage
from tests.ops.attention_oracle import inputs
from tests.ops.mamba.oracle import ssm_inputs
from tests.ops.weights import weight_and_values
from tests.support import compiled, normal

# A call that launches each of these kernel instances.
CALLS = {
    "AttendTiles<jaxops::Half, 64>": lambda: (jaxops.attention, *inputs(1, 1, 70, dtype="float16")),
    "ScanChunks<float>": lambda: (
        lambda arrays: jaxops.mamba_chunk_scan(**arrays, dt_softplus=True),
        ssm_inputs((1, 40), heads=1, size=8, groups=1, state_size=8),
    ),
    "MultiplyInt8<jaxops::Q4_0>": lambda: (
        jaxops.linear,
        normal(0, 1, 6144),
        weight_and_values("q4_0", 2, 6144)[0],
    ),
    "DecodeRows<jaxops::weights::Dense>": lambda: (jaxops.embed, normal(0, 5, 16), np.arange(3)),
    "SelectInWarp<unsigned int, 2>": lambda: (lambda x: jaxops.top_k(x, 3), normal(0, 3, 50)),
    "FilterRows": lambda: (jaxops.filter_logits, normal(0, 1, 9000)),
}
ATTENTION, SCAN, PRODUCT, DECODE, TOP_K, CLUSTER = CALLS


def instance_of(name):
    instances = emulation.device().instances()
    (found,) = (x for x in instances if name in x.name.replace("gpu::", "") and x.target == 90)
    return found


@functools.cache
def call_of(name):
    function, *arguments = CALLS[name]()
    with jaxops.options(implementation="native"):
        program = compiled(function, *arguments)
    return lambda: jax.block_until_ready(program(*arguments))


@contextlib.contextmanager
def edited(name, pattern, replacement, which):
    """Replaces one match in the kernel's PTX, or with `which=None` all."""
    instance = instance_of(name)
    text, matches = instance.text, list(re.finditer(pattern, instance.text))
    assert matches
    for match in reversed(matches if which is None else [matches[which]]):
        text = text[: match.start()] + match.expand(replacement) + text[match.end() :]
    instance.replace(text)
    try:
        yield
    finally:
        instance.replace(None)


def assert_reported(report, name, pattern, replacement="", which=None):
    call_of(name)()
    with edited(name, pattern, replacement, which), pytest.raises(Exception, match=report):
        call_of(name)()


@pytest.mark.parametrize(
    ("name", "barrier", "which", "report"),
    [
        (ATTENTION, r"bar\.sync.*", -1, "a race with a write"),
        (SCAN, r"bar\.sync.*", 0, "a race with a write"),
        (SCAN, r"bar\.sync.*", 1, "a race with a write"),
        (SCAN, r"bar\.sync.*", 2, "a race with a read"),
        (SCAN, r"bar\.warp\.sync.*", 0, "a race with a write"),
        (PRODUCT, r"bar\.warp\.sync.*", 0, "a race with a read"),
        (PRODUCT, r"bar\.warp\.sync.*", 1, "a race with a write"),
        (CLUSTER, r"barrier\.cluster.*\s*barrier\.cluster.*", None, "a read of unwritten memory"),
        (CLUSTER, r"barrier\.cluster.*\s*barrier\.cluster.*", -1, "a block that has ended"),
    ],
)
def test_a_missing_barrier(name, barrier, which, report):
    assert_reported(report, name, barrier, which=which)


def test_a_barrier_that_some_threads_miss():
    leave = r".reg .pred %late; setp.ge.u32 %late, %tid.x, 32; @%late ret; \g<0>"
    assert_reported("a thread missed a barrier", ATTENTION, r"bar\.sync", leave)


def test_a_shuffle_that_some_lanes_miss():
    leave = r".reg .pred %late; setp.eq.u32 %late, %tid.x, 5; @%late ret; \g<0>"
    assert_reported("a lane missed .* in thread 5 ", ATTENTION, r"shfl\.sync", leave)


@pytest.mark.parametrize("replacement", ["", "cp.async.wait_group 2;"])
def test_a_missing_wait(replacement):
    assert_reported("not waited for", PRODUCT, r"cp\.async\.wait_group 1;", replacement)


@pytest.mark.parametrize("name", [DECODE, TOP_K])
def test_a_missing_bounds_check(name):
    # The first branch of each is `if (row >= rows) return`.
    assert_reported("an access outside operand", name, r"@%p\d+ bra.*", which=0)


def test_an_index_past_a_shared_array():
    assert_reported("outside a shared array", ATTENTION, r"(\.shared .*sums\w*)\[\d+\]", r"\1[64]")


def test_blocks_that_write_the_same_place():
    assert_reported("a race with a write by thread 0 of block 0", ATTENTION, r"%ctaid\.x", "0")


def test_a_write_to_an_operand():
    assert_reported(
        "a write to operand 0", TOP_K, r"ld\.global\.u32\s+(%r\d+), (.*);", r"st.u32 \2, \1;"
    )


def test_a_misaligned_access():
    assert_reported("a misaligned address", DECODE, r"(ld\.global\.v4.*\[%rd\d+)\]", r"\1+4]")


def test_a_read_of_what_was_never_written():
    assert_reported("a read of unwritten memory", ATTENTION, r"st\.shared.*")


def test_an_unwritten_result():
    assert_reported("byte 0 of result 1 was never written", TOP_K, r"st\.global.*", which=-1)


@pytest.mark.parametrize(
    ("pattern", "replacement", "report"),
    [
        (r"fma\.rn\.f32", "fma.rn.sat.f32", "an unknown instruction: fma.rn.sat.f32"),
        (r"bar\.sync.*", "bar.sync 0, 64;", "an unknown instruction: bar.sync of part"),
        (r"%tid\.x", "%tid.y", "an unknown name: %tid.y"),
        (r"\.maxntid", ".reqntid", "an unknown directive"),
    ],
)
def test_unknown_ptx(pattern, replacement, report):
    with pytest.raises(RuntimeError, match=report), edited(SCAN, pattern, replacement, 0):
        pass


def test_a_launch_of_too_many_threads():
    assert_reported("a bad launch: no threads, or too many", SCAN, r"\.maxntid \d+", ".maxntid 64")


def test_a_launch_with_too_much_shared_memory():
    call = call_of(SCAN)
    with (
        emulation.card(emulation.H100._replace(shared_bytes=64 << 10)),
        pytest.raises(Exception, match="a bad launch: too much shared memory"),
    ):
        call()


def test_an_instance_that_never_ran_is_named():
    call_of(TOP_K)()
    coverage, run = Coverage(), Coverage.of_this_process()
    (name,) = (name for name in run if TOP_K in name)
    assert name in coverage.unreached()
    coverage.add(run)
    assert name not in coverage.unreached()
