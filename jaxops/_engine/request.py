"""One reply that was asked for: what it starts from, how it draws, and what it has drawn."""

import collections
import dataclasses
import math
from array import array
from collections.abc import Sequence
from typing import NamedTuple

from jaxops._engine import scheduling
from jaxops._engine.settings import Settings
from jaxops._models.decoder import Config

NO_TOKEN = -1  # What is drawn from logits that hold NaN.

Bias = tuple[tuple[int, float], ...]


class Draw(NamedTuple):
    token: int
    mu: float  # Mirostat's state after it.
    logprob: float
    top_logprobs: dict[int, float]


@dataclasses.dataclass
class Stats:
    prompt_seconds: float = 0.0
    decode_seconds: float = 0.0
    drafted: int = 0
    accepted: int = 0


@dataclasses.dataclass(frozen=True)
class Rules:
    """What a prompt's settings mean for one model.

    Attributes:
        early_bias: Holds until `min_new_tokens`, and `bias` from there on.
    """

    settings: Settings
    end_tokens: frozenset[int]
    bias: Bias
    early_bias: Bias

    @classmethod
    def of(cls, settings: Settings, config: Config, special_tokens: dict[str, int]) -> "Rules":
        size, bias = config.vocab_size, dict(settings.logit_bias or {})
        for name, tokens in ("logit_bias", bias), ("stop_token_ids", settings.stop_token_ids):
            if strays := [token for token in tokens if token >= size]:
                raise ValueError(f"{name}: token {strays[0]} is outside the vocabulary of {size}")
        # A stop string that is just a special token ends a reply as an end token does.
        spelled = [special_tokens[text] for text in settings.stop if text in special_tokens]
        ends = frozenset([*config.end_tokens, *settings.stop_token_ids, *spelled])

        def banning(*tokens: int) -> Bias:
            banned = bias | {token: -math.inf for token in tokens if 0 <= token < size}
            if list(banned.values()).count(-math.inf) == size:
                raise ValueError(
                    "suppress_tokens, logit_bias, ignore_eos and min_new_tokens leave no token to "
                    "choose"
                )
            return tuple(sorted(banned.items()))

        always = *config.suppressed_tokens, *(config.end_tokens if settings.ignore_eos else ())
        early = ends if settings.min_new_tokens else ()
        return cls(settings, ends, banning(*always), banning(*always, *early))


@dataclasses.dataclass(eq=False, kw_only=True)
class Request(scheduling.Job):
    """Whichever thread runs a step adds to it. Its caller's thread turns that into a reply.

    All that must outlast an interrupted step is in `draws` and `scores`, which grow at once.

    Attributes:
        prompts: The prompt, and with guidance the negative prompt.
        limit: The most tokens that it draws.
        news: Its caller's queue, in which it is put whenever it has changed.
        scores: If it `is_scored`, the log-probability of each of its tokens after the first.
    """

    prompts: Sequence[Sequence[int]]
    rules: Rules
    limit: int
    seed: tuple[int, int] = (0, 0)
    sequences: list[scheduling.Sequence] = dataclasses.field(default_factory=list)
    news: collections.deque["Request"] = dataclasses.field(default_factory=collections.deque)
    draws: list[Draw] = dataclasses.field(default_factory=list)
    scores: "array[float]" = dataclasses.field(default_factory=lambda: array("f"))
    is_streamed: bool = False
    is_cancelled: bool = False
    stats: Stats = dataclasses.field(default_factory=Stats)

    @property
    def most_tokens(self) -> list[int]:
        """Of each sequence."""
        return [len(prompt) + self.limit for prompt in self.prompts]

    @property
    def is_done(self) -> bool:
        if self.is_scored:
            return self.is_cancelled or len(self.scores) == len(self.prompts[0]) - 1
        has_ended = bool(self.draws) and self._ends_at(self.draws[-1])
        return self.is_cancelled or has_ended or len(self.draws) == self.limit

    @property
    def is_watched(self) -> bool:
        """Whether someone on the host looks at each token as it comes."""
        settings = self.rules.settings
        return self.is_streamed or bool(settings.stop or settings.stop_token_ids)

    def _ends_at(self, draw: Draw) -> bool:
        return draw.token == NO_TOKEN or draw.token in self.rules.end_tokens

    @property
    def _is_early(self) -> bool:
        return len(self.draws) < self.rules.settings.min_new_tokens

    @property
    def bias(self) -> Bias:
        return self.rules.early_bias if self._is_early else self.rules.bias

    @property
    def room(self) -> int:
        """How many more tokens it may draw with its present `bias`."""
        end = min(self.limit, self.rules.settings.min_new_tokens) if self._is_early else self.limit
        return end - len(self.draws)

    def begin(self) -> None:
        """Makes its sequences, of which the cache holds nothing."""
        reply = [draw.token for draw in self.draws]
        holds_back = self.is_scored or len(self.prompts) > 1
        self.sequences = [
            scheduling.Sequence(array("i", [*prompt, *reply]), len(prompt) - holds_back, most - 1)
            for prompt, most in zip(self.prompts, self.most_tokens, strict=True)
        ]

    def until_end(self, draws: list[Draw]) -> list[Draw]:
        ends = (place + 1 for place, draw in enumerate(draws) if self._ends_at(draw))
        return draws[: next(ends, None)]

    def add(self, draws: list[Draw], scores: list[float], seconds: float) -> None:
        """What a step gave it, before that is committed to the cache."""
        if self.draws:
            self.stats.decode_seconds += seconds
        else:
            self.stats.prompt_seconds += seconds
        self.scores.extend(scores[len(self.scores) - self.sequences[0].held :])
        for sequence in self.sequences:
            sequence.tokens.extend(draw.token for draw in draws)
        self.draws += self.until_end(draws)
