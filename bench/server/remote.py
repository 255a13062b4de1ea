"""Starts a server, and calls it with a client that takes little of the cores that they share."""

import contextlib
import http.client
import json
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Generator, Iterator
from typing import Any

JAXOPS = sys.executable, "-m", "jaxops", "serve"


class Remote:
    def __init__(self, port: int) -> None:
        self.port = port

    def connect(self) -> contextlib.closing[http.client.HTTPConnection]:
        return contextlib.closing(http.client.HTTPConnection("127.0.0.1", self.port))

    def get(self, path: str) -> tuple[int, str]:
        with self.connect() as connection:
            connection.request("GET", path)
            response = connection.getresponse()
            return response.status, response.read().decode()

    def chat(self, text: str, **settings: Any) -> Generator[dict[str, Any], None, None]:
        """The chunks of a stream. Closing it drops the connection."""
        body = {"messages": [{"role": "user", "content": text}], "stream": True} | settings
        with self.connect() as connection:
            headers = {"Content-Type": "application/json"}
            connection.request("POST", "/v1/chat/completions", json.dumps(body), headers)
            with connection.getresponse() as response:
                if response.status != 200:
                    raise RuntimeError(f"status {response.status}: {response.read().decode()}")
                for line in response:
                    if line.startswith(b"data: {"):
                        if "error" in (chunk := json.loads(line[6:])):
                            raise RuntimeError(chunk["error"])
                        yield chunk


@contextlib.contextmanager
def started(*command: object) -> Iterator[Remote]:
    """A server that takes llama-server's flags, once it is healthy."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        remote = Remote(free.getsockname()[1])
    words = list(map(str, [*command, "--host", "127.0.0.1", "--port", remote.port]))
    with (
        tempfile.TemporaryFile() as log,
        subprocess.Popen(words, stdout=log, stderr=log) as process,
    ):
        try:
            while not _is_healthy(remote):
                if process.poll() is not None:
                    log.seek(0)
                    raise RuntimeError(f"{' '.join(words)} failed:\n{log.read().decode()}")
                time.sleep(0.1)
            yield remote
        finally:
            process.terminate()


def _is_healthy(remote: Remote) -> bool:
    try:
        return remote.get("/health")[0] == 200
    except OSError:
        return False
