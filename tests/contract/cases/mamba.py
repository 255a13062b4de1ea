import jax.numpy as jnp
import numpy as np

import jaxops
from tests.contract.case import BATCH, Case
from tests.support import normal

HEADS, SIZE, STATE_SIZE, CHANNELS = 2, 20, 96, 40


def _lengths(seed, most):
    return np.random.default_rng(seed).integers(1, most + 1, BATCH, np.int32)


def _conv_rows(seed, *tokens, dtype=jnp.float32):
    # A wide state, so that a copy of it would stand out among the temporaries.
    state = normal(seed, BATCH, 48, CHANNELS, dtype=dtype)
    return state, normal(seed + 1, BATCH, *tokens, CHANNELS)


def _conv_shared(seed):
    return normal(seed, CHANNELS, 4), normal(seed + 1, CHANNELS)


def _ssm_rows(seed, *tokens):
    return (
        normal(seed, BATCH, HEADS, SIZE, STATE_SIZE),
        normal(seed + 1, BATCH, *tokens, HEADS, SIZE),
        normal(seed + 2, BATCH, *tokens, HEADS),
        normal(seed + 3, BATCH, *tokens, 1, STATE_SIZE),
        normal(seed + 4, BATCH, *tokens, 1, STATE_SIZE),
    )


def _ssm_shared(seed):
    return -np.exp(normal(seed, HEADS)), normal(seed + 1, HEADS)


def _delta_rows(seed, tokens):
    return (
        normal(seed, BATCH, 2 * HEADS, STATE_SIZE, SIZE),
        normal(seed + 1, BATCH, tokens, HEADS, STATE_SIZE),
        normal(seed + 2, BATCH, tokens, HEADS, STATE_SIZE),
        normal(seed + 3, BATCH, tokens, 2 * HEADS, SIZE),
        -np.exp(normal(seed + 4, BATCH, tokens, 2 * HEADS) - 2),
        np.abs(np.tanh(normal(seed + 5, BATCH, tokens, 2 * HEADS))),
        _lengths(seed, tokens + 1),
    )


_STATE = {"state": 0, "new_state": lambda result: result[1]}

CASES = [
    Case(
        "causal_conv1d",
        lambda state, x, lengths, weight, bias: jaxops.causal_conv1d(
            x, weight, bias, activation="silu", state=state, lengths=lengths
        ),
        rows=lambda seed: (*_conv_rows(seed, 6), _lengths(seed, 6)),
        symbolic={6: "t"},
        shared=_conv_shared,
        split=(2, 2, None, 0, 0),
        **_STATE,
    ),
    Case(
        "causal_conv1d_update",
        lambda state, x, weight, bias: jaxops.causal_conv1d_update(state, x, weight, bias),
        rows=lambda seed: _conv_rows(seed, dtype=jnp.bfloat16),
        shared=_conv_shared,
        split=(2, 1, 0, 0),
        **_STATE,
    ),
    Case(
        "mamba_chunk_scan",
        lambda state, x, dt, B, C, lengths, A, D: jaxops.mamba_chunk_scan(
            x, dt, A, B, C, D=D, dt_softplus=True, state=state, lengths=lengths
        ),
        rows=lambda seed: (*_ssm_rows(seed, 16), _lengths(seed, 20)),
        symbolic={16: "t"},
        shared=_ssm_shared,
        split=(1, 2, 2, None, None, None, 0, 0),
        **_STATE,
    ),
    Case(
        "selective_state_update",
        lambda state, x, dt, B, C, A, D: jaxops.selective_state_update(
            state, x, dt, A, B, C, D=D, dt_softplus=True
        ),
        rows=_ssm_rows,
        shared=_ssm_shared,
        split=(1, 1, 1, None, None, 0, 0),
        **_STATE,
    ),
    Case(
        "gated_delta_rule",
        lambda state, q, k, v, g, beta, lengths: jaxops.gated_delta_rule(
            q, k, v, g, beta, normalize=True, state=state, lengths=lengths
        ),
        rows=lambda seed: _delta_rows(seed, 3),
        symbolic={3: "t"},
        split=(1, 2, 2, 2, 2, 2, None),
        **_STATE,
    ),
]
