"""What `tune` found on this machine's GPUs: on disk, and as the ops consult it."""

import dataclasses
import functools
import hashlib
import importlib.util
import json
import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jaxlib

from jaxops._core import native
from jaxops._core.replacing import replacing

VERSION = "0.1.0"
PLATFORMS = ("cuda", "rocm")
_DRIVERS = {"cuda": "/sys/module/nvidia/version", "rocm": "/sys/module/amdgpu/version"}
_MAX_BYTES = 1 << 20


class Winner(NamedTuple):
    """A candidate that was right, and faster than plain JAX, for one kind of call."""

    op: str
    kind: str
    candidate: str


@dataclasses.dataclass(frozen=True)
class Record:
    """The winners of each platform, the fastest first."""

    entries: tuple[tuple[str, Winner], ...] = ()

    def candidates(self, platform: str, op: str, kind: str) -> list[str]:
        return [w.candidate for at, w in self.entries if (at, *w[:2]) == (platform, op, kind)]

    def has_winner(self, platform: str, op: str, candidate: str) -> bool:
        return any((at, w.op, w.candidate) == (platform, op, candidate) for at, w in self.entries)


@dataclasses.dataclass(frozen=True)
class Card:
    """All that a result depends on."""

    platform: str
    model: str
    driver: str
    build: str

    @property
    def path(self) -> Path:
        caches = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
        name = hashlib.sha256(repr(self).encode()).hexdigest()[:16]
        return Path(caches, "jaxops", "tuning", f"{name}.json")

    def read(self) -> list[Winner] | None:
        """None if it has no record, or one that is damaged or another's."""
        try:
            with self.path.open("rb") as file:
                stored = json.loads(file.read(_MAX_BYTES))
            winners = [Winner(*entry) for entry in stored["winners"]]
        except (OSError, ValueError, LookupError, TypeError, RecursionError):
            return None
        return winners if stored == self._document(winners) else None

    def write(self, winners: Sequence[Winner]) -> None:
        self.path.parent.mkdir(parents=True, exist_ok=True)
        with replacing(self.path) as file:
            file.write(json.dumps(self._document(winners), indent=1).encode())

    def _document(self, winners: Sequence[Winner]) -> dict[str, Any]:
        content = {"card": dataclasses.asdict(self), "winners": [list(w) for w in winners]}
        return content | {"checksum": hashlib.sha256(json.dumps(content).encode()).hexdigest()}


def cards() -> list[Card]:
    """One for each model of GPU that this process has."""
    found = (
        Card(platform, device.device_kind, _driver(platform, device), _build(platform))
        for platform in PLATFORMS
        for device in native.devices(platform)
    )
    return list(dict.fromkeys(found))


def _driver(platform: str, device: Any) -> str:
    runtime = " ".join(device.client.platform_version.split())
    file = Path(_DRIVERS.get(platform, ""))
    return f"{file.read_text().strip()}, {runtime}" if file.is_file() else runtime


@functools.cache
def _build(platform: str) -> str:
    module = importlib.util.find_spec(native.MODULES[platform])
    code = Path(module.origin).read_bytes() if module and module.origin else b""
    kernels = hashlib.sha256(code).hexdigest()[:12] if code else "none"
    return f"jaxops {VERSION}, kernels {kernels}, jax {jax.__version__}/{jaxlib.__version__}"


def common(results: Iterable[tuple[Card, Sequence[Winner]]]) -> Record:
    """One program may run on any card of a platform, so a winner must have won on all."""
    shared: dict[str, Sequence[Winner]] = {}
    for card, winners in results:
        shared[card.platform] = [w for w in shared.get(card.platform, winners) if w in winners]
    return Record(tuple((at, winner) for at, winners in shared.items() for winner in winners))


@functools.cache
def _stored() -> Record:
    return common((card, card.read() or []) for card in cards())


# Like the options, it is part of jit's cache key. None stands for what was on disk at first.
in_use = jax.make_user_context(None)


def current() -> Record:
    return in_use.value or _stored()


def untuned() -> list[Card]:
    return [card for card in cards() if card.read() is None]
