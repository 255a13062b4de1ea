"""Serves a model over OpenAI's protocol."""

import argparse
import logging
import signal
from pathlib import Path
from typing import Any

from jaxops._cli import output, service, text_file
from jaxops._server import limits


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("access").add_argument
    add("--host", default="127.0.0.1", help="the address to listen on (default: %(default)s)")
    add("--port", type=int, default=8080, help="0 takes a free one (default: %(default)s)")
    several: dict[str, Any] = {"action": "extend", "type": service.names_in, "default": []}
    add("--api-key", metavar="KEY,...", help="clients must send one of these", **several)
    add("--api-key-file", metavar="FILE", type=Path, help="or a file with one on each line")
    add("--cors-origins", metavar="URL,...", help="the web pages that may call, or *", **several)
    add("--allowed-hosts", metavar="NAME,...", help="its names beside localhost", **several)
    add(
        "--max-requests",
        type=int,
        default=limits.REQUESTS,
        metavar="N",
        help="the most that run or wait; more get a 429 (default: %(default)s)",
    )
    # llama-server needs these for what is always on here.
    parser.add_argument("--jinja", "--metrics", action="store_true", help=argparse.SUPPRESS)
    service.add_arguments(parser)


def run(arguments: argparse.Namespace) -> None:
    with service.needing_extra():
        from jaxops._server import hosting
        from jaxops._server.app import App
        from jaxops._server.guard import Guard, is_loopback

    if arguments.max_requests < 1:
        raise ValueError(f"--max-requests must be at least 1, got {arguments.max_requests}")
    keys = arguments.api_key + _keys_in(arguments.api_key_file)
    with hosting.listen(arguments.host, arguments.port) as listener:
        is_local = is_loopback(listener.getsockname()[0])
        if not is_local and not keys:
            output.report("anyone who reaches this port can call it; see --api-key", "warning")
        hosts = [name.lower() for name in (arguments.host, *arguments.allowed_hosts)]
        origins = [origin.rstrip("/") for origin in arguments.cors_origins]
        guard = Guard(hosts if is_local or arguments.allowed_hosts else None, origins, keys)
        served = service.load(arguments)
        served.warm_up()
        server = hosting.server_of(App(served, guard, arguments.max_requests))
        logging.basicConfig(format="jaxops: %(message)s")
        # uvicorn raises the signal again when it has finished, which would count as a failure.
        signal.signal(signal.SIGTERM, server.handle_exit)
        output.note(f"Serving {served.names[0]} at {hosting.url_of(listener)}/v1")
        server.run([listener])


def _keys_in(path: Path | None) -> list[str]:
    if path is None:
        return []
    lines = map(str.strip, text_file.read(path).splitlines())
    if not (keys := [line for line in lines if line and not line.startswith("#")]):
        raise ValueError(f"{path} holds no key")
    return keys
