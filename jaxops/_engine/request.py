"""One reply that was asked for: what it starts from, how it draws, and what it has drawn."""

import collections
import dataclasses
import math
from array import array
from collections.abc import Sequence
from typing import NamedTuple

from jaxops._engine import scheduling
from jaxops._engine.settings import Settings
from jaxops._models import Model
from jaxops._models.decoder import Config
from jaxops._text.grammar import Matcher
from jaxops._text.reply_form import ReplyForm

NO_TOKEN = -1  # What a request draws when it fails.
NAN_LOGITS = (
    "the model's logits are NaN: its weights are damaged, or its keys and values are too large for "
    "float16 and need a cache of bf16 or f32"
)

Bias = tuple[tuple[int, float], ...]


class Draw(NamedTuple):
    token: int
    logprob: float
    top_logprobs: dict[int, float]
    mu: float = 0.0  # Mirostat's state after it.
    is_last: bool = False  # It is an end token or NO_TOKEN, or it completes the grammar.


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
        grammar: At the start of a reply. It is only ever copied.
        form: Of a chat's reply.
    """

    settings: Settings
    end_tokens: frozenset[int]
    bias: Bias
    early_bias: Bias
    grammar: Matcher | None = None
    form: ReplyForm | None = None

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

    All that must outlast an interrupted step is in `draws` and `scores`, which grow item by item.

    Attributes:
        model: The engine's when it came.
        prompts: The prompt, and with guidance the negative prompt.
        limit: The most tokens that it draws.
        news: Its caller's queue, in which it is put whenever it has changed.
        scores: If it `is_scored`, each of its tokens after the first, as if it had drawn them.
        failure: Why it cannot go on. NO_TOKEN with none comes of NaN.
    """

    model: Model
    prompts: Sequence[Sequence[int]]
    rules: Rules
    limit: int
    seed: tuple[int, int] = (0, 0)
    sequences: list[scheduling.Sequence] = dataclasses.field(default_factory=list)
    news: collections.deque["Request"] = dataclasses.field(default_factory=collections.deque)
    draws: list[Draw] = dataclasses.field(default_factory=list)
    scores: list[Draw] = dataclasses.field(default_factory=list)
    matcher: Matcher | None = None
    failure: str | None = None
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
        has_ended = bool(self.draws) and self.draws[-1].is_last
        return self.is_cancelled or has_ended or len(self.draws) == self.limit

    @property
    def is_watched(self) -> bool:
        """Whether someone on the host looks at each token as it comes."""
        settings = self.rules.settings
        return self.is_streamed or bool(settings.stop or settings.stop_token_ids)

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
        if self.rules.grammar and not self.is_done:
            self.matcher = self.rules.grammar.copy()
            for token in reply:
                self.matcher.add(token)
        back = self.is_scored or len(self.prompts) > 1
        self.sequences = [
            scheduling.Sequence(array("i", [*prompt, *reply]), len(prompt) - back, most - 1, back)
            for prompt, most in zip(self.prompts, self.most_tokens, strict=True)
        ]

    def add(self, draws: list[Draw], scores: list[Draw], seconds: float) -> None:
        """What a step gave it, before that is committed to the cache."""
        if self.draws:
            self.stats.decode_seconds += seconds
        else:
            self.stats.prompt_seconds += seconds
        self.scores += scores[len(self.scores) - self.sequences[0].held :]
        for sequence in self.sequences:
            sequence.tokens.extend(draw.token for draw in draws)
        for draw in draws:
            self.draws.append(self._judged(draw))
            if self.draws[-1].is_last:
                break

    def _judged(self, draw: Draw) -> Draw:
        is_last = draw.token == NO_TOKEN or draw.token in self.rules.end_tokens
        if self.matcher and draw.token != NO_TOKEN:
            try:
                self.matcher.add(draw.token)
            except ValueError as error:
                self.failure = str(error)
                return draw._replace(token=NO_TOKEN, is_last=True)
            is_last |= self.matcher.is_complete
        return draw._replace(is_last=True) if is_last else draw

    def cancel(self) -> None:
        """Any thread, or a signal handler, may call it."""
        self.is_cancelled = True
        self.news.append(self)
