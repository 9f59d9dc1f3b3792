"""A limit on the mean or a percentile of a latency, as written in `--slo ttft_p99=500ms`."""

import math
import re
from collections.abc import Iterable
from dataclasses import dataclass

from alh.durations import format_latency, parse_duration
from alh.errors import UsageError
from alh.model.performance import Timing

_LIMITED = (Timing.TTFT, Timing.TIME_PER_OUTPUT_TOKEN, Timing.CHUNK_GAP, Timing.LATENCY)
_VLLM_NAMES = (("tpot", Timing.TIME_PER_OUTPUT_TOKEN), ("itl", Timing.CHUNK_GAP), ("e2el", Timing.LATENCY))
_NAME = re.compile(r"(?P<timing>\w+?)(_s)?_(mean|p(?P<percentile>[1-9][0-9]?(\.[0-9]{1,3})?))")
_LEAST_SAMPLES = 10


@dataclass(frozen=True)
class Slo:
    timing: Timing
    percentile: float | None  # None for the mean
    limit_s: float

    @classmethod
    def parse(cls, text: str) -> "Slo":
        name, _, limit = (part.strip() for part in text.lower().partition("="))
        timings = {timing.value: timing for timing in _LIMITED} | dict(_VLLM_NAMES)
        match = _NAME.fullmatch(name)
        if not match or match["timing"] not in timings:
            raise UsageError(
                f"the SLO {text!r} names no known figure. Join one of {', '.join(_LIMITED)} to `mean` or a "
                "percentile, as in ttft_p99=500ms"
            )
        # A bare number is seconds to alh and milliseconds to other tools, which would pass anything.
        if not limit[-1:].isalpha():
            raise UsageError(f"the SLO {text!r} needs a limit with a unit, as in {name}=500ms")
        try:
            limit_s = parse_duration(limit)
        except UsageError:
            raise UsageError(
                f"the SLO {text!r} needs a time above 0 as its limit, like 500ms or 2s"
            ) from None
        percentile = float(match["percentile"]) if match["percentile"] else None
        return cls(timings[match["timing"]], percentile, limit_s)

    @property
    def name(self) -> str:
        return f"{self.timing}_{'mean' if self.percentile is None else f'p{self.percentile:g}'}"

    @property
    def least_samples(self) -> int:
        """With fewer, none would lie beyond the percentile."""
        return max(_LEAST_SAMPLES, math.ceil(round(100 / (100 - (self.percentile or 0)), 6)))

    def __str__(self) -> str:
        return f"{self.name}={format_latency(self.limit_s).replace(' ', '')}"


def parse_slos(texts: Iterable[str]) -> list[Slo]:
    """Of two limits on one figure, the later holds."""
    return list({slo.name: slo for slo in map(Slo.parse, texts)}.values())
