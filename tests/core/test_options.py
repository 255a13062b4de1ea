import threading

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
from tests.support import normal

X, WEIGHT = normal(0, 3, 40), normal(1, 40)


def lowered(function=jaxops.rms_norm):
    return jax.jit(function).trace(X, WEIGHT).lower(lowering_platforms=("cpu",)).as_text()


def test_the_kernel_is_the_default_on_a_cpu():
    assert "jaxops_rms_norm" in lowered()


def test_a_jitted_function_follows_the_options_in_and_out_of_a_block():
    function = jax.jit(jaxops.rms_norm)
    assert "jaxops_" in lowered(function)
    with jaxops.options(implementation="xla"):
        assert "jaxops_" not in lowered(function)
    assert "jaxops_" in lowered(function)


def test_inner_blocks_keep_what_they_do_not_set():
    with jaxops.options(threads=3, isa="portable"), jaxops.options(implementation="native"):
        assert 'isa = "portable"' in lowered() and "threads = 3 " in lowered()
        assert (jaxops.info()["isa"], jaxops.info()["threads"]) == ("portable", 3)
    assert jaxops.info()["isa"] == jaxops.info()["isas"][0]


def test_the_argument_beats_the_options():
    with jaxops.options(implementation="xla"):
        assert "jaxops_" in lowered(lambda x, w: jaxops.rms_norm(x, w, implementation="native"))


def test_options_belong_to_one_thread():
    seen = []
    with jaxops.options(implementation="xla"):
        thread = threading.Thread(target=lambda: seen.append(jaxops.info()["implementation"]))
        thread.start()
        thread.join()
    assert seen == [None]


def test_a_rule_that_runs_after_its_block_keeps_the_options():
    with jaxops.options(implementation="xla"):
        program = jax.make_jaxpr(jaxops.rms_norm)(X[0], WEIGHT)
    assert "jaxops_" not in lowered(jax.vmap(jax.extend.core.jaxpr_as_fun(program), (0, None)))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"implementation": "fast"}, "implementation must be 'xla' or 'native', got 'fast'"),
        ({"isa": "mmx"}, "isa must be one that this CPU runs .*portable.* got 'mmx'"),
        ({"threads": 10**6}, "threads must be at most"),
    ],
)
def test_bad_options_are_named(settings, message):
    with pytest.raises(ValueError, match=message), jaxops.options(**settings):
        pass


def test_float64_runs_on_xla_and_forcing_the_kernel_says_why_not():
    with jax.enable_x64(), jax.default_device(jax.devices("cpu")[0]):
        x = jnp.asarray(X, jnp.float64)
        expected = np.asarray(x) / np.sqrt(np.mean(np.square(x), -1, keepdims=True)) * WEIGHT
        np.testing.assert_allclose(jaxops.rms_norm(x, WEIGHT, eps=0), expected, rtol=1e-14)
        with pytest.raises(ValueError, match=r"rms_norm: .*'native' cannot run: float64"):
            jaxops.rms_norm(x, WEIGHT, implementation="native")


def test_a_platform_without_kernels_gets_the_reference_unless_one_is_demanded():
    def for_tpu(**keywords):
        traced = jax.jit(lambda x, w: jaxops.rms_norm(x, w, **keywords)).trace(X, WEIGHT)
        return traced.lower(lowering_platforms=("tpu",)).as_text()

    with jaxops.options(implementation="native"):
        assert "jaxops_" not in for_tpu()
    with pytest.raises(ValueError, match="no kernel for this platform"):
        for_tpu(implementation="native")
