"""Who may call: not a web page, and not without the key."""

import dataclasses
import hashlib
import hmac
import ipaddress
import re
from collections.abc import Collection, Mapping

from jaxops._server.errors import Refusal

_HOST = re.compile(r"(?:\[([^\]]*)\]|([^:]*))(?::\d*)?")


def is_loopback(name: str) -> bool:
    try:
        return ipaddress.ip_address(name).is_loopback
    except ValueError:
        return name == "localhost"


@dataclasses.dataclass(frozen=True)
class Guard:
    """Without it, any page in the user's browser could call a server on their machine.

    Attributes:
        hosts: The names by which it may be reached, beside loopback's. None allows any.
        origins: The web pages that may call it, where "*" stands for all.
        keys: If there are any, a caller needs one of them.
    """

    hosts: Collection[str] | None = ()
    origins: Collection[str] = ()
    keys: Collection[str] = ()

    def check_source(self, headers: Mapping[str, str]) -> None:
        host, origin = headers.get("host", "").lower(), headers.get("origin")
        match = _HOST.fullmatch(host)
        name = (match[1] or match[2] or "") if match else ""
        # A page can point its own name at 127.0.0.1, and the browser then sees one origin.
        if self.hosts is not None and not (is_loopback(name) or name in self.hosts):
            message = f"the host {host!r:.80} is not allowed; see --allowed-hosts"
            raise Refusal(403, "host_not_allowed", message)
        is_own = is_loopback(name) and origin == f"http://{host}"
        if origin is not None and not is_own and {origin, "*"}.isdisjoint(self.origins):
            message = f"the origin {origin!r:.80} is not allowed; see --cors-origins"
            raise Refusal(403, "origin_not_allowed", message)

    def check_key(self, headers: Mapping[str, str]) -> None:
        scheme, _, token = headers.get("authorization", "").partition(" ")
        key = token.strip() if scheme.lower() == "bearer" else headers.get("x-api-key", "")
        # Digests are all of one length, so the time does not tell a key's either.
        given = hashlib.sha256(key.encode("latin-1")).digest()
        known = (hashlib.sha256(key.encode()).digest() for key in self.keys)
        if self.keys and not sum(hmac.compare_digest(given, digest) for digest in known):
            raise Refusal(401, "invalid_api_key", "the API key is missing or wrong")
