"""Puts the application on a socket, with uvicorn."""

import socket

import uvicorn

from jaxops._server import limits
from jaxops._server.app import App


def listen(host: str, port: int) -> socket.socket:
    """Clients may connect from here on, and are answered once the server runs."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, port), family=family, backlog=2048)
    except (OSError, OverflowError, TypeError) as error:
        raise OSError(f"cannot listen on port {port} of {host}: {error}") from None
    # Connections inherit both. The second drops a client that has stopped reading.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    if hasattr(socket, "TCP_USER_TIMEOUT"):
        milliseconds = round(1000 * limits.STALL_SECONDS)
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, milliseconds)
    return listener


def url_of(listener: socket.socket) -> str:
    host, port, *_ = listener.getsockname()
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def server_of(app: App) -> uvicorn.Server:
    """On SIGTERM or Ctrl-C, it takes no more requests, and lets those that it has finish."""
    config = uvicorn.Config(
        app,
        loop="asyncio",  # What else is installed must not change how it behaves.
        http="h11",
        ws="none",
        log_config=None,
        access_log=False,  # It would hold whatever a client puts in a URL.
        server_header=False,
        proxy_headers=False,
    )
    return uvicorn.Server(config)
