"""Drives a batch of prompts to their completions."""

from collections.abc import Iterator, Sequence

from jaxops._generation import prompts, sampler
from jaxops._generation.engine import Engine
from jaxops._generation.reply import Completion, Reply
from jaxops._generation.settings import Settings
from jaxops._generation.text import Detokenizer
from jaxops._models import Model

_CONTEXT_TOKENS = 4  # Of the prompt, for decoding the reply's first token.


class Batch:
    """Making one checks the whole request; `run` does the work."""

    def __init__(self, model: Model, given: Sequence[prompts.Prompt], settings: Settings) -> None:
        tokenizer, stops = model.tokenizer, settings.stop_strings
        if stops and tokenizer is None:
            raise ValueError("the model has no tokenizer.json, which stop strings need")
        context_size = int(settings.context_size or model.config.context_size)
        self._prompts = [
            prompts.encode(model, prompt, chat=settings.chat, context_size=context_size)
            for prompt in given
        ]
        end_tokens = set(model.config.end_tokens)
        # Special tokens are left out of the text, so as stop strings they are matched by id.
        special = tokenizer.special_tokens if tokenizer else {}
        stop_tokens = end_tokens | {special[stop] for stop in stops if stop in special}

        def reply_to(prompt: list[int]) -> Reply:
            limit = min(int(settings.max_new_tokens), context_size - len(prompt))
            context = [] if settings.chat else prompt[-_CONTEXT_TOKENS:]
            return Reply(limit, stop_tokens, tokenizer and Detokenizer(tokenizer, context), stops)

        self.replies = [reply_to(prompt) for prompt in self._prompts]
        rows = zip(self._prompts, self.replies, strict=True)
        self._engine = Engine(
            model,
            sampler.create(settings, len(given), model.config.vocab_size, end_tokens),
            settings,
            tokens=max((len(prompt) + reply.room for prompt, reply in rows), default=0),
        )

    def run(self) -> Iterator[None]:
        """Yields each time that the replies have grown."""
        if not any(reply.room for reply in self.replies):
            return
        drawn = [[token] for token in self._engine.read(self._prompts)]
        while True:
            for reply, tokens in zip(self.replies, drawn, strict=True):
                reply.extend(tokens)
            yield
            room = [reply.room for reply in self.replies]
            if not any(room):
                return
            last = [reply.tokens[-1] if reply.room else 0 for reply in self.replies]
            drawn = self._engine.decode(last, room)

    def completions(self) -> list[Completion]:
        return [self._completion(*row) for row in zip(self._prompts, self.replies, strict=True)]

    def _completion(self, prompt: list[int], reply: Reply) -> Completion:
        assert reply.finish_reason
        stats = {
            "prompt_tokens": len(prompt),
            "prompt_seconds": self._engine.prompt_seconds,
            "decode_tokens": max(reply.drawn - 1, 0),
            "decode_seconds": self._engine.decode_seconds,
            "drafted": 0,
            "accepted": 0,
        }
        return Completion("".join(reply.pieces), reply.tokens, reply.finish_reason, stats)
