"""A chat that keeps its cache between turns."""

import bisect
from collections.abc import Callable, Iterator
from typing import Any

from jaxops._engine import intake
from jaxops._engine.api import engine_for
from jaxops._engine.reply import Completion
from jaxops._engine.settings import Settings
from jaxops._engine.stream import Stream
from jaxops._models import Model

_Messages = list[dict[str, Any]]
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
        self._engine, self._given = engine_for(model, settings | {"chat": True}, prompts=1)
        self._model, self._settings = model, Settings.of(self._given)
        self._system = [{"role": "system", "content": system_prompt}] if system_prompt else []
        self._history: _Messages = []  # Two messages for each turn.
        self._stream: Stream | None = None
        self._is_interrupted = False
        self.completion: Completion | None = None
        self.has_text = False
        self.dropped_turns = 0

    def reply_to(
        self, text: str, on_reasoning: Callable[[str], None] | None = None
    ) -> Iterator[str]:
        """The pieces of the reply. A message that is refused changes nothing."""
        message = {"role": "user", "content": text}
        self._stream_of([message]).close()  # Quickly refuses one that would not fit even alone.
        dropped = self._turns_to_drop([*self._history, message])
        messages = [*self._history[2 * dropped :], message]
        self._stream = self._stream_of(messages)
        self._stream.on_reasoning = on_reasoning
        self.dropped_turns, self.has_text, self._is_interrupted = dropped, False, False
        return self._pieces(self._stream, messages)

    def interrupt(self) -> None:
        """Ends the reply that is being written. A signal handler may call it."""
        self._is_interrupted = True
        if self._stream:
            self._stream.stop()

    def clear(self) -> None:
        """Forgets all but the system message."""
        self._history = []

    def _stream_of(self, messages: _Messages) -> Stream:
        return self._engine.stream([*self._system, *messages], **self._given)

    def _pieces(self, stream: Stream, messages: _Messages) -> Iterator[str]:
        for piece in stream:
            self.has_text = True
            yield piece
        self.completion = stream.completion
        if self.completion and (self.has_text or not self._is_interrupted):
            reply = {"content": self.completion.text, "reasoning": self.completion.reasoning}
            self._history = [*messages, {"role": "assistant", **reply}]

    def _turns_to_drop(self, messages: _Messages) -> int:
        """Leaves room for a whole reply, or half of the context if that is less."""
        tokenizer = self._model.tokenizer
        assert tokenizer
        context_size = intake.context_size(self._model, self._settings)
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
