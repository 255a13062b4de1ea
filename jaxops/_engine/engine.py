"""`Engine`: the calls of any number of threads, in one batch."""

import collections
import dataclasses
import threading
import weakref
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, Literal

import jax
import numpy as np
from jax.typing import DTypeLike

from jaxops._engine import intake, sizes
from jaxops._engine.batcher import Batcher
from jaxops._engine.prompts import Prompt, listed
from jaxops._engine.reply import NAN_LOGITS, Reply
from jaxops._engine.request import Request
from jaxops._engine.scheduling import pages_for
from jaxops._engine.settings import Settings
from jaxops._engine.stream import Stream
from jaxops._models import Model


class Engine:
    """Serves requests from one cache, which it keeps between calls.

    Calls from several threads run in one batch, which requests join and leave between steps. A
    prompt that begins as an earlier one did, or as an earlier prompt and its reply, is read only
    from about where they part. There is no thread of its own: a call that waits does the work.

    Args:
        model: From `load`. The others are described with `generate`.
    """

    def __init__(
        self,
        model: Model,
        *,
        max_sequences: int | None = None,
        cache_tokens: int | None = None,
        cache_dtype: DTypeLike | None = None,
        draft: Model | Literal["ngram"] | None = None,
        draft_tokens: int | None = None,
        threads: int | None = None,
        threads_batch: int | None = None,
        threads_draft: int | None = None,
        threads_batch_draft: int | None = None,
    ) -> None:
        given = {name: x for name, x in locals().items() if name not in ("self", "model")}
        self._model, self._settings = checked_model(model), Settings.of(given)
        self._batcher = Batcher(model, self._settings)
        self._idle = threading.Condition()
        self._worker: object = None

    @property
    def model(self) -> Model:
        """Assigning one of the same shapes swaps the weights, and compiles nothing.

        Earlier requests finish with the old weights, and then all cached prefixes are dropped.
        """
        return self._model

    @model.setter
    def model(self, model: Model) -> None:
        def kind(model: Model) -> Any:
            leaves, structure = jax.tree.flatten(dataclasses.replace(model, tokenizer=None))
            return structure, [(x.shape, x.dtype) for x in leaves]

        if kind(checked_model(model)) != kind(self._model):
            raise ValueError(
                "the new model must have the architecture, the formats and the mesh of the old; "
                "another needs an Engine of its own"
            )
        shardings = jax.tree.map(lambda x: getattr(x, "sharding", None), self._model.weights)
        self._model = dataclasses.replace(model, weights=jax.device_put(model.weights, shardings))
        self._batcher.inbox.append(self._model)

    def generate(
        self, prompts: Prompt | Iterable[Prompt], *, overrides: Any = None, **settings: Any
    ) -> Any:
        """As `jaxops.generate`, less the settings that the engine was made with."""
        given, is_single = listed(prompts)
        groups = self._replies(given, settings, overrides)
        replies = {reply.request: reply for group in groups for reply in group}
        for request in self._follow(list(replies)):
            replies[request].update()
        results = [[reply.completion() for reply in group] for group in groups]
        unwrapped = [group if len(group) > 1 else group[0] for group in results]
        return unwrapped[0] if is_single else unwrapped

    def stream(self, prompt: Prompt, **settings: Any) -> Stream:
        """As `jaxops.stream`, less the settings that the engine was made with."""
        if self._model.tokenizer is None:
            raise ValueError("the model has no tokenizer, so it has no text to stream")
        given, is_single = listed(prompt)
        if given and not is_single:
            raise ValueError(f"stream takes one prompt, got a list of {len(given)}")
        [[reply, *others]] = self._replies(given or [[]], settings, settings.pop("overrides", None))
        if others:
            raise ValueError(f"stream gives one reply, so n must be 1; got {len(others) + 1}")
        reply.request.is_streamed = True
        return Stream(reply, self._follow([reply.request]))

    def score(self, prompts: Prompt | Iterable[Prompt]) -> Any:
        """As `jaxops.score`."""
        given, is_single = listed(prompts)
        requests = intake.for_scores(self._model, given, self._settings)
        collections.deque(self._follow(requests), maxlen=0)
        scores = [np.array(request.scores, np.float32) for request in requests]
        if any(np.isnan(each).any() for each in scores):
            raise ValueError(NAN_LOGITS)
        return scores[0] if is_single else scores

    def _replies(
        self, given: Sequence[Prompt], settings: Mapping[str, Any], overrides: Any
    ) -> list[list[Reply]]:
        model = self._model
        groups = intake.for_replies(model, given, self._settings.overridden(settings), overrides)
        return [[Reply(request, model.tokenizer) for request in group] for group in groups]

    def _follow(self, requests: Sequence[Request]) -> Iterator[Request]:
        """Submits them, and yields each one whenever it has changed, until all are done."""
        news: collections.deque[Request] = collections.deque()
        for request in requests:
            self._check_fit(request)
            request.news = news
        changes = self._changes(set(requests), news)
        weakref.finalize(changes, _cancel, requests).atexit = False
        self._batcher.inbox.extend(requests)
        return changes

    def _changes(self, open: set[Request], news: collections.deque[Request]) -> Iterator[Request]:
        while open:
            while not news:
                self._work_unless(news)
            if (request := news.popleft()) in open:
                open -= {request} if request.is_done else set()
                yield request

    def _work_unless(self, news: collections.deque[Request]) -> None:
        """Runs a step for everyone, unless another thread's brings news first."""
        me = object()
        try:
            with self._idle:
                self._idle.wait_for(lambda: news or self._worker is None)
                if news:
                    return
                self._worker = me
            self._batcher.step()
        finally:
            if self._worker is me:
                with self._idle:
                    self._worker = None
                    self._idle.notify_all()

    def _check_fit(self, request: Request) -> None:
        capacity, bound = self._batcher.target.capacity, self._settings.cache_tokens
        if len(request.prompts) > capacity.rows:
            raise ValueError("guidance takes two sequences, and max_sequences is 1")
        tokens, lanes = request.most_tokens, sizes.count_lanes(self._model)
        pages = sum(pages_for(count - 1) for count in tokens)
        if bound and (sum(tokens) * lanes > bound or pages > capacity.pages):
            each = f" shared among {lanes} indices of the data axis" if lanes > 1 else ""
            raise ValueError(
                f"a request of up to {sum(tokens)} tokens, with its reply, can never fit in "
                f"cache_tokens of {bound}{each}; raise that, or lower max_new_tokens"
            )


def checked_model(model: Any) -> Model:
    if not isinstance(model, Model):
        raise ValueError(f"model must be a model from `load`, got {model!r:.80}")
    return model


def _cancel(requests: Sequence[Request]) -> None:
    for request in requests:
        request.is_cancelled = True
