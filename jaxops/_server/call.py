"""One request for replies, from its body to its response."""

import collections
import secrets
import time
from collections.abc import Iterator, Sequence
from typing import Any

from jaxops._engine.reply import Delta
from jaxops._engine.request import Draw
from jaxops._engine.stream import Deltas
from jaxops._server import bodies
from jaxops._server.choices import ChatChoice, TextChoice, joined
from jaxops._server.errors import blaming_the_client
from jaxops._server.service import Service

ROUTES: dict[str, type[bodies.Generation]] = {
    "/v1/chat/completions": bodies.Chat,
    "/v1/completions": bodies.Completion,
}
_SCORED_TOGETHER = 8  # Prompts. Between such groups, a call can be stopped.


class Call:
    """Making one checks the request and submits it. Then read either `chunks` or `whole`.

    Attributes:
        tokens: Of the kinds "prompt", "cached" and "completion", so far.
        first_token_time: By `time.monotonic`.
    """

    def __init__(self, service: Service, body: bodies.Generation) -> None:
        self._service, self._body, self._is_stopped = service, body, False
        defaults = {"max_new_tokens": body.default_length} | service.defaults
        fixed = {"context_size": service.context_size, "keep_end_token": True}
        self._settings: dict[str, Any] = defaults | body.settings() | fixed
        self._deltas = self._submit(body.prompts)
        self._prompts = self._deltas.prompts
        self._is_scored = isinstance(body, bodies.Completion) and body.echo and self._has_logprobs
        if self._is_scored:  # It has been checked, and will reuse the pages that scoring leaves.
            self._deltas.close()
        self._stats: list[dict[str, float]] = []
        self.tokens = collections.Counter(prompt=sum(map(len, self._prompts)))
        self.first_token_time: float | None = None

    def stop(self) -> None:
        """Ends the replies where they are. Any thread may call it."""
        self._is_stopped = True
        self._deltas.stop()

    def chunks(self) -> Iterator[dict[str, Any]]:
        choices, envelope = self._choices(is_streamed=True), self._envelope(is_streamed=True)
        has_usage = self._body.stream_options.include_usage
        envelope |= {"usage": None} if has_usage else {}
        for delta in self._follow():
            if choice := choices[delta.index].add(delta):
                yield envelope | {"choices": [choice]}
        if has_usage:
            yield envelope | {"choices": []} | self._totals()

    def whole(self) -> dict[str, Any]:
        choices, envelope = self._choices(is_streamed=False), self._envelope(is_streamed=False)
        each = collections.defaultdict[int, list[Delta]](list)
        for delta in self._follow():
            each[delta.index].append(delta)
        done = [choices[index].add(joined(each[index])) for index in sorted(each)]
        return envelope | {"choices": done} | self._totals()

    @property
    def _has_logprobs(self) -> bool:
        return self._settings.get("logprobs") is not None

    def _submit(self, prompts: Sequence[Any]) -> Deltas:
        size = self._service.context_size
        with blaming_the_client():
            deltas = self._service.engine.deltas(prompts, **self._settings)
            if self._settings["max_new_tokens"] and size in map(len, deltas.prompts):
                deltas.close()
                raise ValueError(f"the prompt fills the context size of {size}, so no reply fits")
        return deltas

    def _choices(self, is_streamed: bool) -> Sequence[ChatChoice | TextChoice]:
        body, tokenizer = self._body, self._service.tokenizer
        if not isinstance(body, bodies.Completion):
            return [ChatChoice(tokenizer, self._has_logprobs, is_streamed) for _ in range(body.n)]
        choices = []
        for given, ids, scores in zip(body.prompt, self._prompts, self._scores(), strict=False):
            own = [TextChoice(tokenizer, self._has_logprobs, ids) for _ in range(body.n)]
            if body.echo:
                is_text = isinstance(given, str)
                text = given if is_text else tokenizer.decode(ids, skip_special_tokens=False)
                for choice in own:
                    choice.echo(text, scores)
            choices += own
        return choices

    def _scores(self) -> list[list[Draw]]:
        """For each prompt, unless the call is stopped."""
        if not self._is_scored:
            return [[] for _ in self._prompts]
        scores: list[list[Draw]] = []
        while len(scores) < len(self._prompts):
            if self._is_stopped:
                return []
            group = self._prompts[len(scores) :][:_SCORED_TOGETHER]
            scores += self._service.engine.scored(group, top=self._settings["logprobs"])
        self._deltas = self._submit(self._prompts)
        if self._is_stopped:
            self._deltas.stop()
        return scores

    def _follow(self) -> Iterator[Delta]:
        with blaming_the_client():  # A grammar may prove too costly only on the way.
            for delta in self._deltas:
                if delta.draws and not self.first_token_time:
                    self.first_token_time = time.monotonic()
                self.tokens["completion"] += len(delta.draws)
                if delta.completion:
                    self._stats.append(stats := delta.completion.stats)
                    # The others take its pages, and it those that its own scoring has left.
                    if delta.index % self._body.n == 0 and not self._is_scored:
                        self.tokens["cached"] += int(stats["cached_tokens"])
                yield delta

    def _envelope(self, is_streamed: bool) -> dict[str, Any]:
        form = TextChoice if isinstance(self._body, bodies.Completion) else ChatChoice
        return {
            "id": f"{form.prefix}-{secrets.token_hex(12)}",
            "object": form.kind_of_chunk if is_streamed else form.kind,
            "created": int(time.time()),
            "model": self._service.names[0],
        }

    def _totals(self) -> dict[str, Any]:
        """OpenAI's `usage`, and llama-server's `timings`, which chat front ends show."""
        prompt, cached, new = (self.tokens[kind] for kind in ("prompt", "cached", "completion"))
        usage = {
            "prompt_tokens": prompt,
            "completion_tokens": new,
            "total_tokens": prompt + new,
            "prompt_tokens_details": {"cached_tokens": cached},
        }
        decoded = sum(stats["decode_tokens"] for stats in self._stats)
        timings: dict[str, float] = {"cache_n": cached, "prompt_n": prompt - cached}
        timings |= self._speed("prompt", "prompt_seconds", prompt - cached)
        timings |= {"predicted_n": new} | self._speed("predicted", "decode_seconds", decoded)
        return {"usage": usage, "timings": timings}

    def _speed(self, name: str, stat: str, tokens: float) -> dict[str, float]:
        seconds = max((stats[stat] for stats in self._stats), default=0.0)
        return {f"{name}_ms": 1000 * seconds, f"{name}_per_second": seconds and tokens / seconds}
