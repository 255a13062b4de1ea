"""A chat that keeps its cache between turns."""

from collections.abc import Iterator
from typing import Any

from jaxops._generation.api import Stream
from jaxops._generation.batch import Batch
from jaxops._generation.engine import Engine
from jaxops._generation.reply import Completion
from jaxops._generation.settings import Settings
from jaxops._models import Model


class Conversation:
    """Each turn applies the template to all the messages, and reads only what is new.

    Attributes:
        completion: The last reply.
    """

    def __init__(self, model: Model, system_prompt: str | None, **settings: Any) -> None:
        self._model, self._settings = model, Settings.of(settings | {"chat": True})
        self._engine = Engine(model, self._settings, batch=1)
        self._messages = [{"role": "system", "content": system_prompt}] if system_prompt else []
        self._batch: Batch | None = None
        self.completion: Completion | None = None

    def reply_to(self, text: str) -> Iterator[str]:
        messages = [*self._messages, {"role": "user", "content": text}]
        self._batch = Batch(self._model, [messages], self._settings, self._engine)
        yield from Stream(self._batch)
        (self.completion,) = self._batch.completions()
        self._messages = [*messages, {"role": "assistant", "content": self.completion.text}]

    def interrupt(self) -> None:
        """Ends the reply that is being written. A signal handler may call it."""
        if self._batch:
            self._batch.cancelled = True
