"""The routes, on Starlette."""

import asyncio
import contextlib
import functools
import json
import logging
import time
import traceback
from collections.abc import AsyncIterator, Callable, Iterator
from typing import Any

import jax
import pydantic_core
from starlette.applications import Starlette
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response, StreamingResponse
from starlette.routing import Route
from starlette.types import Message, Receive, Scope, Send

from jaxops._engine.request import NAN_LOGITS
from jaxops._server import bodies, errors, limits, metrics
from jaxops._server.call import ROUTES, Call
from jaxops._server.errors import Refusal
from jaxops._server.guard import Guard
from jaxops._server.jobs import Job, Jobs
from jaxops._server.service import Service

_HEALTH = "/health", "/v1/health"
_KEEP_ALIVE_SECONDS = 15.0
_EVENTS_FOLLOW = object()
_EVENT_HEADERS = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}  # For proxies.
_REFUSAL_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}

# Yields the body of a response; or `_EVENTS_FOLLOW`, and then each event.
_Answer = Callable[[bytes, Job], Iterator[Any]]


class App:
    """An ASGI application."""

    def __init__(self, service: Service, guard: Guard, max_requests: int) -> None:
        self._service, self._guard, self._jobs = service, guard, Jobs(max_requests)
        self._metrics = metrics.Metrics(service.engine, lambda: self._jobs.count)
        self._watchers: set[asyncio.Task[Any]] = set()  # The loop would not keep them alive.
        facts: dict[str, Callable[[], Any]] = {
            **dict.fromkeys(_HEALTH, lambda: {"status": "ok"}),
            "/v1/models": lambda: {"object": "list", "data": [service.describe()]},
            "/tokenizer_info": service.describe_tokenizer,
        }
        answers: dict[str, _Answer] = {
            **{path: functools.partial(self._generate, form) for path, form in ROUTES.items()},
            "/tokenize": functools.partial(_converted, service.tokenize),
            "/detokenize": functools.partial(_converted, service.detokenize),
        }
        routes = [
            *(Route(path, functools.partial(_tell, fact)) for path, fact in facts.items()),
            *(
                Route(path, functools.partial(self._respond, answer), methods=["POST"])
                for path, answer in answers.items()
            ),
            Route("/v1/models/{name:path}", self._tell_of_model),
            Route("/metrics", self._tell_metrics),
        ]
        handlers: dict[Any, Any] = {Refusal: _on_refusal, HTTPException: _on_no_route}
        self._routes = Starlette(routes=routes, exception_handlers=handlers, lifespan=self._life)
        self._with_cors = CORSMiddleware(
            self._with_key, list(guard.origins), allow_methods=["GET", "POST"], allow_headers=["*"]
        )

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._routes(scope, receive, send)

        async def counted(message: Message) -> None:
            if "status" in message:
                self._metrics.count_response(message["status"])
            await send(message)

        try:
            self._guard.check_source(Headers(scope=scope))
        except Refusal as refusal:
            return await _refused(refusal)(scope, receive, counted)
        await self._with_cors(scope, receive, counted)

    async def _with_key(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            if scope["path"] not in _HEALTH:
                self._guard.check_key(Headers(scope=scope))
        except Refusal as refusal:
            return await _refused(refusal)(scope, receive, send)
        await self._routes(scope, receive, send)

    @contextlib.asynccontextmanager
    async def _life(self, _: Starlette) -> AsyncIterator[None]:
        yield
        await self._jobs.close()

    async def _tell_of_model(self, request: Request) -> Response:
        self._service.check_name(request.path_params["name"])
        return _json(self._service.describe())

    def _tell_metrics(self, _: Request) -> Response:
        return Response(self._metrics.text(), media_type=metrics.CONTENT_TYPE)

    async def _respond(self, answer: _Answer, request: Request) -> Response:
        job = self._jobs.start(functools.partial(answer, await _body(request)))
        # After the body, all that can come is the end: of the connection, or of the response.
        watcher = asyncio.ensure_future(request.receive())
        self._watchers.add(watcher)
        watcher.add_done_callback(self._watchers.discard)
        watcher.add_done_callback(lambda _: job.stop())
        first = await job.results.get()
        if first is _EVENTS_FOLLOW:
            return StreamingResponse(_events(job), 200, _EVENT_HEADERS, "text/event-stream")
        await job.results.get()  # Its place is free before the client can ask again.
        if isinstance(first, Exception):
            return _refused(_as_refusal(first))
        return Response(first, media_type="application/json")

    def _generate(self, form: type[bodies.Generation], data: bytes, job: Job) -> Iterator[Any]:
        start, body = time.monotonic(), form.of(bodies.parse(data))
        self._service.check_name(body.model)
        call = Call(self._service, body)
        try:
            with job.stopped_by(call.stop):
                if body.stream:
                    yield _EVENTS_FOLLOW
                    yield from map(_event, call.chunks())
                else:
                    yield pydantic_core.to_json(call.whole())
        finally:
            self._service.engine.settle()
            self._metrics.count_call(call, start)


def _converted(convert: Callable[[Any], Any], data: bytes, _: Job) -> Iterator[bytes]:
    yield pydantic_core.to_json(convert(bodies.parse(data)))


async def _tell(fact: Callable[[], Any], _: Request) -> Response:
    return _json(fact())


async def _body(request: Request) -> bytes:
    errors.check_body_size(int(request.headers.get("content-length", 0)))
    data = bytearray()
    try:
        async with asyncio.timeout(limits.STALL_SECONDS):
            async for part in request.stream():
                data += part
                errors.check_body_size(len(data))
    except TimeoutError:
        message = f"the body did not arrive in {limits.STALL_SECONDS:g} seconds"
        raise Refusal(408, "request_timeout", message) from None
    except ClientDisconnect:
        raise Refusal(400, "incomplete_body", "the connection ended within the body") from None
    return bytes(data)


async def _events(job: Job) -> AsyncIterator[bytes]:
    """All that is ready goes in one write. Between many, the loop could not see a disconnect."""
    ready: list[Any] = []
    while None not in ready:
        try:
            async with asyncio.timeout(_KEEP_ALIVE_SECONDS):
                ready = [await job.results.get()]
        except TimeoutError:
            ready = [b": waiting\n\n"]
        ready += [job.results.get_nowait() for _ in range(job.results.qsize())]
        yield b"".join(map(_as_event, ready))


def _as_event(result: bytes | Exception | None) -> bytes:
    if isinstance(result, Exception):
        return _event(_as_refusal(result).body())
    return b"data: [DONE]\n\n" if result is None else result


def _event(value: Any) -> bytes:
    # Only ASCII, since some clients end a line at U+2028 and its like.
    return f"data: {json.dumps(value, separators=(',', ':'))}\n\n".encode()


def _json(value: Any, status: int = 200, headers: Any = None) -> Response:
    return Response(json.dumps(value), status, headers, "application/json")


def _refused(refusal: Refusal, headers: Any = None) -> Response:
    return _json(refusal.body(), refusal.status, headers or _REFUSAL_HEADERS.get(refusal.status))


async def _on_refusal(_: Request, refusal: Refusal) -> Response:
    return _refused(refusal)


async def _on_no_route(request: Request, error: HTTPException) -> Response:
    message = f"there is no route {request.method} {request.scope['path']!r:.80}"
    return _refused(Refusal(error.status_code, "unknown_route", message), error.headers)


def _as_refusal(error: Exception) -> Refusal:
    """Logs a failure of the server's own, without a message that might quote a prompt."""
    if isinstance(error, Refusal):
        return error
    is_safe = isinstance(error, jax.errors.JaxRuntimeError) or str(error) == NAN_LOGITS
    cause = str(error) if is_safe else type(error).__name__
    frames = "".join(traceback.format_tb(error.__traceback__))
    logging.getLogger(__name__).error("a request failed: %s\n%s", cause, frames.rstrip())
    return Refusal(500, "internal_error", f"the server failed: {cause}")
