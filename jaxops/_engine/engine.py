"""`Engine`: the calls of any number of threads, in one batch."""

import collections
import dataclasses
import functools
import itertools
import threading
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, Literal

import jax
import numpy as np
from jax.typing import DTypeLike

from jaxops._engine import intake, sizes
from jaxops._engine.batcher import Batcher
from jaxops._engine.prompts import Prompt, listed
from jaxops._engine.reply import Reply
from jaxops._engine.request import NAN_LOGITS, NO_TOKEN, Draw, Request
from jaxops._engine.scheduling import PAGE, pages_for
from jaxops._engine.settings import Settings
from jaxops._engine.stream import Deltas, Stream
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
                "the new model must have the architecture, the formats and the mesh of the old, "
                "and the same shape of adapters; another needs an Engine of its own"
            )
        shardings = [getattr(x, "sharding", None) for x in jax.tree.leaves(self._model)]
        leaves, structure = jax.tree.flatten(model)
        self._model = jax.tree.unflatten(structure, jax.device_put(leaves, shardings))
        for request in self._batcher.requests():
            leaves = jax.tree.leaves(request.model)
            if any(isinstance(x, jax.Array) and x.is_deleted() for x in leaves):
                request.failure = "the weights that the request began with were donated or deleted"
                request.cancel()

    def generate(
        self, prompts: Prompt | Iterable[Prompt], *, overrides: Any = None, **settings: Any
    ) -> Any:
        """As `jaxops.generate`, less the settings that the engine was made with."""
        given, is_single = listed(prompts)
        groups = self._replies(given, settings, overrides)
        ended = {x.index: x.completion for x in self._deltas(groups) if x.completion}
        in_order = (ended[index] for index in range(len(ended)))
        results = [[next(in_order) for _ in group] for group in groups]
        unwrapped = [group if len(group) > 1 else group[0] for group in results]
        return unwrapped[0] if is_single else unwrapped

    def stream(self, prompt: Prompt, **settings: Any) -> Stream:
        """As `jaxops.stream`, less the settings that the engine was made with."""
        if self._model.tokenizer is None:
            raise ValueError("the model has no tokenizer, so it has no text to stream")
        given, is_single = listed(prompt)
        if given and not is_single:
            raise ValueError(f"stream takes one prompt, got a list of {len(given)}")
        [replies] = self._replies(given or [[]], settings, settings.pop("overrides", None))
        if len(replies) > 1:
            raise ValueError(f"stream gives one reply, so n must be 1; got {len(replies)}")
        return Stream(self._deltas([replies], is_streamed=True))

    def deltas(
        self, prompts: Prompt | Iterable[Prompt], *, overrides: Any = None, **settings: Any
    ) -> Deltas:
        """For a server: like `generate`, but yields what each reply gains, as it does."""
        groups = self._replies(listed(prompts)[0], settings, overrides)
        return self._deltas(groups, is_streamed=True)

    def score(self, prompts: Prompt | Iterable[Prompt]) -> Any:
        """As `jaxops.score`."""
        given, is_single = listed(prompts)
        scores = [np.array([x.logprob for x in draws], np.float32) for draws in self.scored(given)]
        return scores[0] if is_single else scores

    def scored(self, prompts: Iterable[Prompt], top: int = 0) -> list[list[Draw]]:
        """For a server: like `score`, with the `top` likeliest tokens in each place."""
        settings = self._settings.overridden({"logprobs": top})
        requests = intake.for_scores(self._model, listed(prompts)[0], settings)
        try:
            changes = self._submit(requests)
            for request in requests:
                while not request.is_done:
                    next(changes)
        finally:
            for request in requests:
                request.is_cancelled = True
        for request in requests:
            if request.failure or any(draw.token == NO_TOKEN for draw in request.scores):
                raise ValueError(request.failure or NAN_LOGITS)
        return [request.scores for request in requests]

    def load(self) -> dict[str, int]:
        """The requests `running` and `waiting`, the cache's `pages`, and the `pages_in_use`."""
        self.settle()
        counts, inbox = self._batcher.target.load(), self._batcher.inbox.copy()
        counts["waiting"] += sum(not request.is_done for request in inbox)
        return counts

    def settle(self) -> None:
        """Frees the pages of cancelled requests now, unless a step is about to."""
        with self._idle:
            if self._worker is None:
                self._batcher.step(only_let_out=True)

    def _replies(
        self, given: Sequence[Prompt], settings: Mapping[str, Any], overrides: Any
    ) -> list[list[Reply]]:
        model, indices = self._model, itertools.count()
        groups = intake.for_replies(model, given, self._settings.overridden(settings), overrides)
        return [[Reply(next(indices), x, model.tokenizer) for x in group] for group in groups]

    def _deltas(self, groups: Sequence[Sequence[Reply]], is_streamed: bool = False) -> Deltas:
        requests = [reply.request for group in groups for reply in group]
        for request in requests:
            request.is_streamed = is_streamed
        return Deltas(groups, self._submit(requests))

    def _submit(self, requests: Sequence[Request]) -> Iterator[Request]:
        """Yields each one whenever it has changed, and meanwhile works."""
        news: collections.deque[Request] = collections.deque()
        for request in requests:
            self._check_fit(request)
            request.news = news
        self._batcher.inbox.extend(requests)
        return iter(functools.partial(self._next_of, news), None)

    def _next_of(self, news: collections.deque[Request]) -> Request:
        while not news:
            self._work_unless(news)
        return news.popleft()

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
                f"cache_tokens of {bound}{each}, which come in pages of {PAGE}; "
                "raise that, or lower max_new_tokens"
            )


def checked_model(model: Any) -> Model:
    if not isinstance(model, Model):
        raise ValueError(f"model must be a model from `load`, got {model!r:.80}")
    return model
