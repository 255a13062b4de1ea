"""The backward kernels of the recurrent ops. test_sequences.py tests plain JAX's derivatives."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
from tests.ops.mamba import oracle
from tests.ops.mamba.marks import EVERY_TEST
from tests.ops.mamba.test_sequences import (
    COLUMNS,
    CONV,
    COUNT,
    DELTA,
    PER_TOKEN,
    SLOTS,
    SSM,
    families,
    layouts,
    like_y,
    poison_the_unused,
    random_keywords,
)
from tests.support import (
    assert_close,
    assert_same_bits,
    compiled,
    f64,
    kernels_in,
    needs_cpu_kernels,
    normal,
)

pytestmark = [*EVERY_TEST, needs_cpu_kernels]


class Gradients:
    """One compiled program, from inputs and the cotangents of some results to all gradients."""

    def __init__(self, family, inputs, keywords=None, results=(0, 1), **settings):
        def pull(inputs, keywords, cotangents):
            def run(inputs):
                both = family.prefill(**inputs, **keywords, **settings)
                return [both[i] for i in results]

            return jax.vjp(run, inputs)[1](cotangents)[0]

        like = like_y(inputs), inputs["state"]
        self.cotangents = [normal(20 + i, *like[i].shape, dtype=like[i].dtype) for i in results]
        self.results, self.oracle = results, functools.partial(family.oracle, **settings)
        self.program = compiled(pull, inputs, _arrays(keywords), self.cotangents)
        assert f"{family.prefill.func.__name__}_backward" in kernels_in(self.program)

    def __call__(self, inputs, keywords=None):
        return jax.device_get(self.program(inputs, _arrays(keywords), self.cotangents))

    def check(self, inputs, keywords=None):
        """Compares each gradient with a difference of the oracle, in a direction of its own."""

        def terms(inputs):
            with np.errstate(invalid="ignore"):
                both = self.oracle(**inputs, **keywords or {})
            pairs = zip(self.results, self.cotangents, strict=True)
            return np.concatenate([np.ravel(both[i] * f64(weight)) for i, weight in pairs])

        gradients = self(inputs, keywords)
        for seed, (name, gradient) in enumerate(gradients.items()):
            assert np.isfinite(gradient).all(), name
            # A slot of NaN that nothing writes is still NaN in the new state.
            direction = np.where(np.isnan(inputs[name]), 0, f64(normal(30 + seed, *gradient.shape)))
            ahead, behind = (
                terms(inputs | {name: f64(inputs[name]) + h * direction}) for h in (1e-6, -1e-6)
            )
            slope = np.nansum(ahead - behind) / 2e-6
            error = abs(np.sum(f64(gradient) * direction) - slope)
            assert error <= 2e-5 * np.linalg.norm(f64(gradient)) + 1e-7, name
        return gradients


def _arrays(keywords):
    return {name: np.asarray(x) for name, x in (keywords or {}).items()}


def with_state(family, tokens, slots, seed=0):
    return family.inputs(tokens, seed=seed) | {"state": normal(9, slots, *family.row)}


@families
@layouts
def test_random_sequences_match_float64(kernel, family, packed):
    width, gradients = 110 if packed else 40, None
    for seed in range(3):
        inputs = with_state(family, (width,) if packed else (COUNT, width), SLOTS, seed)
        keywords = random_keywords(np.random.default_rng(seed), packed, width, (COUNT,), wild=False)
        if seed == 0:  # All start from one slot, which keeps its value.
            keywords["slots"], keywords["dst_slots"] = np.full(COUNT, 7), np.arange(COUNT) - 1
            keywords["has_initial_state"][:] = True
        poison_the_unused(inputs, inputs["state"], keywords)
        gradients = gradients or Gradients(family, inputs, keywords)
        padding = np.isnan(like_y(inputs))
        gradients.cotangents[0] = normal(20, *padding.shape) + np.where(
            padding, np.float32("nan"), 0
        )
        found = gradients.check(inputs, keywords)
        for name in inputs.keys() & PER_TOKEN:
            assert not found[name][np.isnan(inputs[name])].any()


def _without(inputs, *names):
    return {name: x for name, x in inputs.items() if name not in names}


_MANY_HEADS = oracle.ssm_inputs((1, 37), heads=50, size=3, groups=2, state_size=2)
_WIDE_HEADS = oracle.ssm_inputs((1, 66), heads=2, size=65, groups=2, state_size=130)
_WIDE_KEYS = oracle.delta_inputs((1, 66), heads=2, size=130, key_heads=2, key_size=65)
_SHAPES = {
    "conv in pieces": (CONV, oracle.conv_inputs((1, 258), 261, 4), (3, 261), (0, 1), {}),
    "conv of more taps than tokens": (
        CONV,
        _without(oracle.conv_inputs((1, 3), 5, 11), "bias"),
        (10, 5),
        (0, 1),
        {"activation": None},
    ),
    "conv of one tap": (CONV, oracle.conv_inputs((1, 9), 3, 1), (0, 3), (0,), {}),
    "scan of many heads": (
        SSM,
        _MANY_HEADS | {"D": normal(8, 50, 3)},
        (50, 3, 2),
        (0,),
        {"dt_limit": (0.05, 0.4)},
    ),
    "scan of wide heads": (
        SSM,
        _without(_WIDE_HEADS, "z", "D", "dt_bias") | {"dt": abs(_WIDE_HEADS["dt"]) / 50},
        (2, 65, 130),
        (0, 1),
        {"dt_softplus": False},
    ),
    "scan, for its state": (SSM, oracle.ssm_inputs((1, 5)), SSM.row, (1,), {}),
    "delta rule of many heads": (
        DELTA,
        oracle.delta_inputs((1, 37), 36, 3, 6, 4),
        (36, 4, 3),
        (0,),
        {"scale": -2.0},
    ),
    "delta rule of wide heads": (
        DELTA,
        _WIDE_KEYS | {"k": _WIDE_KEYS["k"] / 9},
        (2, 65, 130),
        (0, 1),
        {"normalize": False},
    ),
}


@pytest.mark.parametrize("name", _SHAPES)
def test_shapes_and_options_match_float64_on_any_number_of_threads(kernel, name):
    family, inputs, row, results, settings = _SHAPES[name]
    inputs = inputs | {"state": normal(9, 1, *row)}
    found = Gradients(family, inputs, results=results, **settings).check(inputs)
    if "many" in name or "pieces" in name:
        with jaxops.options(threads=7):
            again = Gradients(family, inputs, results=results, **settings)(inputs)
        jax.tree.map(assert_same_bits, again, found)


@families
def test_16_bit_gradients_are_rounded_once(kernel, family):
    wide = with_state(family, (1, 70), 1)
    dtypes = [jnp.bfloat16, jnp.float16] * len(wide)
    narrow = {name: x.astype(dtype) for (name, x), dtype in zip(wide.items(), dtypes, strict=False)}
    wide = {name: x.astype(np.float32) for name, x in narrow.items()}
    of_narrow, of_wide = Gradients(family, narrow), Gradients(family, wide)
    of_wide.cotangents = [x.astype(np.float32) for x in of_narrow.cotangents]
    expected = of_wide(wide)
    for name, gradient in of_narrow(narrow).items():
        assert_same_bits(gradient, expected[name].astype(narrow[name].dtype))


def test_extreme_steps_and_rates_match_float64(kernel):
    inputs = _without(with_state(SSM, (1, 70), 1), "dt_bias")
    inputs["dt"] = abs(inputs["dt"]) / 20 + 0.01
    gradients = Gradients(SSM, inputs, dt_softplus=False)
    for step in 0, 1e4:
        dt = inputs["dt"].copy()
        dt[0, [3, 4, 31, 41]] = step
        gradients.check(inputs | {"dt": dt})
    gradients.check(inputs | {"dt": np.zeros_like(inputs["dt"])})
    found = gradients.check(inputs | {"A": np.float32([0, -1e6, -3e38, -np.inf])})
    assert not found["A"][1:].any()


def test_a_step_on_its_limit_has_the_slope_of_plain_jax(kernel):
    inputs = _without(with_state(SSM, (1, 9), 1), "dt_bias")
    inputs["dt"] = np.resize(np.float32([-1, 0, 0.25, 0.5, 1]), inputs["dt"].shape)
    Gradients(SSM, inputs, dt_softplus=False, dt_limit=(0, 0.5)).check(inputs)


def test_extreme_gates_and_keys_match_float64(kernel):
    inputs = with_state(DELTA, (1, 70), 1)
    gradients = Gradients(DELTA, inputs)
    for huge in -1e4, -np.inf:
        g = inputs["g"].copy()
        g[0, [3, 4, 32, 41]] = huge
        assert not gradients.check(inputs | {"g": g})["g"][0, [3, 4, 32, 41]].any()
    gradients.check(inputs | {"g": np.zeros_like(g), "beta": np.zeros_like(g)})
    gradients.check(inputs | {"k": 1 + inputs["k"] / 50, "beta": np.full_like(g, 1.9)})


@families
def test_a_call_with_no_sequence_passes_the_state_through(kernel, family):
    inputs, keywords = with_state(family, (5,), 2), {"cu_seqlens": [0]}
    gradients = Gradients(family, inputs, keywords)
    found = gradients(inputs, keywords)
    assert_same_bits(found.pop("state"), gradients.cotangents[1])
    assert not any(gradient.any() for gradient in found.values())


def test_drafts_are_left_to_plain_jax():
    inputs = with_state(DELTA, (1, 2), COLUMNS)

    def loss(inputs):
        return DELTA.update(**inputs, slots=[[0, 1]], num_accepted=[1])[0].sum()

    assert "gated_delta_rule_backward" not in kernels_in(compiled(jax.grad(loss), inputs))


def _by_transformers(family, state, **inputs):
    """One sequence's y and state."""
    import torch
    from transformers.models.granitemoehybrid import modeling_granitemoehybrid as granite
    from transformers.models.qwen3_5.modeling_qwen3_5 import torch_recurrent_gated_delta_rule

    if family is CONV:
        joined = torch.cat([state, inputs["x"]], 1)
        y = granite.causal_conv1d_fn(joined.mT, inputs["weight"], inputs["bias"], "silu")
        return y.mT[:, 3:], joined[:, -3:]
    if family is DELTA:
        return torch_recurrent_gated_delta_rule(
            *(inputs[name] for name in ("q", "k", "v", "g", "beta")),
            initial_state=state,
            output_final_state=True,
            use_qk_l2norm_in_kernel=True,
        )
    x, z = inputs.pop("x"), inputs.pop("z")
    y, state = granite.mamba2_chunk_scan(
        x, **inputs, chunk_size=16, initial_states=state, dt_softplus=True, return_final_states=True
    )
    return y * torch.nn.functional.silu(z), state


@pytest.mark.live
@pytest.mark.parametrize(
    ("family", "inputs", "row"),
    [
        (CONV, oracle.conv_inputs((400,), 300, 4), (3, 300)),
        (SSM, oracle.ssm_inputs((400,), 4, 64, 2, 128), (4, 64, 128)),
        (DELTA, oracle.delta_inputs((400,), 2, 128, 2, 128), (2, 128, 128)),
    ],
    ids=["conv", "ssm", "delta"],
)
def test_matches_pytorch(kernel, family, inputs, row):
    import torch

    inputs = inputs | {"state": normal(9, 4, *row)}
    if family is not CONV:  # Nothing is left of the state after these tokens.
        inputs["dt" if family is SSM else "g"][[40, 300]] = 100 if family is SSM else -200
    starts, lengths, slots = [0, 290, 292], [280, 2, 97], [3, 0, 1]
    keywords = {"cu_seqlens": [*starts, 400], "lengths": lengths, "slots": slots}
    gradients = Gradients(family, inputs, keywords)

    d_y, d_state = map(torch.tensor, gradients.cotangents)
    tensors = {name: torch.tensor(x, requires_grad=True) for name, x in inputs.items()}
    with torch.enable_grad():
        loss = (tensors["state"][2] * d_state[2]).sum()
        for start, length, slot in zip(starts, lengths, slots, strict=True):
            tokens = slice(start, start + length)
            own = {name: x[None, tokens] if name in PER_TOKEN else x for name, x in tensors.items()}
            y, state = _by_transformers(family, **own | {"state": tensors["state"][None, slot]})
            loss += (y * d_y[tokens]).sum() + (state * d_state[slot]).sum()
        loss.backward()
    for name, gradient in gradients(inputs, keywords).items():
        assert_close(gradient, tensors[name].grad.numpy(), 1e-4)
