"""Simulated traffic with a known answer, for the detector's benchmark and tests. It says nothing about any engine.

A request's acceptance length is drawn whole, with the spread (17%) that 40 output tokens give.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from alh.analysis.detector import Detector
from alh.model.batch import Batch, Floats, Requests
from alh.model.policy import Policy
from alh.model.verdict import Verdict

EPOCH = 1_800_000_000.0
HOUR = 3600.0
_DECODED_TOKENS = 39
_PREFIX_TOKENS = 24_000


@dataclass(frozen=True)
class Arrivals:
    time_s: Floats
    kind: np.ndarray  # the type's rank, 0 the busiest
    load: Floats  # 0 at half the peak rate, 1 at the peak
    rng: np.random.Generator

    @property
    def hours(self) -> Floats:
        return self.time_s / HOUR


Factor = Callable[[Arrivals], Floats | float]


def unchanged(_: Arrivals) -> float:
    return 1.0


def ramp(types: int, loss_per_hour: float, from_h: float = 0.0) -> Factor:
    return lambda a: 1 - (a.kind < types) * loss_per_hour * np.maximum(a.hours - from_h, 0)


def wandering(sd: float, memory_s: float, together: bool = False) -> Factor:
    """Noise that keeps returning to the level: for each type, or one for all."""

    def factor(a: Arrivals) -> Floats:
        step = (a.time_s // (memory_s / 20)).astype(int)
        shocks = a.rng.standard_normal((step.max() + 101, a.kind.max() + 1))
        kernel = np.exp(-np.arange(101) / 20)
        kernel *= sd / np.linalg.norm(kernel)
        paths = np.array([np.convolve(column, kernel, "valid") for column in shocks.T])
        return 1 + paths[0 if together else a.kind, step]

    return factor


@dataclass(frozen=True)
class Simulation:
    hours: float = 12.0
    peak_rate: float = 20.0
    load_cycle_h: float | None = 1.5  # None for a steady load
    types: int = 60
    length: float = 3.1
    acceptance: Factor = unchanged
    hit_chance: Factor = unchanged
    step_time: Factor = unchanged
    first_token_time: Factor = unchanged
    drifting_mix: bool = False  # traffic moves to the last type, which has always accepted and hit less
    restart_every_h: float = np.inf

    def columns(self, seed: int) -> dict[str, np.ndarray]:
        rng = np.random.default_rng(seed)
        a = self._arrivals(rng)
        count = len(a.time_s)
        levels = self.length * rng.uniform(0.93, 1.07, self.types)
        hit_chances = np.where(np.arange(self.types) < 5, 0.998, 0.96)
        if self.drifting_mix:
            levels[-1], hit_chances[-1] = 0.7 * self.length, 0.6
        lengths = levels[a.kind] * self.acceptance(a) * rng.gamma(36, 1 / 35, count)
        steps = np.floor(_DECODED_TOKENS / np.maximum(lengths, 1) + rng.random(count))
        prompt = _PREFIX_TOKENS + rng.integers(2000, 4000, count)
        cached = (rng.random(count) < hit_chances[a.kind] * self.hit_chance(a)) * (_PREFIX_TOKENS - 32)
        crowding = 1 / (1 - 0.35 * a.load)
        ttft_s = (0.03 + (prompt - cached) * 3e-5) * crowding * self.first_token_time(a)
        ttft_s *= rng.lognormal(0, 0.3, count)
        decode_s = steps * 0.01 * crowding * self.step_time(a) * rng.lognormal(0, 0.15, count)
        return {
            "timestamp": EPOCH + a.time_s,
            "prompt_type": np.array([f"type-{i:02}" for i in range(self.types)], dtype=object)[a.kind],
            "prompt_id": np.arange(count, dtype=float),
            "prompt_tokens": prompt.astype(float),
            "cached_tokens": cached.astype(float),
            "cacheable_tokens": np.full(count, float(_PREFIX_TOKENS)),
            "output_tokens": np.full(count, _DECODED_TOKENS + 1.0),
            "spec_steps": steps,
            "accepted_tokens": _DECODED_TOKENS - steps,
            "ttft_s": ttft_s,
            "latency_s": ttft_s + decode_s,
            "engine_started_at": np.round(EPOCH + a.time_s - a.time_s % (self.restart_every_h * HOUR)),
        }

    def _arrivals(self, rng: np.random.Generator) -> Arrivals:
        span_s = self.hours * HOUR
        time_s = np.cumsum(rng.exponential(1 / self.peak_rate, int(span_s * self.peak_rate)))
        load = np.ones(len(time_s))
        if self.load_cycle_h:
            load = np.sin(np.pi * time_s / HOUR / self.load_cycle_h) ** 2
        sent = 2 * rng.random(len(time_s)) < 1 + load
        time_s, load = time_s[sent], load[sent]
        hot = min(5, self.types)
        zipf = 1 / np.arange(2, hot + 2)
        shares = np.append(zipf / zipf.sum(), np.ones(self.types - hot) / max(self.types - hot, 1))
        kind = np.searchsorted(np.cumsum(shares / shares.sum())[:-1], rng.random(len(time_s)))
        if self.drifting_mix:
            kind[rng.random(len(kind)) < 0.6 * time_s / span_s] = self.types - 1
        return Arrivals(time_s, kind, load, rng)


def batches(columns: dict[str, np.ndarray], size: int = 20_000) -> Iterator[Batch]:
    requests = Requests.from_columns(columns)
    order = np.argsort(requests.observed_at, kind="stable")
    requests = Requests.from_columns({name: column[order] for name, column in columns.items()})
    return (Batch(requests[start : start + size]) for start in range(0, len(requests), size))


def judge(columns: dict[str, np.ndarray], detector: Detector | None = None) -> Verdict:
    detector = detector or Detector(Policy())
    for batch in batches(columns):
        detector.feed(batch)
    return detector.verdict()
