"""Chooses tokens from logits, inside a compiled step. Every setting is data, for each row."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

import jaxops
from jaxops._core import native, options
from jaxops._engine.request import NO_TOKEN, Draw, Request
from jaxops._engine.settings import MAX_LOGPROBS
from jaxops._models.pytrees import pytree, static

_FILTERS = "temperature", "top_k", "typical_p", "top_p", "min_p"


class Controls(NamedTuple):
    """One row's numbers, which travel as 32-bit words. `draw_tokens.cc` has the same layout."""

    temperature: np.float32
    top_k: np.int32
    typical_p: np.float32
    top_p: np.float32
    min_p: np.float32
    temperature_last: np.int32
    repetition_penalty: np.float32
    frequency_penalty: np.float32
    presence_penalty: np.float32
    penalty_window: np.int32  # Negative if none is given, as the next.
    logprobs: np.int32
    mirostat: np.int32
    tau: np.float32
    eta: np.float32
    guidance_scale: np.float32
    seed_high: np.uint32
    seed_low: np.uint32
    mu: np.float32
    prompt_length: np.int32
    length: np.int32  # With the reply so far.
    bias: np.int32  # Its row of `Sampler.biases`.
    history: np.int32  # Its row of `Sampler.histories`; negative if it has no penalty.
    mask: np.int32  # Its first row of `Sampler.masks`; negative if it has no grammar.


CONTROLS = np.dtype(list(Controls.__annotations__.items()))
_SETTINGS = Controls._fields[: Controls._fields.index("seed_high")]


def controls(request: Request, *table_rows: int) -> Any:
    """A record of `CONTROLS`, for its next draws."""
    settings, draws, prompt_length = request.rules.settings, request.draws, len(request.prompts[0])
    given = (getattr(settings, name) for name in _SETTINGS)
    numbers = (-1 if x is None else min(x, 2**31 - 1) if type(x) is int else x for x in given)
    mu = draws[-1].mu if draws else 2 * min(settings.tau, 1e38)
    return *numbers, *request.seed, mu, prompt_length, prompt_length + len(draws), *table_rows


@pytree
class Draws:
    """What each of R rows has drawn in this step. Between steps its arrays are NumPy's."""

    counts: Any  # [R]
    tokens: Any  # [R, most]
    mu: Any
    logprobs: Any
    top_tokens: Any  # [R, most, MAX_LOGPROBS]
    top_logprobs: Any

    @classmethod
    def none(cls, rows: int, most: int, vocab_size: int) -> "Draws":
        each, top = (rows, most), (rows, most, min(MAX_LOGPROBS, vocab_size))
        ints, floats = (functools.partial(jnp.zeros, dtype=x) for x in (jnp.int32, jnp.float32))
        return cls(ints(rows), ints(each), floats(each), floats(each), ints(top), floats(top))

    def last(self) -> Array:
        return self.tokens[jnp.arange(len(self.counts)), self.counts - 1]

    def of_row(self, row: int, top: int) -> list[Draw]:
        fields = self.tokens, self.logprobs, self.top_tokens, self.top_logprobs, self.mu
        return as_draws(top, *(x[row, : self.counts[row]] for x in fields))


def as_draws(
    top: int, tokens: Any, logprobs: Any, top_tokens: Any, top_logprobs: Any, *mu: Any
) -> list[Draw]:
    likeliest = map(dict, map(zip, top_tokens[:, :top].tolist(), top_logprobs[:, :top].tolist()))
    return list(map(Draw, tokens.tolist(), logprobs.tolist(), likeliest, *(x.tolist() for x in mu)))


def scored(logits: Array, tokens: Array) -> tuple[Array, Array, Array]:
    """The log-probability of each row's token; its likeliest tokens, and theirs."""
    # Unguided, this op is a log-softmax whose rows never affect each other's bits.
    each = jaxops.apply_guidance(logits, logits, 1.0)
    values, ids = jaxops.top_k(each, min(MAX_LOGPROBS, logits.shape[1]))
    return each[jnp.arange(len(tokens)), tokens], ids, values


def _where(rows: Array, compute: Callable[[], Any], others: Any) -> Any:
    """`compute()` in these `rows`. If there is none, it takes no time."""

    def merged(new: Array, old: Array) -> Array:
        return jnp.where(lax.expand_dims(rows, range(1, old.ndim)), new, old)

    return lax.cond(rows.any(), lambda: jax.tree.map(merged, compute(), others), lambda: others)


@pytree
class Sampler:
    """The methods say in public ops what the CPU does in one kernel, which is quicker to compile.

    A guided row's negative prompt is the row after it.

    Attributes:
        controls: [R, len(Controls)].
        biases: [any, V].
        histories: [any, capacity], the tokens of the rows that have penalties.
        masks: [any, V / 32], a bit for each token that a grammar allows, for one draw.
    """

    controls: Array
    biases: Array
    histories: Array
    masks: Array
    has_kernel: bool = static()

    def draw(
        self, draws: Draws, logits: Array, firsts: Array, spans: Array, ids: Array | None = None
    ) -> Draws:
        """Each row draws from up to `spans` [R] lines of `logits`, from its line `firsts` [R] on.

        It goes on to a line only if it has drawn what that line read: its entry of `ids`. So the
        text is that of plain decoding with the same seed, whatever was drafted.
        """
        if self.has_kernel:
            given = {"firsts": firsts, "spans": spans, "logits": logits, "ids": ids}
            return _on_kernel(vars(draws), vars(self) | given)
        if ids is None:
            return self._draw(draws, logits, firsts, spans > 0)

        def again(carry: tuple[Array, Array, Draws]) -> tuple[Array, Array, Draws]:
            due, place, draws = carry
            draws = self._draw(draws, logits, firsts + place, due)
            place += 1
            return due & (place < spans) & (draws.last() == ids[firsts + place]), place, draws

        first = spans > 0, jnp.int32(0), draws
        return lax.while_loop(lambda carry: carry[0].any(), again, first)[-1]

    def _draw(self, draws: Draws, logits: Array, lines: Array, due: Array) -> Draws:
        """A draw depends on its seed and its position, and not on how steps were grouped."""
        columns = zip(self.controls.T, Controls.__annotations__.values(), strict=True)
        own: Any = Controls(*(words.view(dtype) for words, dtype in columns))
        rows, count = jnp.arange(len(due)), draws.counts
        mu = jnp.where(count > 0, draws.mu[rows, count - 1], own.mu)
        # A draft's vocabulary may be padded to another size than the target's.
        missing = self.biases.shape[1] - logits.shape[1]
        raw = lax.pad(logits[lines], np.float32(-np.inf), [(0, 0, 0), (0, missing, 0)])

        def guided() -> tuple[Array, Array]:
            steered = jaxops.apply_guidance(z, raw[rows + 1], own.guidance_scale)
            return steered, has_nan | has_nan[rows + 1]

        def penalised() -> Array:
            return _penalised(z, own, self.histories[own.history], draws.tokens, count)

        def masked() -> Array:
            token = jnp.arange(z.shape[1], dtype=jnp.int32)
            bits = self.masks[own.mask + count][:, token // 32] >> token % 32
            return jnp.where(bits & 1, z, -jnp.inf)

        z, has_nan = raw + self.biases[own.bias], jnp.isnan(raw).any(axis=1)
        z = _where(due & (own.mask >= 0), masked, z)
        z, has_nan = _where(due & (own.guidance_scale != 1), guided, (z, has_nan))
        z = _where(due & (own.history >= 0), penalised, z)
        tokens, mu = _chosen(z, own, due, own.length + count, mu)
        tokens = jnp.where(has_nan, NO_TOKEN, tokens)
        unscored = (
            jnp.zeros_like(x[:, 0]) for x in (draws.logprobs, draws.top_tokens, draws.top_logprobs)
        )
        new = (
            tokens,
            mu,
            *_where(due & (own.logprobs >= 0), lambda: scored(raw, tokens), tuple(unscored)),
        )

        at = rows, jnp.where(due, count, draws.tokens.shape[1])
        old = jax.tree.leaves(draws)[1:]
        stored = (x.at[at].set(value, mode="drop") for x, value in zip(old, new, strict=True))
        return Draws(count + due, *stored)


def _on_kernel(state: dict[str, Array], others: dict[str, Any]) -> Draws:
    operands = state | {name: x for name, x in others.items() if isinstance(x, Array)}
    results = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in state.values()]
    aliases = {place: place for place in range(len(state))}
    call = jax.ffi.ffi_call(
        native.target(native.DRAW_TOKENS), results, input_output_aliases=aliases
    )
    chosen = options.current()
    attributes = {
        "operands": ",".join(operands),
        "threads": chosen.threads,
        "isa": chosen.isa or "",
    }
    return Draws(*call(*operands.values(), kernel=native.DRAW_TOKENS, **attributes))


def _penalised(logits: Array, own: Any, earlier: Array, drawn: Array, count: Array) -> Array:
    def last(wanted: Array) -> Array:
        wanted = jnp.where(own.penalty_window < 0, wanted, own.penalty_window)

        def among(tokens: Array, length: Array, later: Any) -> Array:
            age = length[:, None] - jnp.arange(tokens.shape[1], dtype=jnp.int32)
            return jnp.where((age > 0) & (age <= (wanted - later)[:, None]), tokens, NO_TOKEN)

        return jnp.concatenate([among(earlier, own.length, count), among(drawn, count, 0)], axis=1)

    length = own.length + count
    logits = jaxops.apply_penalties(logits, last(length), repetition=own.repetition_penalty)
    by_count = {"frequency": own.frequency_penalty, "presence": own.presence_penalty}
    return jaxops.apply_penalties(logits, last(length - own.prompt_length), **by_count)


def _chosen(logits: Array, own: Any, due: Array, position: Array, mu: Array) -> tuple[Array, Array]:
    seeds = jnp.stack([own.seed_high, own.seed_low], axis=1) + position[:, None].astype(jnp.uint32)
    keys = jax.random.wrap_key_data(seeds, impl="threefry2x32")
    filters, is_last = {name: getattr(own, name) for name in _FILTERS}, own.temperature_last > 0

    def in_either_order(op: Any, rows: Array, others: Array) -> Array:
        for order, these in (False, rows & ~is_last), (True, rows & is_last):
            others = _where(these, functools.partial(op, temperature_last=order), others)
        return others

    def by_mirostat() -> tuple[Array, Array]:
        filtered = functools.partial(jaxops.filter_logits, logits, **filters)
        inputs = keys, in_either_order(filtered, due, logits), mu
        draw = functools.partial(jaxops.mirostat, *inputs, tau=own.tau, eta=own.eta)
        return _where(own.mirostat == 1, functools.partial(draw, version=1), draw(version=2))

    sampled = functools.partial(jaxops.sample, keys, logits, **filters)
    tokens = in_either_order(sampled, due & (own.mirostat == 0), jnp.zeros_like(position))
    return _where(due & (own.mirostat > 0), by_mirostat, (tokens, mu))
