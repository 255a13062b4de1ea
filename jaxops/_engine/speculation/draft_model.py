"""Drafts with a smaller model."""

import dataclasses
import math
from array import array
from collections.abc import Sequence

import numpy as np

from jaxops._engine import scheduling
from jaxops._engine.programs import Kind
from jaxops._engine.request import NO_TOKEN, Draw, Request
from jaxops._engine.runner import Runner
from jaxops._engine.scheduling import Piece, Turn
from jaxops._engine.speculation.estimate import Drafts, Estimate, shared_length
from jaxops._models import Model

_NEAR = 16  # Further behind, its time is mostly that of catching up, and says nothing of drafting.
_MAX_PADDING = 128  # Models of one family pad the same vocabulary to different sizes.


def check_vocabulary(target: Model, draft: Model) -> None:
    ours, theirs = target.tokenizer, draft.tokenizer
    sizes = draft.config.vocab_size, target.config.vocab_size
    if abs(sizes[0] - sizes[1]) > (_MAX_PADDING if ours and theirs else 0):
        raise ValueError("the draft's vocabulary has {} tokens, and the model's {}".format(*sizes))
    if not ours or not theirs or ours.definition == theirs.definition:
        return
    for token in sorted(ours.spellings.keys() & theirs.spellings.keys()):
        if ours.spellings[token] != theirs.spellings[token]:
            raise ValueError(
                f"the draft has another vocabulary: its token {token} is "
                f"{theirs.spellings[token]!r}, and the model's is {ours.spellings[token]!r}"
            )


def _doubts(draws: Sequence[Draw]) -> list[float]:
    return [1 - math.exp(draw.logprob) for draw in draws if draw.token != NO_TOKEN]


class ModelDrafter:
    """It draws with the target's settings and random numbers, so that the two tend to agree.

    Each request has a *twin* in the draft model's cache, whose sequences follow the same tokens.

    It is mostly wrong where it is unsure. So a draft ends when its doubts add up to what they
    usually do over the length aimed at: later where the text is easy, and sooner where it is not.
    """

    guessed_cost = 0.25

    def __init__(self, model: Model, runner: Runner, longest: int) -> None:
        self._model, self._runner, self._longest = model, runner, longest
        self._rate = Estimate(0.6, guess_weight=2)
        self._doubt = Estimate(0.25, guess_weight=2)  # Of a token.
        self._twins: dict[Request, Request] = {}
        self._unsettled: list[tuple[Turn[Request], int]] = []  # With how many tokens each read.
        self.seconds_per_token: float | None = None

    def chances(self, requests: Sequence[Request]) -> np.ndarray:
        for request in self._twins.keys() - set(requests):
            self._runner.remove(self._twins.pop(request))
        chances = np.full((len(requests), self._longest), self._rate.value).cumprod(axis=1)
        # It learns only while it drafts, so a few early misses must not stop it altogether.
        chances[:, 0] = min(self._rate.value + self._rate.error, 1)
        return chances

    def propose(self, requests: Sequence[Request], most: list[int], aim: int | None) -> Drafts:
        twins = [self._twin(request) for request in requests]
        spans = {x: slice(len(x.draws), len(x.draws) + n) for x, n in zip(twins, most, strict=True)}
        limit = (aim - 0.5) * self._doubt.value if aim else math.inf
        turns, seconds = self._runner.plan(), 0.0
        was_near = all(piece.sequence.unread <= _NEAR for turn in turns for piece in turn.pieces)
        # It is behind after plain steps or a wholly accepted draft.
        if not all(turn.is_decoding for turn in turns):
            seconds += self._run(Kind.READ, turns)
            for turn in turns:
                self._runner.cache_of(turn).commit(turn)
        left = {twin: limit - sum(_doubts(twin.draws[spans[twin]])) for twin in twins}
        bursts = (self._burst(twin, spans[twin].stop, left[twin]) for twin in twins)
        if sum(left.values()) >= 0 and (turns := list(filter(None, bursts))):
            before = [len(turn.job.draws) for turn in turns]
            seconds += self._run(Kind.DECODE, turns)
            self._unsettled = [
                (x, len(x.job.draws) - n) for x, n in zip(turns, before, strict=True)
            ]

        guesses = [twin.draws[spans[twin]] for twin in twins]
        for doubts in map(_doubts, guesses):
            self._doubt.add(sum(doubts), samples=len(doubts))
        drafts = [[draw.token for draw in guess if draw.token != NO_TOKEN] for guess in guesses]
        for request in requests:
            request.stats.decode_seconds += seconds
        longest = max(map(len, drafts))
        self.seconds_per_token = seconds / longest if longest and was_near else None
        return drafts

    def _twin(self, request: Request) -> Request:
        if request not in self._twins:
            # They share the very arrays of tokens, so only `draws` ever holds a draft.
            own = [
                scheduling.Sequence(x.tokens, x.prompt_end, x.limit, x.holds_back)
                for x in request.sequences
            ]
            settings = request.rules.settings.overridden({"logprobs": 0})
            rules = dataclasses.replace(request.rules, settings=settings)
            twin = dataclasses.replace(request, rules=rules, sequences=own, matcher=None)
            self._twins[request] = twin
            self._runner.add(twin)
        twin = self._twins[request]
        twin.draws = request.draws.copy()
        for sequence in twin.sequences:  # How a draft rounds does not matter, so all is a prompt.
            sequence.prompt_end = len(sequence.tokens) - sequence.holds_back
        return twin

    def _burst(self, twin: Request, end: int, doubt_limit: float) -> Turn[Request] | None:
        """The steps that take it to `end` draws, if it has caught up."""
        wanted = end - len(twin.draws)
        if wanted <= 0 or twin.draws[-1].token in (NO_TOKEN, *twin.rules.end_tokens):
            return None
        if any(x.unread > 1 for x in twin.sequences):
            return None
        pieces = [Piece(x, array("i", [twin.draws[-1].token])) for x in twin.sequences]
        turn = Turn(twin, pieces, draws=1, is_tentative=True, doubt_limit=doubt_limit)
        if not (cache := self._runner.cache_of(turn)).reserve(turn):
            return None
        turn.draws += cache.stretch(turn, wanted - 1)
        return turn

    def _run(self, kind: Kind, turns: list[Turn[Request]]) -> float:
        outcome = self._runner.run(self._model, kind, turns)
        for turn in turns:
            turn.job.draws += outcome.draws[turn.job]
        return outcome.seconds

    def learn(self, drafts: Drafts, drawn: list[list[int]]) -> None:
        while self._unsettled:
            self._settle(*self._unsettled.pop())
        for estimate in self._rate, self._doubt:
            estimate.fade(max(map(len, drawn)))
        for draft, tokens in zip(drafts, drawn, strict=True):
            right = shared_length(draft, tokens)
            self._rate.add(right, samples=min(right + 1, len(draft), len(tokens)))

    def _settle(self, turn: Turn[Request], count: int) -> None:
        """Keeps as many of the `count` tokens that it read as the text now has."""
        cache, [piece, *_] = self._runner.cache_of(turn), turn.pieces
        read = [*piece.ids, *(draw.token for draw in turn.job.draws[-count:-1])]
        right = shared_length(read, piece.sequence.tokens[piece.sequence.held : -1])
        # A recurrent state is known only before them, and after them all.
        cache.commit(turn, 0 if cache.capacity.is_recurrent and right < count else right)
