"""`generate` and `stream`."""

import inspect
from collections.abc import Iterable, Iterator
from typing import Any

from jaxops._generation.batch import PromptBatch
from jaxops._generation.declaration import declared
from jaxops._generation.prompts import Prompt, listed
from jaxops._generation.reply import Completion
from jaxops._generation.settings import Settings
from jaxops._models import Model


def generate(model: Model, prompts: Prompt | Iterable[Prompt], **settings: Any) -> Any:
    """Continues one prompt, or a list of prompts of any lengths as one batch.

    Args:
        model: From `load`.
        prompts: A prompt is text or a list of token ids; with `chat`, also a list of
            {"role", "content"} messages. Token ids are always read as they are. Arrays, tuples
            and generators do for lists.
        settings: Those listed below. `seed` may also be a JAX key, `cache_dtype` a dtype, and
            `negative_prompt` a list with one for each prompt.

    Returns:
        A `Completion`, or a list with one for each prompt.

    Raises:
        ValueError: A setting is out of range, a prompt is empty or longer than the context, or
            the draft has another vocabulary.
    """
    given, is_single = listed(prompts)
    batch = PromptBatch(model, given, Settings.of(settings))
    for _ in batch.run(live=False):
        pass
    return batch.completions()[0] if is_single else batch.completions()


generate.__doc__ = f"{inspect.getdoc(generate)}\n\nKeyword Args:" + "".join(
    f"\n    {name}: {setting.help}" for name, setting in declared(Settings).items()
)


class Stream(Iterator[str]):
    """The pieces of a reply's text. Nothing is computed while no piece is asked for.

    An exception while it works, Ctrl-C's included, ends it: reading on raises RuntimeError.

    Attributes:
        completion: The whole reply, once the pieces have run out; None until then.
    """

    def __init__(self, batch: PromptBatch) -> None:
        self.completion: Completion | None = None
        self._batch: PromptBatch | None = batch
        self._steps = batch.run(live=True)
        self._given = 0
        self._has_failed = False

    def __next__(self) -> str:
        if self._has_failed:
            raise RuntimeError("the stream was interrupted by an exception, and cannot go on")
        try:
            return self._next_piece()
        except StopIteration:
            raise
        except BaseException:
            # It may have come between a program's taking of the cache and its return.
            self._has_failed = True
            self.close()
            raise

    def _next_piece(self) -> str:
        if self._batch is None:
            raise StopIteration
        reply = self._batch.replies[0]
        while self._given == len(reply.pieces):
            if reply.finish_reason:
                self.completion = self._batch.completions()[0]
                self.close()
                raise StopIteration
            next(self._steps)
        self._given += 1
        return reply.pieces[self._given - 1]

    def close(self) -> None:
        """Ends the stream, and frees its cache."""
        self._batch, self._steps = None, iter(())


def stream(model: Model, prompt: Prompt, **settings: Any) -> Stream:
    """Like `generate` for one prompt, but yields the text piece by piece as it is written.

    The pieces add up to the completion's text: none splits a character or begins a stop string
    that is then completed.
    """
    if isinstance(model, Model) and model.tokenizer is None:
        raise ValueError("the model has no tokenizer, so it has no text to stream")
    given, is_single = listed(prompt)
    if given and not is_single:
        raise ValueError(f"stream takes one prompt, got a list of {len(given)}")
    return Stream(PromptBatch(model, given or [[]], Settings.of(settings)))
