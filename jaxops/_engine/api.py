"""`generate`, `stream` and `score`: each runs on an engine of its own."""

import dataclasses
import inspect
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from jaxops._core import options
from jaxops._engine import sizes
from jaxops._engine.declaration import declared
from jaxops._engine.engine import Engine, checked_model
from jaxops._engine.prompts import Prompt, listed
from jaxops._engine.settings import Settings, of_engine
from jaxops._engine.stream import Stream
from jaxops._models import Model

_MOST_ON_ACCELERATORS = 256


def generate(
    model: Model,
    prompts: Prompt | Iterable[Prompt],
    *,
    overrides: Any = None,
    **settings: Any,
) -> Any:
    """Continues one prompt, or a list of prompts of any lengths as one batch.

    Args:
        model: From `load`.
        prompts: A prompt is text or a list of token ids; with `chat`, also a list of
            {"role", "content"} messages. Token ids are always read as they are. Arrays, tuples
            and generators do for lists.
        overrides: For each prompt, a dict of settings that replace the common ones. A prompt with
            a `seed` there draws as it would alone.
        settings: Those listed below. `seed` may also be a JAX key, `cache_dtype` a dtype, and
            `negative_prompt` a list with one for each prompt.

    Returns:
        A `Completion`, or with `n` above 1 a list of them. For a list of prompts, a list of those.

    Raises:
        ValueError: A setting is out of range, a prompt is empty or longer than the context, or
            the draft has another vocabulary.
    """
    given, is_single = listed(prompts)
    engine, rest = engine_for(model, settings | {"overrides": overrides}, len(given))
    results = engine.generate(given, **rest)
    return results[0] if is_single else results


generate.__doc__ = f"{inspect.getdoc(generate)}\n\nKeyword Args:" + "".join(
    f"\n    {name}: {setting.help}" for name, setting in declared(Settings).items()
)


def stream(model: Model, prompt: Prompt, **settings: Any) -> Stream:
    """Like `generate` for one prompt, but yields the text piece by piece as it is written.

    The pieces add up to the completion's text: none splits a character or begins a stop string
    that is then completed.
    """
    engine, rest = engine_for(model, settings, 1)
    return engine.stream(prompt, **rest)


def score(model: Model, prompts: Prompt | Iterable[Prompt], **settings: Any) -> Any:
    """How likely the model finds each token of a prompt, given those before it.

    Args:
        prompts: Text or token ids, or a list of those.
        settings: Those of `Engine`.

    Returns:
        The float32 log-probabilities [tokens - 1], from the second token on. For a list of
        prompts, a list of those.
    """
    return Engine(model, **settings).score(prompts)


def engine_for(
    model: Model, settings: dict[str, Any], prompts: int
) -> tuple[Engine, dict[str, Any]]:
    """An engine for one call, in one of a few sizes, and the settings that remain."""
    shared = of_engine(settings)
    rest = {name: value for name, value in settings.items() if name not in shared}
    counted = Settings.of(
        {x: rest[x] for x in ("n", "guidance_scale", "context_size") if x in rest}
    )
    sequences = max(prompts * counted.n * (1 + counted.is_guided), 1)
    if rest.get("overrides") is not None:  # They may ask for more replies, or for guidance.
        sequences = max(sequences, 4)
    if sequences > 2 and sizes.on_cpu_kernels(checked_model(model), options.current()):
        sequences = sizes.DEFAULT_SEQUENCES
    if shared.get("max_sequences") is None:
        shared["max_sequences"] = min(1 << (sequences - 1).bit_length(), _MOST_ON_ACCELERATORS)
    if counted.context_size and _keep_context_size(rest.get("overrides")):
        config = checked_model(model).config.within(counted.context_size)
        model = model if config is model.config else dataclasses.replace(model, config=config)
    return Engine(model, **shared), rest


def _keep_context_size(overrides: Any) -> bool:
    if not isinstance(overrides, Sequence):
        return overrides is None
    return not any(isinstance(own, Mapping) and "context_size" in own for own in overrides)
