"""Answers a file of requests in OpenAI's batch format, line for line.

The replies are written in order, and each one's id is a digest of its request. So the output
alone tells where a run that was killed must go on, and whether it was of the same requests.
"""

import collections
import contextlib
import fcntl
import hashlib
import itertools
import json
import os
from collections.abc import Generator, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from jaxops._server import bodies
from jaxops._server.call import ROUTES, Call
from jaxops._server.errors import Refusal
from jaxops._server.service import Service

# Lines under way for each sequence. With fewer, one long reply would leave the others idle.
_LOOKAHEAD = 16


class Line(NamedTuple):
    number: int
    data: bytes
    id: str


def numbered(texts: Iterable[str], model: str) -> list[Line]:
    """The lines that are not blank. Bytes that were not UTF-8 must have been escaped."""
    lines: list[Line] = []
    for number, text in enumerate(texts, start=1):
        # Files that were joined have a byte-order mark in the middle.
        if data := text.removeprefix("\ufeff").strip().encode(errors="surrogateescape"):
            digest = hashlib.sha256(b"%a %d %b" % (model, len(lines), data)).hexdigest()
            lines.append(Line(number, data, f"batch_req_{digest[:24]}"))
    if _is_one_document(lines):
        raise ValueError("the input is one JSON document; put each request on a line of its own")
    return lines


def _is_one_document(lines: Sequence[Line]) -> bool:
    """Such as a list of the requests, which would else give an error for every line."""
    if not lines or (lines[0].data.startswith(b"{") and lines[0].data.endswith(b"}")):
        return False
    try:
        whole = json.loads(b"".join(line.data for line in lines))
    except (ValueError, RecursionError):
        return False
    return isinstance(whole, list | dict)


class Output:
    """The file of replies.

    Attributes:
        count: Of the lines that it has.
        failures: The `error` of each that has one.
    """

    def __init__(self, file: BinaryIO) -> None:
        self._file, self.count, self.failures = file, 0, list[dict[str, Any]]()

    def resume(self, path: Path, lines: Sequence[Line]) -> None:
        """Takes the replies that are there, less a last one that was cut short."""
        try:
            fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise OSError(f"another run is writing {path}") from None
        end = 0
        with path.open("rb") as old:
            for data in old:
                start = b'{"id": "%b"' % b"".join(x.id.encode() for x in lines[self.count :][:1])
                if not data.endswith(b"\n") and start.startswith(data.rstrip(b"\0")[: len(start)]):
                    break
                try:
                    record = json.loads(data) if data.startswith(start) else None
                except ValueError:
                    record = None
                if record is None:
                    raise ValueError(
                        f"line {self.count + 1} of {path} is not this model's reply to that "
                        "request, so the run cannot go on there; remove the file, or name another"
                    )
                self._count(record)
                end += len(data)
        self._file.truncate(end)

    def write(self, record: dict[str, Any]) -> None:
        self._file.write(f"{json.dumps(record)}\n".encode())
        self._file.flush()
        self._count(record)

    def _count(self, record: dict[str, Any]) -> None:
        self.count += 1
        if record.get("error"):
            self.failures.append(record["error"])


@contextlib.contextmanager
def opened(path: Path, lines: Sequence[Line]) -> Iterator[Output]:
    """A pipe or a terminal has nothing to resume."""
    with path.open("ab") as file:
        output, is_file = Output(file), path.is_file()
        if is_file:
            output.resume(path, lines)
        yield output
        if is_file:
            os.fsync(file.fileno())


def replies(service: Service, lines: Sequence[Line], first: int) -> Generator[Any, None, None]:
    """To the lines from the `first` on, in order. A failure that is no line's fault is raised."""
    threads = ThreadPoolExecutor(2 * service.sequences)  # So that some always wait in the engine.
    under_way: collections.deque[Future[dict[str, Any]]] = collections.deque()
    try:
        for line, request, refusal in itertools.islice(_parsed(lines), first, None):
            under_way.append(threads.submit(_reply, service, line, request, refusal))
            if len(under_way) == _LOOKAHEAD * service.sequences:
                yield under_way.popleft().result()
        while under_way:
            yield under_way.popleft().result()
    finally:
        threads.shutdown(cancel_futures=True)


def _parsed(lines: Iterable[Line]) -> Iterator[tuple[Line, dict[str, Any], Refusal | None]]:
    seen: dict[Any, int] = {}
    for line in lines:
        request: dict[str, Any] = {}
        try:
            if not isinstance(value := bodies.parse(line.data), dict):
                raise Refusal(400, "invalid_type", "a line must hold one JSON object")
            request, name = value, value.get("custom_id")
            if type(name) not in (str, int):
                raise Refusal(400, "invalid_value", "custom_id must be a string", "custom_id")
            if seen.setdefault(name, line.number) != line.number:
                message = f"line {seen[name]} has the same custom_id"
                raise Refusal(400, "duplicate_custom_id", message, "custom_id")
        except Refusal as refusal:
            yield line, request, refusal
        else:
            yield line, request, None


def _reply(
    service: Service, line: Line, request: dict[str, Any], refusal: Refusal | None
) -> dict[str, Any]:
    name = request.get("custom_id")
    record = {"id": line.id, "custom_id": name if type(name) in (str, int) else None}
    response = {"status_code": 200, "request_id": line.id.removeprefix("batch_")}
    try:
        if refusal is None:
            response["body"] = _answer(service, request)
            return record | {"response": response, "error": None}
    except Refusal as error:
        refusal = error
    response |= {"status_code": refusal.status, "body": refusal.body()}
    about = {"code": refusal.code, "message": str(refusal), "line": line.number}
    return record | {"response": response if request else None, "error": about}


def _answer(service: Service, request: dict[str, Any]) -> dict[str, Any]:
    if request.get("method") not in (None, "POST", "post"):
        raise Refusal(405, "invalid_method", "method must be POST", "method")
    if not isinstance(url := request.get("url"), str) or url not in ROUTES:
        raise Refusal(404, "invalid_url", f"url must be {' or '.join(ROUTES)}", "url")
    return Call(service, ROUTES[url].of(request.get("body"))).whole()
