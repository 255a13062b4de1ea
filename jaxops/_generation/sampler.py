"""Chooses each row's next token from its logits."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import jaxops
from jaxops._generation.settings import Settings
from jaxops._generation.transcript import NO_TOKEN, Transcript
from jaxops._models.decoder import Config
from jaxops._models.pytrees import pytree, static


@pytree
class Sampler:
    """Its numbers are arrays, so that changing one compiles nothing. A step that is off is None."""

    seeds: Array  # uint32 [B, 2]
    bias: Array  # [V]
    is_end: Array  # bool [V]
    guidance_scale: Array | None
    penalties: dict[str, Any] | None
    penalty_window: Array  # Negative if none is given.
    filters: dict[str, Any]
    mirostat: dict[str, Any]
    mirostat_version: int = static()
    temperature_last: bool = static()

    def draw(
        self, logits: Array, transcript: Transcript, active: Array
    ) -> tuple[Transcript, Array]:
        """Appends a token to each `active` [B] prompt, from the logits of every row.

        A draw depends on the seed, the row and the position, and not on how steps were grouped.
        Logits that hold NaN give NO_TOKEN.
        """
        has_nan = jnp.isnan(logits).any(axis=-1).reshape(-1, transcript.batch).any(axis=0)
        logits = self._steered(logits, transcript)
        positions = transcript.lengths[: transcript.batch, None].astype(jnp.uint32)
        keys = jax.random.wrap_key_data(self.seeds + positions, impl="threefry2x32")
        filters: dict[str, Any] = self.filters | {"temperature_last": self.temperature_last}
        if self.mirostat_version:
            logits = jaxops.filter_logits(logits, **filters)
            tokens, mu = jaxops.mirostat(
                keys, logits, transcript.mu, **self.mirostat, version=self.mirostat_version
            )
        else:
            tokens, mu = jaxops.sample(keys, logits, **filters), transcript.mu
        tokens = jnp.where(has_nan, NO_TOKEN, tokens)
        return transcript.appended(tokens, mu, active), tokens

    def _steered(self, logits: Array, transcript: Transcript) -> Array:
        # A draft's vocabulary may be padded to another size than the target's.
        missing = len(self.bias) - logits.shape[-1]
        logits = jax.lax.pad(logits, jnp.float32(-jnp.inf), [(0, 0, 0), (0, missing, 0)])
        logits, negative = logits[: transcript.batch] + self.bias[None], logits[transcript.batch :]
        if self.guidance_scale is not None:
            logits = jaxops.apply_guidance(logits, negative, self.guidance_scale)
        return self._penalised(logits, transcript, **self.penalties) if self.penalties else logits

    def _penalised(
        self, logits: Array, transcript: Transcript, repetition: Array, **by_count: Any
    ) -> Array:
        def history(lengths: Array) -> Array:
            window = self.penalty_window
            return transcript.recent(jnp.where(window < 0, lengths, window))

        everything = history(transcript.lengths[: transcript.batch])
        logits = jaxops.apply_penalties(logits, everything, repetition=repetition)
        return jaxops.apply_penalties(logits, history(transcript.reply_lengths()), **by_count)


def create(settings: Settings, batch: int, config: Config) -> Sampler:
    def numbers(*names: str, suffix: str = "") -> dict[str, Any]:
        return {name: np.float32(getattr(settings, name + suffix)) for name in names}

    is_end = np.isin(np.arange(config.vocab_size), config.end_tokens)
    penalties = numbers("repetition", "frequency", "presence", suffix="_penalty")
    window = -1 if settings.penalty_window is None else settings.penalty_window
    top_k = np.int32(min(settings.top_k, config.vocab_size))
    arrays: dict[str, Any] = {
        "seeds": np.random.SeedSequence(settings.seed).generate_state(2 * batch).reshape(-1, 2),
        "bias": _bias(settings, config, is_end),
        "is_end": is_end,
        "guidance_scale": np.float32(settings.guidance_scale) if settings.is_guided else None,
        "penalties": None if list(penalties.values()) == [1, 0, 0] else penalties,
        "penalty_window": np.int32(min(window, 2**31 - 1)),
        "filters": numbers("temperature", "typical_p", "top_p", "min_p") | {"top_k": top_k},
        "mirostat": numbers("tau", "eta"),
    }
    return Sampler(
        **jax.device_put(arrays),
        mirostat_version=settings.mirostat,
        temperature_last=settings.temperature_last,
    )


def _bias(settings: Settings, config: Config, is_end: np.ndarray) -> np.ndarray:
    bias = np.zeros(len(is_end), np.float32)
    for token, value in (settings.logit_bias or {}).items():
        if token >= len(bias):
            raise ValueError(f"logit_bias: token {token} is outside the vocabulary of {len(bias)}")
        bias[token] = value
    bias[np.isin(np.arange(len(bias)), config.suppressed_tokens)] = -np.inf
    if settings.ignore_eos:
        bias[is_end] = -np.inf
    if np.isneginf(bias).all():
        raise ValueError("suppress_tokens, logit_bias and ignore_eos leave no token to choose")
    return bias
