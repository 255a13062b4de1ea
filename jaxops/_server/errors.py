"""Why a request gets no reply, as OpenAI's protocol says it."""

import contextlib
from collections.abc import Iterator
from typing import Any

from jaxops._engine.request import NAN_LOGITS
from jaxops._server import limits

_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}


class Refusal(Exception):
    """Its message may quote a prompt, so it is for the client alone, and never for a log."""

    def __init__(self, status: int, code: str, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.status, self.code, self.param = status, code, param

    def body(self) -> dict[str, Any]:
        usual = "invalid_request_error" if self.status < 500 else "server_error"
        kind = _TYPES.get(self.status, usual)
        return {
            "error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}
        }


def check_body_size(size: int) -> None:
    if size > limits.BODY_BYTES:
        message = f"the request is larger than the limit of {limits.BODY_BYTES >> 20} MiB"
        raise Refusal(413, "request_too_large", message)


@contextlib.contextmanager
def blaming_the_client() -> Iterator[None]:
    """Around the library, which raises these for what it is given."""
    try:
        yield
    except (ValueError, TypeError) as error:
        if str(error) == NAN_LOGITS:
            raise
        # Agents look for this code, and then shorten their history.
        code = "context_length_exceeded" if "context size of" in str(error) else "invalid_value"
        raise Refusal(400, code, str(error)) from None
