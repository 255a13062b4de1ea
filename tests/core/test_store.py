"""The programs on disk. It names each thing that the store takes from JAX undocumented."""

import collections
import dataclasses
import functools
import gzip
import os
import shutil
import subprocess
import sys
import time

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import jaxops
from jaxops._cli import compile_cache
from jaxops._core import compiling, fingerprints, records, store
from jaxops._models import Cache
from jaxops._models.blocks import RMSNorm
from jaxops._models.decoder import Config

X = np.arange(8, dtype=np.float32).reshape(2, 4)


def own(function):
    """Passes a function off as one of jaxops, whose code the key covers."""
    function.__module__ = "jaxops.of_tests"
    return function


@own
def scaled(x, by=2, tag=None):
    return x * by


@own
def step(unused, cache, x, weight):
    states = ({"sum": cache.states[0]["sum"] + jaxops.rms_norm(x, weight, eps=0)}, None)
    return Cache(states, cache.lengths + 1), [jaxops.quantize(jnp.tile(x, 8), "q8_0")]


@own
def looked_up(index):
    return jnp.asarray(np.arange(5000, dtype=np.int32))[index]


@own
def returning(x, what):
    return x, jax.random.key(0) if what == "a key" else jaxops.Model(None, CONFIG, None, None)


def foreign(x):
    return x


CONFIG = Config("tiny", 8, 8, 8, (), RMSNorm("norm", 1e-5), tied=True)


@pytest.fixture
def folder(tmp_path, monkeypatch, quick_compiles):
    jaxops.load_kernels()  # Their self-test is a program too.
    monkeypatch.setitem(sys.modules, "jaxops.of_tests", sys.modules[__name__])
    monkeypatch.setattr(fingerprints, "_IMPORTED", time.time())
    monkeypatch.setattr(compiling, "_programs", collections.OrderedDict())
    monkeypatch.setattr(store, "in_use", store.Store(tmp_path / "programs", -1))
    return tmp_path / "programs"


def anew(program, *inputs, **static):
    """As another process would."""
    compiling._programs.clear()
    return compiling.compiled(program, *inputs, **static)


def is_stored(*arguments, **static):
    return isinstance(anew(*arguments, **static), store._Loaded)


def test_a_stored_program_runs_its_kernels_in_place_and_gives_its_pytrees(folder):
    """It needs `serialize`, `deserialize_executable`, `execute_sharded`, `batched_device_put`,
    `get_hlo_text` and `from_node_data_and_children`, and that `keep_unused` keeps the order.
    """
    cache = Cache(({"sum": jnp.ones((2, 4))}, None), jnp.zeros(2, jnp.int32))
    inputs = 3, cache, X.astype(np.float64), jnp.full(4, 2, jnp.float32)
    first = anew(step, *inputs)
    program = anew(step, *inputs)
    assert isinstance(program, store._Loaded) and "jaxops_rms_norm" in program.as_text()
    address = cache.states[0]["sum"].unsafe_buffer_pointer()
    results = program(*inputs)
    assert jax.tree.structure(results) == first.out_tree and cache.lengths.is_deleted()
    longer, [packed] = program(3, results[0], *inputs[2:])
    assert longer.states[0]["sum"].unsafe_buffer_pointer() == address
    normed = 2 * X / np.sqrt((X**2).mean(1, keepdims=True))
    np.testing.assert_allclose(longer.states[0]["sum"], 1 + 2 * normed, rtol=1e-6)
    np.testing.assert_array_equal(longer.lengths, [2, 2])
    np.testing.assert_allclose(jaxops.dequantize(packed), np.tile(X, 8), atol=0.03)
    for wrong in X.T, X.astype(np.int32):
        with pytest.raises(TypeError, match=r"compiled for .*\[2,4\]"):
            program(3, longer, wrong, inputs[3])


def test_whatever_a_program_depends_on_is_in_its_key(folder, monkeypatch):
    """It needs `jax.config.values` to show what a `with` block has set."""
    paths, place = [], store.Store.place

    def record(*arguments):
        paths.append(place(*arguments))
        raise LookupError  # Nothing needs compiling.

    def look_for(x=X, **static):
        with pytest.raises(LookupError):
            anew(scaled, x, **static)

    monkeypatch.setattr(store.Store, "place", record)
    look_for()
    with jax.log_compiles():
        look_for(jnp.asarray(X))
    assert paths.pop() == paths[0]

    for x in X.T, X.astype(np.float16), 1.0, np.float32(1), (X,), [X], {"a": X}, {"b": X}:
        look_for(x)
    look_for(jax.device_put(X, jax.devices("cpu")[1]))
    hidden = {"suppressed_tokens": (1,)}, {"norm": RMSNorm("norm", 1e-6)}, {}
    for config in (dataclasses.replace(CONFIG, **change) for change in hidden):
        assert repr(config) == repr(CONFIG)
        look_for(jaxops.Model(X, config, None, None))
        look_for(tag=config)
    for tag in 1, 1.0, True, "1", (1,), jnp.float16, jnp.bfloat16, np.dtype("f2"), scaled:
        look_for(tag=tag)
    look_for(by=1)
    for block in [
        jaxops.options(threads=1),
        jaxops.options(implementation="xla"),
        jaxops.options(isa="portable"),
        records.in_use(records.Record((("cuda", records.Winner("top_k", "all", "native")),))),
        jax.default_matmul_precision("highest"),
        jax.threefry_partitionable(False),
    ]:
        with block:
            look_for()
    for change in [
        lambda patch: patch.setenv("XLA_FLAGS", "--xla_cpu_enable_fast_math=true"),
        lambda patch: patch.setattr("jax.__version__", "0"),
        lambda patch: patch.setattr("jaxlib.__version__", "0"),
        lambda patch: patch.setitem(compiling.native._backends, "cpu", compiling.native.Backend()),
    ]:
        with monkeypatch.context() as patch:
            change(patch)
            look_for()
    assert len(set(paths)) == len(paths)


@pytest.mark.parametrize("name", ["ops/op.py", "_cpu.abi3.so"])
def test_changed_code_finds_no_program_of_the_old(folder, tmp_path, monkeypatch, name):
    def install(code):
        (tmp_path / "code" / name).write_text(code)
        monkeypatch.setattr(fingerprints, "_IMPORTED", time.time())
        store.in_use = store.Store(folder, -1)

    (tmp_path / "code" / "ops").mkdir(parents=True)
    monkeypatch.setattr(jaxops, "__path__", [*jaxops.__path__, str(tmp_path / "code")])
    install("old")
    assert not is_stored(scaled, X) and is_stored(scaled, X)
    install("new")
    assert not is_stored(scaled, X) and is_stored(scaled, X)
    time.sleep(0.02)  # Files are dated by a coarse clock.
    (tmp_path / "code" / name).write_text("newer than what runs")
    assert not is_stored(scaled, X)
    assert not is_stored(scaled, X.T) and len(os.listdir(folder)) == 2


@pytest.mark.skipif(not shutil.which("qemu-x86_64"), reason="it emulates other CPUs")
@pytest.mark.skipif(os.uname().machine != "x86_64", reason="it emulates other x86 CPUs")
def test_the_fingerprint_of_a_topology_has_the_features_of_the_cpu():
    code = """from jaxlib import xla_client as x
print(x.get_topology_for_devices(x.make_cpu_client().devices()).fingerprint())"""
    cpus = "Haswell", "Haswell,-f16c"
    commands = (["qemu-x86_64", "-cpu", cpu, sys.executable, "-c", code] for cpu in cpus)
    assert len({subprocess.check_output(x, stderr=subprocess.DEVNULL) for x in commands}) == 2


def test_what_cannot_be_kept_safely_is_only_compiled(folder):
    """It needs `get_parameter_layouts` to count the constants that JAX passes as arguments."""
    mesh = jax.make_mesh((2,), "a", devices=jax.devices("cpu")[:2])
    disguised = functools.wraps(scaled)(lambda x: x + 1)
    for program, x, static in [
        (foreign, X, {}),
        (disguised, X, {}),
        (scaled, X, {"tag": object()}),
        (scaled, X, {"tag": foreign}),
        (scaled, jax.device_put(X, NamedSharding(mesh, P("a"))), {}),
        *((returning, X, {"what": what}) for what in ("a key", "a static dataclass")),
    ]:
        anew(program, x, **static)(x)
    assert not os.listdir(folder)
    assert [anew(looked_up, 4321)(4321) for _ in range(2)] == [4321] * 2


def test_the_command_keeps_programs_with_large_constants(folder, monkeypatch):
    """It needs `jax_embedded_constants_max_bytes`."""
    before = dict(jax.config.values)
    try:
        jax.config.update("jax_enable_compilation_cache", True)
        jax.config.update("jax_compilation_cache_dir", str(folder / "chosen"))
        compile_cache.enable()
        assert not is_stored(looked_up, 4321) and is_stored(looked_up, 4321)
        assert anew(looked_up, 4321)(4321) == 4321
    finally:
        for name, value in before.items():
            if jax.config.values[name] != value:
                jax.config.update(name, value)
    assert len(os.listdir(folder / "chosen")) == 1


def test_a_damaged_entry_is_compiled_again_and_replaced(folder):
    anew(scaled, X, by=3)
    [other] = folder.iterdir()
    anew(scaled, X)
    [path] = set(folder.iterdir()) - {other}
    whole = path.read_bytes()
    flipped = whole[:-99] + bytes([whole[-99] ^ 1]) + whole[-98:]
    no_code = gzip.compress(gzip.decompress(whole).split(b"\n")[0] + b"\nnonsense")
    for damaged in b"", whole[:-1], flipped, no_code, other.read_bytes():
        path.write_bytes(damaged)
        assert not is_stored(scaled, X) and is_stored(scaled, X)
        np.testing.assert_array_equal(anew(scaled, X)(X), 2 * X)


def test_the_least_recently_used_go_and_other_files_stay(folder):
    anew(scaled, X, by=2)
    [size] = (path.stat().st_size for path in folder.iterdir())
    (folder / "jit_other-cache").write_bytes(bytes(10 * size))
    store.in_use = store.Store(folder, int(2.5 * size))
    for by in 3, 2, 4:
        time.sleep(0.02)  # Files are dated by a coarse clock.
        anew(scaled, X, by=by)
    assert len(os.listdir(folder)) == 3 and (folder / "jit_other-cache").exists()
    assert [is_stored(scaled, X, by=by) for by in (2, 4, 3)] == [True, True, False]
