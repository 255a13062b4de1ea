"""What `/metrics` tells Prometheus."""

import time
from collections.abc import Callable
from typing import Any

import prometheus_client
from prometheus_client import Counter, Gauge, Histogram

from jaxops._engine.engine import Engine
from jaxops._server.call import Call

CONTENT_TYPE = prometheus_client.CONTENT_TYPE_LATEST
_SECONDS = 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 60, 150, 600
_TOKENS = {
    "prompt": "Tokens of prompts, cached or not.",
    "cached": "Tokens of prompts that were not computed again.",
    "completion": "Tokens of replies.",
}
_LOAD = {
    "running": ("replies_running", "Replies that take part in the engine's steps."),
    "waiting": ("replies_waiting", "Replies that wait for a place or for pages."),
    "pages": ("cache_pages", "Pages of the cache."),
    "pages_in_use": ("cache_pages_in_use", "Pages that a request holds."),
}


class Metrics:
    def __init__(self, engine: Engine, count_requests: Callable[[], int]) -> None:
        self._engine, self._registry = engine, prometheus_client.CollectorRegistry()
        prometheus_client.ProcessCollector(registry=self._registry)

        def make(kind: type, name: str, about: str, **details: object) -> Any:
            return kind(f"jaxops_{name}", about, registry=self._registry, **details)

        self._responses = make(Counter, "responses", "By HTTP status.", labelnames=["status"])
        self._tokens = {kind: make(Counter, f"{kind}_tokens", x) for kind, x in _TOKENS.items()}
        self._first, self._whole = (
            make(Histogram, f"{name}_seconds", f"From a request to its {end}.", buckets=_SECONDS)
            for name, end in (("first_token", "first token"), ("request", "last token"))
        )
        self._load = {key: make(Gauge, *described) for key, described in _LOAD.items()}
        requests = make(Gauge, "requests_in_flight", "Requests that run or wait.")
        requests.set_function(count_requests)

    def count_response(self, status: int) -> None:
        self._responses.labels(status).inc()

    def count_call(self, call: Call, start: float) -> None:
        for kind, count in call.tokens.items():
            self._tokens[kind].inc(count)
        if call.first_token_time:
            self._first.observe(call.first_token_time - start)
        self._whole.observe(time.monotonic() - start)

    def text(self) -> bytes:
        load = self._engine.load()
        for key, gauge in self._load.items():
            gauge.set(load[key])
        return prometheus_client.generate_latest(self._registry)
