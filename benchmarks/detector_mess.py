"""Healthy traffic that is as untidy as production's, and the same traffic with a loss planted in it."""

from dataclasses import dataclass

import numpy as np

from alh.analysis.detector import Detector
from alh.model.batch import Batch, Floats
from alh.model.policy import Policy
from alh.model.records import Scrape
from alh.model.verdict import Verdict
from benchmarks.detector_traffic import EPOCH, HOUR, Arrivals, Factor, judge, unchanged, wandering

HOT = 3  # the types that carry half of the traffic
_DAY = 24 * HOUR
_PREFIX_TOKENS = 4000
_INTERVAL_S = 15  # between scrapes
_SESSION_GAP_S = 6.0
_MEAN_SESSION = 9.5  # requests


@dataclass(frozen=True, kw_only=True)
class Mess:
    hours: float = 6.0
    rate: float = 3.0
    types: int = 12
    # Of heavy-tailed size. The requests of one share a difficulty, a length, a speed and their luck in the cache.
    sessions: bool = False
    wander: float = 0.0
    batch_job: bool = False  # for 40 minutes, 5% of the requests triple the tokens and slow all by a quarter
    edit_tokens: int = 0  # added to the busiest type's template, whose answers get 5% harder to draft
    growing_context: bool = False  # the second type's doubles, and its answers get 6% harder to draft
    daily_cycle: bool = False  # the rate doubles each day, and latency rises by 80%
    acceptance: Factor = unchanged
    hit_chance: Factor = unchanged
    step_time: Factor = unchanged

    def verdict(self, seed: int) -> Verdict:
        return judge(self.columns(seed))

    def columns(self, seed: int) -> dict[str, np.ndarray]:
        rng = np.random.default_rng(seed)
        span_s = self.hours * HOUR
        time_s, session = self._arrivals(rng)
        count, sessions = len(time_s), session.max() + 1

        def shared(spread: float) -> Floats:
            return rng.lognormal(0, spread * self.sessions, sessions)[session]

        shares = 1 / np.arange(1, self.types + 1)
        kind = rng.choice(self.types, sessions, p=shares / shares.sum())[session]
        job_s, edit_s = rng.uniform(0.2, 0.85, 2) * span_s
        in_job = self.batch_job & (time_s > job_s) & (time_s < job_s + 2400)
        is_job = in_job & (rng.random(count) < 0.05)
        kind[is_job] = self.types
        edited = (self.edit_tokens != 0) & (kind == 0) & (time_s > edit_s)
        grown = self.growing_context * (kind == 1) * time_s / span_s
        a = Arrivals(time_s, kind, self._day(time_s), rng)

        output = np.where(is_job, 2400, 60) * shared(0.9) * rng.lognormal(0, 0.7 * self.sessions, count)
        output = output.clip(3, 8000).round()
        length = rng.uniform(2.7, 3.3, self.types + 1)[kind] * shared(0.1) * rng.normal(1, 0.08, count)
        length *= (
            (1 - 0.05 * edited) * (1 - 0.06 * grown) * wandering(self.wander, 1800)(a) * self.acceptance(a)
        )
        length = (length + rng.normal(0, 1.4, count) / np.sqrt(output / 3)).clip(1, 5)
        steps = np.maximum(np.round((output - 1) / length), 1)
        prefix = np.round(_PREFIX_TOKENS * (1 + grown)) + self.edit_tokens * edited
        prompt = prefix + rng.integers(200, 600, count)
        unlucky = self.sessions & (rng.random(sessions) < 0.05)[session]
        cached = prefix * (rng.random(count) < np.where(unlucky, 0.5, 0.99) * self.hit_chance(a))
        slow = (1 + 0.25 * in_job) * (1 + 0.8 * a.load) * shared(0.1)
        ttft_s = (0.02 + (prompt - cached) / 40_000) * slow * rng.lognormal(0, 0.25, count)
        decode_s = steps * 0.012 * slow * self.step_time(a) * rng.lognormal(0, 0.15, count)
        return {
            "timestamp": EPOCH + time_s,
            "prompt_type": np.array([f"type-{i:02}" for i in range(self.types + 1)], dtype=object)[kind],
            "prompt_tokens": prompt,
            "cached_tokens": cached,
            "output_tokens": output,
            "spec_steps": steps,
            "accepted_tokens": np.floor(steps * (length - 1) + rng.random(count)),
            "ttft_s": ttft_s,
            "latency_s": ttft_s + decode_s,
        }

    def _day(self, time_s: Floats) -> Floats:
        return self.daily_cycle * np.sin(np.pi * time_s / _DAY) ** 2

    def _arrivals(self, rng: np.random.Generator) -> tuple[Floats, np.ndarray]:
        """Each request's time, and its session."""
        span_s = self.hours * HOUR
        most = 2 * self.rate / (_MEAN_SESSION if self.sessions else 1)
        starts_s = rng.uniform(0, span_s, rng.poisson(most * span_s))
        starts_s = starts_s[2 * rng.random(len(starts_s)) < 1 + self._day(starts_s)]
        sizes = np.minimum(1 + 5 * self.sessions * rng.pareto(1.5, len(starts_s)), 500).astype(int)
        session = np.repeat(np.arange(len(sizes)), sizes)
        clock_s = np.cumsum(rng.exponential(_SESSION_GAP_S, len(session)))
        time_s = starts_s[session] + clock_s - clock_s[np.cumsum(sizes) - sizes][session]
        kept = np.argsort(time_s)[: np.count_nonzero(time_s < span_s)]
        return time_s[kept], session[kept]


@dataclass(frozen=True, kw_only=True)
class MovingMix:
    """An engine's metrics. Summaries, which are longer than chats and accept and hit less, go from 10% to 60%."""

    hours: float = 3.0
    acceptance_after: float = 1.0  # a factor on the accepted tokens, from the moment that the mix moves

    def verdict(self, seed: int) -> Verdict:
        rng = np.random.default_rng(seed)
        time_s = np.arange(0, self.hours * HOUR, _INTERVAL_S)
        moved = ((time_s - rng.uniform(0.3, 0.7) * time_s[-1]) / rng.choice([1, time_s[-1] / 4])).clip(0, 1)
        summaries, chats = rng.poisson(45 * np.array([0.1 + 0.5 * moved, 0.9 - 0.5 * moved]))
        requests = summaries + chats
        accepted = 20 * (1.4 * summaries + 2.4 * chats) * rng.normal(1, 0.03, len(time_s))
        accepted *= np.where(moved > 0, self.acceptance_after, 1)
        prompt = 10_000 * summaries + 2000 * chats
        hits = 2000 * summaries + 1800 * chats
        rises = {
            "finished_requests": requests,
            "spec_steps": 20 * requests,
            "accepted_tokens": accepted,
            "output_tokens": 21 * requests + accepted,
            "prompt_tokens": prompt,
            "cache_queried_tokens": prompt,
            "cache_hit_tokens": hits,
            "ttft_count": requests,
            "ttft_sum_s": (0.02 * requests + (prompt - hits) / 40_000) * rng.lognormal(0, 0.05, len(time_s)),
        }
        return _judge_scrapes(rises)


@dataclass(frozen=True)
class Scraped:
    """Messy traffic, as an engine's metrics alone show it."""

    mess: Mess

    def verdict(self, seed: int) -> Verdict:
        r = self.mess.columns(seed)
        counted = {
            "finished_requests": None,
            "spec_steps": r["spec_steps"],
            "accepted_tokens": r["accepted_tokens"],
            "output_tokens": 1 + r["spec_steps"] + r["accepted_tokens"],
            "prompt_tokens": r["prompt_tokens"],
            "cache_queried_tokens": r["prompt_tokens"],
            "cache_hit_tokens": r["cached_tokens"],
            "ttft_count": None,
            "ttft_sum_s": r["ttft_s"],
        }
        scrape = ((r["timestamp"] - EPOCH) // _INTERVAL_S).astype(int)
        return _judge_scrapes({name: np.bincount(scrape, each) for name, each in counted.items()})


def _judge_scrapes(rises: dict[str, np.ndarray]) -> Verdict:
    totals = np.cumsum(list(rises.values()), axis=1).T.tolist()
    detector = Detector(Policy())
    detector.feed(
        Batch.of(
            Scrape(
                observed_at=EPOCH + number * _INTERVAL_S, running=4, **dict(zip(rises, counters, strict=True))
            )
            for number, counters in enumerate(totals)
        )
    )
    return detector.verdict()


def hot_types_lose(share: float, from_h: float) -> Factor:
    return lambda a: 1 - share * (a.kind < HOT) * (a.hours > from_h)


_EVERYTHING = Mess(sessions=True, wander=0.01, batch_job=True, edit_tokens=800, growing_context=True)
MESSES: dict[str, Mess | MovingMix | Scraped] = {
    "Sessions": Mess(sessions=True),
    "Sessions, at 1 request a second": Mess(sessions=True, rate=1),
    "Types wander by 1%": Mess(wander=0.01),
    "A batch job": Mess(batch_job=True),
    "A template gets shorter": Mess(edit_tokens=-1500),
    "A context grows": Mess(growing_context=True),
    "All of these, with a longer template": _EVERYTHING,
    "Sessions that wander, in a log with no types": Mess(sessions=True, wander=0.01, types=1),
    "A daily cycle at 0.02 requests a second": Mess(hours=72, rate=0.015, types=3, daily_cycle=True),
    "The mix moves under `/metrics`": MovingMix(),
    "Sessions under `/metrics`": Scraped(Mess(sessions=True)),
    "All of these under `/metrics`": Scraped(_EVERYTHING),
}
