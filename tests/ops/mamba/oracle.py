"""The recurrent ops in float64, one sequence and one token at a time."""

import dataclasses

import numpy as np

from tests.support import assert_close, assert_same_bits, f64, normal


def silu(x):
    return x * (0.5 + 0.5 * np.tanh(x / 2))


@dataclasses.dataclass
class Sequence:
    tokens: list  # Each one's index in x.
    start: np.ndarray  # A copy of its row of the state, or zeros.
    destinations: list  # None where nothing is written.
    accepted: int | None

    def store(self, states, pool, written):
        """Of the states after each token, those that the op keeps."""
        kept = states if self.accepted else states[-1:]
        for slot, value in zip(self.destinations, kept, strict=False):
            if slot is not None:
                pool[slot], written[slot] = value, True


def sequences(
    shape,
    state,
    lengths=None,
    cu_seqlens=None,
    slots=None,
    dst_slots=None,
    has_initial_state=None,
    num_accepted=None,
):
    """The sequences that have a slot and tokens."""
    if cu_seqlens is None:
        owned = [[(i, t) for t in range(shape[1])] for i in range(shape[0])]
    else:
        bounds = np.maximum.accumulate([min(max(int(i), 0), shape[0]) for i in cu_seqlens])
        owned = [list(range(*bounds[i : i + 2])) for i in range(len(bounds) - 1)]
    for i, tokens in enumerate(owned):
        tokens = tokens if lengths is None else tokens[: max(int(lengths[i]), 0)]
        sources = [i] if slots is None else np.ravel(slots[i]).tolist()
        targets = sources if dst_slots is None else np.ravel(dst_slots[i]).tolist()
        accepted = None if num_accepted is None else max(int(num_accepted[i]), 1)
        source = sources[min(accepted or 1, len(sources)) - 1]
        if tokens and 0 <= source < len(state):
            resumes = has_initial_state is None or has_initial_state[i]
            start = f64(state[source]) if resumes else np.zeros(state.shape[1:])
            targets = [slot if 0 <= slot < len(state) else None for slot in targets]
            yield Sequence(tokens, start, targets, accepted)


def conv(x, weight, bias=None, activation=None, *, state, **keywords):
    """Returns y, the new state, and which of its elements were written."""
    x, weight, past = f64(x), f64(weight), weight.shape[1] - 1
    y, new, written = np.zeros(x.shape), f64(state), np.zeros(state.shape, bool)
    for sequence in sequences(x.shape, state, **keywords):
        first = min((sequence.accepted or 1) - 1, state.shape[1] - past)
        inputs = list(sequence.start[first : first + past])
        for token in sequence.tokens:
            inputs.append(x[token])
            total = np.sum(weight.T * inputs[-past - 1 :], 0) + (0 if bias is None else f64(bias))
            y[token] = silu(total) if activation else total
        kept = inputs[1 if sequence.accepted else len(sequence.tokens) :][: state.shape[1]]
        if (slot := sequence.destinations[0]) is not None and kept:
            new[slot, : len(kept)], written[slot, : len(kept)] = kept, True
    return y, new, written


def ssm(
    x, dt, A, B, C, D=None, z=None, dt_bias=None, dt_softplus=False, dt_limit=None, *, state, **keys
):
    """Returns y, the new state, and which of its elements were written."""
    heads = x.shape[-2]
    y, new, written = np.zeros(x.shape), f64(state), np.zeros(state.shape, bool)
    A = f64(A) if A.ndim == 3 else f64(A)[:, None, None]

    def channels(values):
        return f64(values).reshape(heads, -1)

    def of_heads(values):
        return np.repeat(f64(values), heads // len(values), axis=0)[:, None]

    for sequence in sequences(x.shape, state, **keys):
        S, states = sequence.start, []
        for token in sequence.tokens:
            step = channels(dt[token]) + (0 if dt_bias is None else channels(dt_bias))
            step = np.logaddexp(step, 0) if dt_softplus else step
            step = np.clip(step, *dt_limit or (-np.inf, np.inf))[..., None]
            S = np.exp(step * A) * S + step * f64(x[token])[..., None] * of_heads(B[token])
            states.append(S)
            y[token] = np.sum(S * of_heads(C[token]), -1)
            y[token] += 0 if D is None else channels(D) * f64(x[token])
            y[token] *= 1 if z is None else silu(f64(z[token]))
        sequence.store(states, new, written)
    return y, new, written


def delta_rule(q, k, v, g, beta, scale=None, normalize=False, *, state, **keywords):
    """Returns o, the new state, and which of its elements were written."""
    o, new, written = np.zeros(v.shape), f64(state), np.zeros(state.shape, bool)
    q, k = (np.repeat(f64(x), v.shape[-2] // x.shape[-2], axis=-2) for x in (q, k))
    if normalize:
        q, k = (x / np.sqrt(np.sum(x * x, -1, keepdims=True) + 1e-6) for x in (q, k))
    q = q / np.sqrt(q.shape[-1]) if scale is None else q * scale
    for sequence in sequences(v.shape, state, **keywords):
        S, states = sequence.start, []
        for token in sequence.tokens:
            key, rate = k[token][:, :, None], f64(beta[token])[:, None, None]
            S = np.exp(f64(g[token]))[:, None, None] * S
            S = S - rate * key * (key.swapaxes(1, 2) @ S) + rate * key * f64(v[token])[:, None]
            states.append(S)
            o[token] = np.einsum("hk,hkv->hv", q[token], S)
        sequence.store(states, new, written)
    return o, new, written


def assert_matches(actual, expected, before):
    """Compares an op's results with the oracle's. What was not written must keep its bits."""
    (y, state), (expected_y, expected_state, written) = actual, expected
    assert_close(y, expected_y)
    np.testing.assert_array_equal(f64(y)[expected_y == 0], 0)
    assert_close(state, expected_state)
    assert_same_bits(np.asarray(state)[~written], before[~written])


def conv_inputs(tokens, channels, taps, dtype=np.float32, seed=0):
    return {
        "x": normal(seed, *tokens, channels, dtype=dtype),
        "weight": normal(seed + 1, channels, taps, dtype=dtype),
        "bias": normal(seed + 2, channels),
    }


def ssm_inputs(tokens, heads=4, size=5, groups=2, state_size=7, dtype=np.float32, seed=0):
    return {
        "x": normal(seed, *tokens, heads, size, dtype=dtype),
        "dt": normal(seed + 1, *tokens, heads, dtype=dtype),
        "A": -np.exp(normal(seed + 2, heads)),
        "B": normal(seed + 3, *tokens, groups, state_size, dtype=dtype),
        "C": normal(seed + 4, *tokens, groups, state_size, dtype=dtype),
        "D": normal(seed + 5, heads),
        "z": normal(seed + 6, *tokens, heads, size, dtype=dtype),
        "dt_bias": normal(seed + 7, heads) - 2,
    }


def delta_inputs(tokens, heads=4, size=5, key_heads=2, key_size=7, dtype=np.float32, seed=0):
    """Decays are slow enough for a state to outlast a chunk."""
    return {
        "v": normal(seed, *tokens, heads, size, dtype=dtype),
        "q": normal(seed + 1, *tokens, key_heads, key_size, dtype=dtype),
        "k": normal(seed + 2, *tokens, key_heads, key_size, dtype=dtype),
        "g": -np.exp(normal(seed + 3, *tokens, heads) - 4),
        "beta": (1 / (1 + np.exp(normal(seed + 4, *tokens, heads)))).astype(dtype),
    }
