"""A chat that keeps its cache between turns."""

import bisect
from collections.abc import Iterator
from typing import Any

from jaxops._generation.api import Stream
from jaxops._generation.batch import PromptBatch
from jaxops._generation.engine import Engine
from jaxops._generation.reply import Completion
from jaxops._generation.settings import Settings
from jaxops._models import Model

_Messages = list[dict[str, str]]
# A drop has all the rest read again, so it frees enough for several more turns.
_FILL_AFTER_A_DROP = 0.75


class Conversation:
    """Each turn applies the template to all the messages, and reads only what is new.

    Attributes:
        completion: The last reply.
        has_text: Whether that reply has begun.
        dropped_turns: How many of the oldest turns were dropped to make room for it.
    """

    def __init__(self, model: Model, system_prompt: str | None, **settings: Any) -> None:
        self._model, self._settings = model, Settings.of(settings | {"chat": True})
        self._engine = Engine(model, self._settings, batch=1)
        self._system = [{"role": "system", "content": system_prompt}] if system_prompt else []
        self._history: _Messages = []  # Two messages for each turn.
        self._batch: PromptBatch | None = None
        self.completion: Completion | None = None
        self.has_text = False
        self.dropped_turns = 0

    def reply_to(self, text: str) -> Iterator[str]:
        """The pieces of the reply. A message that is refused changes nothing."""
        message = {"role": "user", "content": text}
        self._batch_of([message])  # Quickly refuses one that would not fit even alone.
        dropped = self._turns_to_drop([*self._history, message])
        messages = [*self._history[2 * dropped :], message]
        self._batch = self._batch_of(messages)
        self.dropped_turns, self.has_text = dropped, False
        return self._pieces(self._batch, messages)

    def interrupt(self) -> None:
        """Ends the reply that is being written. A signal handler may call it."""
        if self._batch:
            self._batch.cancelled = True

    def clear(self) -> None:
        """Forgets all but the system message."""
        self._history = []

    def _batch_of(self, messages: _Messages) -> PromptBatch:
        return PromptBatch(self._model, [[*self._system, *messages]], self._settings, self._engine)

    def _pieces(self, batch: PromptBatch, messages: _Messages) -> Iterator[str]:
        for piece in Stream(batch):
            self.has_text = True
            yield piece
        (self.completion,) = batch.completions()
        if self.has_text or not batch.cancelled:
            self._history = [*messages, {"role": "assistant", "content": self.completion.text}]

    def _turns_to_drop(self, messages: _Messages) -> int:
        """Leaves room for a whole reply, or half of the context if that is less."""
        tokenizer = self._model.tokenizer
        assert tokenizer
        context_size = self._settings.context_size or self._model.config.context_size
        room = context_size - min(self._settings.max_new_tokens, context_size // 2)

        def fits(dropped: int, tokens: float) -> bool:
            return len(tokenizer.encode_chat([*self._system, *messages[2 * dropped :]])) <= tokens

        if fits(0, room):
            return 0
        turns, goal = range(len(messages) // 2), room * _FILL_AFTER_A_DROP
        # The last turn stays if it fits at all, since the message most likely follows from it.
        return bisect.bisect_left(
            turns, True, key=lambda n: fits(n, goal if n < turns[-1] else room)
        )
