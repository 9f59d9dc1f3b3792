"""How long the parts of a request are: a number, `[shortest, longest]`, or a bounded distribution."""

import math
from random import Random
from statistics import NormalDist
from typing import Annotated, Literal

from msgspec import Meta, Struct
from msgspec.structs import replace

MAX_TOKENS = 2_000_000
MAX_TYPES = 1000
SHORT_OUTPUT_TOKENS = 40  # several verify steps; outputs are not scaled below it

Tokens = Annotated[int, Meta(ge=0, le=MAX_TOKENS)]
_Positive = Annotated[float, Meta(gt=0, le=MAX_TOKENS)]
_STANDARD = NormalDist()
_QUANTILES = 200  # that stand for a distribution where its mean is wanted


class Distribution(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """`mean` and `stddev` are those before it is cut off at `min` and `max`."""

    distribution: Literal["normal", "lognormal", "exponential"]
    mean: _Positive
    stddev: _Positive | None = None
    min: Tokens = 1
    max: Tokens

    def __post_init__(self) -> None:
        if (self.stddev is None) != (self.distribution == "exponential"):
            raise ValueError("`normal` and `lognormal` need a `stddev`, and `exponential` takes none")
        if not self.min <= self.mean <= self.max:
            raise ValueError(f"`mean` ({self.mean:g}) must lie from `min` ({self.min}) to `max` ({self.max})")

    def quantile(self, share: float) -> int:
        """Of what lies within the bounds, so that the tails do not pile up on them."""
        low, high = max(self.min - 0.5, 1e-9), self.max + 0.5
        if self.stddev is None:
            value = low - self.mean * math.log1p(share * math.expm1((low - high) / self.mean))
        elif self.distribution == "normal":
            value = _cut_normal(self.mean, self.stddev, low, high, share)
        else:
            variance = math.log1p((self.stddev / self.mean) ** 2)
            centre = math.log(self.mean) - variance / 2
            value = math.exp(_cut_normal(centre, math.sqrt(variance), math.log(low), math.log(high), share))
        return min(max(round(value), self.min), self.max)


def _cut_normal(mean: float, stddev: float, low: float, high: float, share: float) -> float:
    below, within = (_STANDARD.cdf((bound - mean) / max(stddev, 1e-9)) for bound in (low, high))
    return mean + stddev * _STANDARD.inv_cdf(min(max(below + share * (within - below), 1e-12), 1 - 1e-12))


# `check_length` bounds it: msgspec 0.23 crashes on a constrained int in a union with a fixed tuple.
Length = int | tuple[int, int] | Distribution


def draw(length: Length, rng: Random) -> int:
    if isinstance(length, int):
        return length
    return rng.randint(*length) if isinstance(length, tuple) else length.quantile(rng.random())


def bounds(length: Length) -> tuple[int, int]:
    if isinstance(length, int):
        return length, length
    return length if isinstance(length, tuple) else (length.min, length.max)


def longest(length: Length) -> int:
    return bounds(length)[1]


def mean(length: Length) -> float:
    if isinstance(length, Distribution):
        return sum(length.quantile((step + 0.5) / _QUANTILES) for step in range(_QUANTILES)) / _QUANTILES
    return sum(bounds(length)) / 2


def scaled(length: Length, factor: float, floor: int = 0) -> Length:
    """No bound is taken below `floor`, unless it was there already."""
    low, high = (max(int(bound * factor), min(bound, floor)) for bound in bounds(length))
    if isinstance(length, Distribution) and low < high:
        stddev = length.stddev and length.stddev * factor
        # A float, as it is once stored and read back: 40 and 40.0 have different digests.
        centre = float(min(max(length.mean * factor, low), high))
        return replace(length, mean=centre, stddev=stddev, min=low, max=high)
    return (low, high) if isinstance(length, tuple) else low


def check_length(name: str, length: Length, least: int = 0, most: int = MAX_TOKENS) -> None:
    low, high = bounds(length)
    if low > high:
        raise ValueError(f"`{name}` must be [shortest, longest], not [{low}, {high}]")
    if low < least or high > most:
        raise ValueError(f"`{name}` must stay from {least} to {most:,}")


class Lengths(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """In the server's tokens. A prompt is the shared part, its type's part, a fresh part and a question."""

    shared: Tokens = 0
    hot_type: Length = (0, 0)
    cold_type: Length = (0, 0)
    fresh: Length = (0, 0)
    output: Length = SHORT_OUTPUT_TOKENS

    def __post_init__(self) -> None:
        for name in ("hot_type", "cold_type", "fresh"):
            check_length(name, getattr(self, name))
        check_length("output", self.output, 1, 100_000)

    @property
    def longest_prefix(self) -> int:
        return self.shared + max(longest(self.hot_type), longest(self.cold_type))

    @property
    def longest_prompt(self) -> int:
        """Of a first turn."""
        return self.longest_prefix + longest(self.fresh)

    def with_prompts_scaled(self, factor: float) -> "Lengths":
        return Lengths(
            shared=int(self.shared * factor),
            hot_type=scaled(self.hot_type, factor),
            cold_type=scaled(self.cold_type, factor),
            fresh=scaled(self.fresh, factor),
            output=self.output,
        )
