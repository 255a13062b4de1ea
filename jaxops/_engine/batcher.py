"""One step of an engine: lets requests in and out, plans, runs the model, and hands out draws."""

import collections
import weakref
from collections.abc import Sequence

from jaxops._core import options
from jaxops._engine import speculation
from jaxops._engine.hosts import Hosts
from jaxops._engine.programs import LONGEST_DRAFT, Kind
from jaxops._engine.request import Request
from jaxops._engine.runner import Outcome, Runner, Setup
from jaxops._engine.scheduling import Turn
from jaxops._engine.settings import Settings
from jaxops._models import Model

# A return to the host costs about a millisecond, so plain steps run in bursts. Short ones make text
# look live, let other callers in soon, and waste little after a stop string.
_SHORT_BURST_SECONDS, _LONG_BURST_SECONDS, _UNTIMED_BURST = 0.06, 0.3, 16


class Batcher:
    """Any thread may add to the `inbox`, but only one at a time may `step`."""

    def __init__(self, model: Model, settings: Settings) -> None:
        draft, self._settings = settings.draft, settings
        setup = Setup(settings, options.current(), Hosts(model, draft), model.config.vocab_size)
        length = LONGEST_DRAFT if settings.draft_tokens is None else settings.draft_tokens
        self._longest_draft = 0 if draft is None else min(length, LONGEST_DRAFT)
        self.target = Runner(model, setup, settings.target_threads, self._longest_draft)
        if isinstance(draft, Model):
            speculation.check_vocabulary(model, draft)
            self._draft = Runner(draft, setup, settings.draft_threads, longest_draft=0)
        self.inbox: collections.deque[Request] = collections.deque()
        self._requests: dict[Request, None] = {}
        self._cached_model = weakref.ref(model)  # Whose keys and values the cache holds.
        self._start_over()
        self._is_torn = False

    def requests(self) -> list[Request]:
        """All that have come and not left. Any thread may ask."""
        return [*self.inbox.copy(), *self._requests.copy()]

    def _start_over(self) -> None:
        """Empties the caches. The requests read again what they had, and go on as they would."""
        self.target.clear()
        self._speculator = self._new_speculator() if self._longest_draft else None
        for request in self._requests:
            request.begin()
            request.news.append(request)
            self.target.add(request)
        self._steps_per_second = 0.0

    def _new_speculator(self) -> speculation.Speculator:
        draft, longest = self._settings.draft, self._longest_draft
        is_fixed = self._settings.draft_tokens is not None
        if not isinstance(draft, Model):
            return speculation.Speculator(self.target, speculation.NgramDrafter(longest), is_fixed)
        self._draft.clear()
        drafter = speculation.ModelDrafter(draft, self._draft, longest)
        return speculation.Speculator(self.target, drafter, is_fixed)

    def step(self, only_let_out: bool = False) -> None:
        # An exception, such as Ctrl-C's, can come anywhere, even while a program has the cache.
        if self._is_torn:
            self._start_over()
        self._is_torn = True
        has_news = self._let_out()
        self._let_in()
        if not (has_news or only_let_out) and (turns := self.target.plan()):
            self._run(turns)
            self._let_out()
        self._is_torn = False

    def _let_out(self) -> bool:
        done = [request for request in self._requests if request.is_done]
        for request in done:
            request.news.append(request)
            self.target.remove(request)
            del self._requests[request]
        return bool(done)

    def _let_in(self) -> None:
        while self.inbox and not self.target.is_full:
            first = self.inbox[0]
            if first.is_done:
                first.news.append(first)
            elif first.model is not self._cached_model():
                if self._requests:
                    return
                self._start_over()
                self._cached_model = weakref.ref(first.model)
                continue
            elif first not in self._requests:
                self._requests[first] = None
                first.begin()
                self.target.add(first)
            self.inbox.popleft()

    def _run(self, turns: Sequence[Turn[Request]]) -> None:
        if not all(turn.is_decoding and turn.job.draws for turn in turns):
            kind = Kind.SCORE if any(turn.job.is_scored for turn in turns) else Kind.READ
            self._hand_out(turns, self.target.run(turns[0].job.model, kind, turns))
            self._steps_per_second = 0.0  # The batch is changing, and so is the time of a step.
            return
        if self._speculator and self._speculator.draft(turns):
            outcome = self.target.run(turns[0].job.model, Kind.VERIFY, turns)
        else:
            outcome = self._decode(turns)
        self._hand_out(turns, outcome, has_read_its_draws=True)
        if self._speculator:
            self._speculator.learn(turns, outcome)

    def _decode(self, turns: Sequence[Turn[Request]]) -> Outcome:
        callers = {id(request.news) for request in self._requests}
        is_urgent = len(callers) > 1 or any(request.is_watched for request in self._requests)
        seconds = _SHORT_BURST_SECONDS if is_urgent else _LONG_BURST_SECONDS
        most = round(seconds * self._steps_per_second) if self.target.is_exact else _UNTIMED_BURST
        most = min(most, self._speculator.longest_burst) if self._speculator else most
        for turn in turns:
            cache = self.target.cache_of(turn)
            wanted = min(most, turn.job.room, cache.steps_to_snapshot(turn))
            if wanted > 1 and not turn.job.matcher:  # A grammar's next mask comes from the host.
                turn.draws += cache.stretch(turn, wanted - 1)
        outcome = self.target.run(turns[0].job.model, Kind.DECODE, turns)
        self._steps_per_second = max(map(len, outcome.draws.values())) / outcome.seconds
        return outcome

    def _hand_out(
        self, turns: Sequence[Turn[Request]], outcome: Outcome, has_read_its_draws: bool = False
    ) -> None:
        for turn in turns:
            request, draws = turn.job, outcome.draws[turn.job]
            request.add(draws, outcome.scores.get(request, []), outcome.seconds)
            self.target.cache_of(turn).commit(turn, len(draws) if has_read_its_draws else None)
            request.news.append(request)
