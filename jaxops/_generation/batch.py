"""Drives a batch of prompts to their completions."""

import functools
import warnings
from collections.abc import Iterator, Sequence

from jaxops._generation import prompts
from jaxops._generation.engine import Engine, Stats
from jaxops._generation.reply import Completion, Reply
from jaxops._generation.settings import Settings
from jaxops._models import Model
from jaxops._text.streaming import Detokenizer, StopFilter

# Each return to the host costs about a millisecond, so steps run in bursts. Short ones make text
# look live and waste little after a stop string; Ctrl-C can wait for a long one.
_SHORT_BURST_SECONDS, _LONG_BURST_SECONDS = 0.06, 0.4


class PromptBatch:
    """Making one checks the whole request; `run` does the work.

    Args:
        engine: One that has run earlier batches, whose caches may hold how these prompts begin.

    Attributes:
        cancelled: Ends the replies where they are. A signal handler may set it.
    """

    def __init__(
        self,
        model: Model,
        given: Sequence[prompts.Prompt],
        settings: Settings,
        engine: Engine | None = None,
    ) -> None:
        if not isinstance(model, Model):
            raise ValueError(f"model must be a model from `load`, got {model!r:.80}")
        tokenizer, stops = model.tokenizer, settings.stop
        if stops and tokenizer is None:
            raise ValueError("the model has no tokenizer, which stop strings need")
        context_size = settings.context_size or model.config.context_size
        if context_size > model.config.context_size:
            warnings.warn(
                f"the model is made for a context of {model.config.context_size} tokens, "
                f"so text past that may be poor",
                stacklevel=3,
            )
        self._rows = _rows(model, given, settings, context_size)
        # A stop string that is just a special token ends a reply as an end token does.
        special = tokenizer.special_tokens if tokenizer else {}
        stop_tokens = {*model.config.end_tokens, *(special[s] for s in stops if s in special)}

        self.replies: list[Reply] = []
        self._most_tokens = 0
        for index, prompt in enumerate(self._rows[: len(given)]):
            length = max(map(len, self._rows[index :: len(given)]))
            limit = min(settings.max_new_tokens, context_size - length)
            context = [] if settings.chat else prompt
            detokenizer = Detokenizer(tokenizer, context) if tokenizer else None
            self.replies.append(
                Reply(limit, stop_tokens, detokenizer, StopFilter(stops, tokenizer))
            )
            self._most_tokens = max(self._most_tokens, length + limit)
        self._engine = engine or Engine(model, settings, len(given))
        self._stats = Stats(len(given))
        self._has_stops = bool(stops)
        self.cancelled = False

    def run(self, live: bool) -> Iterator[None]:
        """Yields after each short piece of work: sooner if someone reads the text `live`."""
        seconds = _SHORT_BURST_SECONDS if live or self._has_stops else _LONG_BURST_SECONDS
        if any(reply.room for reply in self.replies):
            self._stats = self._engine.start(self._rows, self._most_tokens)
        while any(room := [reply.room for reply in self.replies]):
            for reply, tokens in zip(self.replies, self._engine.step(room, seconds), strict=True):
                reply.extend(tokens)
                if self.cancelled and reply.room:
                    reply.finish("stop")
            yield

    def completions(self) -> list[Completion]:
        return [self._completion(index, reply) for index, reply in enumerate(self.replies)]

    def _completion(self, index: int, reply: Reply) -> Completion:
        assert reply.finish_reason
        work = self._stats
        stats = {
            "prompt_tokens": len(self._rows[index]) - int(work.reused[index]),
            "prompt_seconds": work.prompt_seconds,
            "decode_tokens": max(reply.drawn - 1, 0),
            "decode_seconds": work.decode_seconds,
            "drafted": int(work.drafted[index]),
            "accepted": int(work.accepted[index]),
        }
        return Completion("".join(reply.pieces), reply.tokens, reply.finish_reason, stats)


def _rows(
    model: Model, given: Sequence[prompts.Prompt], settings: Settings, context_size: int
) -> list[list[int]]:
    """The tokens of each prompt and then, with guidance, those of each negative prompt."""
    encode = functools.partial(prompts.encode, model, chat=settings.chat, context_size=context_size)
    rows = [encode(prompt) for prompt in given]
    if not all(rows):
        raise ValueError("the prompt is empty")
    if not settings.is_guided:
        return rows
    negative_prompt = [] if settings.negative_prompt is None else settings.negative_prompt
    negatives, is_single = prompts.listed(negative_prompt)
    if is_single or not negatives:
        negatives = (negatives or [[]]) * len(rows)
    if len(negatives) != len(rows):
        raise ValueError(
            f"negative_prompt must be one prompt or a list of {len(rows)}, got {len(negatives)}"
        )
    pairs = zip(rows, negatives, strict=True)
    return rows + [encode(negative, name="negative prompt") or row[-1:] for row, negative in pairs]
