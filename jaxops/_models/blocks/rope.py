"""RoPE's settings, from which an attention layer gets its frequencies."""

import dataclasses
import math

import numpy as np


@dataclasses.dataclass(frozen=True)
class Yarn:
    """Pairs that turn under `slow` times in the `context` that the model was first trained for are
    slowed, those that turn over `fast` times are not, and those between are in part."""

    context: int
    fast: float = 32.0
    slow: float = 1.0
    truncate: bool = True

    @staticmethod
    def magnitude(factor: float, weight: float = 1.0) -> float:
        return 1 + 0.1 * weight * math.log(max(factor, 1))

    def slowed(self, channels: int, base: float) -> np.ndarray:
        """How much of the slowing each pair gets."""
        low, high = (
            channels / 2 * math.log(self.context / (math.tau * turns), base)
            for turns in (self.fast, self.slow)
        )
        if self.truncate:
            low, high = math.floor(low), math.ceil(high)
        low, high = max(low, 0), min(high, channels - 1)
        return np.clip((np.arange(channels // 2) - low) / (high - low or 1e-3), 0, 1)


@dataclasses.dataclass(frozen=True)
class LongRope:
    """Other `divisors`, for a cache that has room for more than `context` tokens."""

    context: int
    divisors: tuple[float, ...]


@dataclasses.dataclass(frozen=True)
class Rope:
    """The first `channels` of a head turn in pairs, each slower than the last by a root of `base`.

    Attributes:
        factor: Slows every pair, or those that `yarn` says.
        divisors: If there are any, each slows one pair.
        magnitude: Multiplies the channels that turn.
    """

    channels: int
    base: float
    factor: float = 1.0
    divisors: tuple[float, ...] = dataclasses.field(default=(), repr=False)
    magnitude: float = 1.0
    yarn: Yarn | None = None
    long: LongRope | None = dataclasses.field(default=None, repr=False)

    def __post_init__(self) -> None:
        if self.channels % 2 or not self.channels:
            raise ValueError(f"RoPE needs an even head size, got {self.channels}")
        if self.yarn and self.base <= 1:
            raise ValueError(f"YaRN needs a RoPE base above 1, got {self.base}")

    @property
    def frequencies(self) -> np.ndarray:
        plain = self.base ** (-np.arange(0, self.channels, 2) / self.channels)
        slowed = self.yarn.slowed(self.channels, self.base) if self.yarn else 1
        divisors = self.long.divisors if self.long else self.divisors
        return (plain * (1 - slowed) + plain / self.factor * slowed) / np.array(divisors or 1)

    def within(self, capacity: int) -> "Rope":
        """For a cache of this capacity. Its keys would be wrong if the choice changed later."""
        is_short = self.long and capacity <= self.long.context  # If symbolic, it may raise.
        return dataclasses.replace(self, long=None) if is_short else self
