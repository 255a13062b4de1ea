"""Every public pytree comes back whole from an Orbax checkpoint and from an exported program."""

import jax
import numpy as np
import orbax.checkpoint as ocp
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxops
from tests.core.test_processes import run
from tests.exporting import round_trip
from tests.models import tiny
from tests.ops.weights import random_blocks
from tests.support import assert_same_bits, normal

pytestmark = [
    pytest.mark.skipif(jax.default_backend() != "cpu", reason="needs a CPU's devices and layout"),
    pytest.mark.usefixtures("quick_compiles"),
]

CACHE_DTYPES = ["float32", "bfloat16", "float16", "int8"]
KEYS, VALUES = normal(0, 2, 4, 3, 4, 16)


def cache(dtype):
    empty = jaxops.KVCache.create(4, 5, 4, 16, dtype=dtype)
    return empty.append(KEYS, VALUES, [3, 0, 1, 2])


def pool(dtype):
    empty = jaxops.PagedKVCache.create(4, 2, 4, 16, dtype=dtype)
    return empty.write(KEYS[0], VALUES[0], [[3, 1]], [3], [0, 3])


@pytest.fixture(scope="module")
def pytrees():
    weights = {
        "q4_k": random_blocks("q4_k", 32, 256),
        "nvfp4": jaxops.quantize(normal(0, 32, 48), "nvfp4"),  # Its rows are padded.
        "experts": jaxops.quantize(normal(0, 2, 32, 64), "nvfp4"),
    }
    repacked = {f"repacked {name}": q.repack() for name, q in weights.items()}
    caches, pools = jax.jit(lambda: [list(map(make, CACHE_DTYPES)) for make in (cache, pool)])()
    return {"weights": weights | repacked, "caches": caches, "pools": pools}


def restored(folder, tree, target=None):
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(folder / "checkpoint", tree)
        checkpointer.wait_until_finished()
        return checkpointer.restore(folder / "checkpoint", target or abstract(tree))


def abstract(tree):
    return jax.tree.map(ocp.utils.to_shape_dtype_struct, tree)


def assert_same(actual, expected):
    """In its static fields too."""
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    jax.tree.map(assert_same_bits, actual, expected)


def test_no_public_pytree_is_left_out(pytrees):
    classes = {x for x in map(vars(jaxops).get, jaxops.__all__) if isinstance(x, type)}
    nodes = jax.tree.leaves(pytrees, lambda x: type(x) in classes)
    assert set(map(type, nodes)) == classes


def test_orbax_restores_into_the_result_of_eval_shape(pytrees, tmp_path):
    assert_same(restored(tmp_path, pytrees, jax.eval_shape(lambda: pytrees)), pytrees)


def test_the_leaves_of_a_quantised_array_keep_their_names(pytrees, tmp_path):
    """Orbax refuses a checkpoint that has other fields, even if they are None."""
    saved = {name: pytrees["weights"][name] for name in ("q4_k", "experts")}
    leaves = {k: {"_data": q.to_ggml(), "global_scale": q.global_scale} for k, q in saved.items()}
    assert_same(restored(tmp_path, leaves, abstract(saved)), saved)


@pytest.mark.parametrize("names", [("q4_k", "repacked q4_k"), ("repacked q4_k", "q4_k")])
def test_the_other_layout_is_refused(pytrees, tmp_path, names):
    saved, other = map(pytrees["weights"].get, names)
    with pytest.raises(ValueError, match="not compatible with the stored shape"):
        restored(tmp_path, [saved], abstract([other]))


@pytest.mark.parametrize("kind", [AxisType.Explicit, AxisType.Auto])
def test_orbax_restores_onto_other_shards(pytrees, tmp_path, kind):
    mesh = jax.make_mesh((2, 2), ("a", "b"), (kind, kind))

    def shardings(axis):
        return jax.tree.map(lambda x: NamedSharding(mesh, P(*[axis][: x.ndim])), pytrees)

    target = jax.tree.map(lambda x, s: x.update(sharding=s), abstract(pytrees), shardings("b"))
    result = restored(tmp_path, jax.device_put(pytrees, shardings("a")), target)
    assert_same(result, pytrees)
    assert [x.sharding for x in jax.tree.leaves(result)] == jax.tree.leaves(shardings("b"))


def test_eval_shape_carries_an_explicit_sharding(pytrees, tmp_path):
    def empty():
        return jaxops.KVCache.create(4, 5, 4, 16, dtype="int8", sharding=P("a"))

    saved, mesh = pytrees["caches"][-1], jax.make_mesh((4,), "a")
    with jax.set_mesh(mesh):
        target = jax.eval_shape(empty)
    target = jax.tree.map(lambda x: x.update(sharding=x.sharding.update(mesh=mesh)), target)
    result = restored(tmp_path, saved, target)
    assert_same(result, saved)
    assert all(x.sharding.spec[0] == "a" for x in jax.tree.leaves(result))


@pytest.mark.parametrize(("name", "mix", "devices"), [("hybrid", "q8_0", 1), ("llama", None, 2)])
def test_a_model_goes_on_from_its_restored_cache(tmp_path, name, mix, devices):
    mesh = (
        jax.make_mesh((1, 2), ("data", "model"), devices=jax.devices()[:2]) if devices > 1 else None
    )
    model = jaxops.load(tiny.write(tmp_path / "model", name), quantize=mix, mesh=mesh)
    step = jax.jit(lambda model, cache: model(tiny.TOKENS[None, :2], cache))
    state = model, step(model, model.init_cache(1, 8))[1]
    target = jax.eval_shape(lambda: state) if mesh is None else abstract(state)
    result = restored(tmp_path, state, target)
    assert_same(result, state)
    assert_same(step(*result), step(*state))


def test_another_process_runs_exported_programs(pytrees, tmp_path):
    def best(pytrees):
        return pytrees, jaxops.top_k(jaxops.dequantize(pytrees["weights"]["q4_k"])[0], 3)[1]

    for name in "xla", "native":
        with jaxops.options(implementation=name):
            exported = round_trip(best, pytrees, disabled_checks=jaxops.export_checks())
        (tmp_path / name).write_bytes(exported.serialize())
        assert exported.in_tree == jax.tree.structure(((pytrees,), {}))
    np.savez(tmp_path / "leaves", *jax.tree.leaves(pytrees))
    code = """
        import os, pathlib, jaxops
        folder = pathlib.Path(os.environ["FOLDER"])
        for name in "xla", "native":
            exported = jax.export.deserialize((folder / name).read_bytes())
            arguments, _ = exported.in_tree.unflatten(np.load(folder / "leaves.npz").values())
            pytrees, indices = exported.call(*arguments)
            print(jax.tree.structure(pytrees), indices)
            jaxops.load_kernels()
    """
    expected = f"{jax.tree.structure(pytrees)} {best(pytrees)[1]}"
    assert run(code, FOLDER=str(tmp_path)) == [expected] * 2
