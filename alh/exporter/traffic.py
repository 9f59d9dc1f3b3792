"""Metrics by prompt type: counters from which PromQL can pool any ratio, histograms, and reference levels."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping

import numpy as np
from prometheus_client.core import Metric

from alh.analysis.trend.groups import hot_count
from alh.exporter.families import Histogram, family
from alh.exporter.type_labels import OTHER
from alh.model.batch import Floats, Objects, Requests
from alh.model.records import Role
from alh.model.verdict import SentinelLevels

MAX_POSITIONS = 16
_COUNTERS = {
    "alh_requests_total": "Requests of the workload that have ended.",
    "alh_failed_requests_total": "Requests of the workload that failed.",
    "alh_prompt_tokens_total": "Prompt tokens of successful requests.",
    "alh_output_tokens_total": "Output tokens of successful requests.",
    "alh_spec_steps_total": "Verify steps.",
    "alh_spec_accepted_tokens_total": "Draft tokens accepted in those steps.",
    "alh_spec_position_steps_total": "Verify steps of the requests that report acceptance by position.",
    "alh_cache_queried_tokens_total": "Prompt tokens of the requests that report their cache hits.",
    "alh_cache_hit_tokens_total": "Prompt tokens that came from the prefix cache.",
    "alh_cacheable_tokens_total": "Prompt tokens that an unlimited cache would have hit.",
}
EARLY_REQUESTS = 100


class TrafficMetrics:
    def __init__(self) -> None:
        self._sums: defaultdict[str, dict[str, float]] = defaultdict(dict)
        self._accepted_at: defaultdict[str, Counter[int]] = defaultdict(Counter)
        self._ttft = Histogram("alh_time_to_first_token_seconds", "Time to the first token.", range(-3, 3))
        self._tpot = Histogram("alh_time_per_output_token_seconds", "Time per later token.", range(-4, 1))
        self._duration = Histogram("alh_request_duration_seconds", "Time to the last token.", range(-2, 3))
        self._send_lag = Histogram("alh_send_lag_seconds", "How late alh sent a request.", range(-3, 1))

    def add(self, labels: Objects, traffic: Requests) -> None:
        ok = traffic.ok
        self._count(
            labels,
            {"alh_requests_total": np.ones(len(ok)), "alh_failed_requests_total": np.where(ok, 0.0, 1.0)},
        )
        self._send_lag.add(np.maximum(traffic.timestamp - traffic.due_at, 0))
        self._add_successes(labels[ok], traffic[ok])

    def forget(self, labels: Iterable[str]) -> None:
        for label in labels:
            self._sums.pop(label, None)
            self._accepted_at.pop(label, None)

    def families(self) -> Iterator[Metric]:
        for name, text in _COUNTERS.items():
            samples = (([label], sums.get(name)) for label, sums in self._sums.items())
            yield family(name, text, ["prompt_type"], samples)
        yield family(
            "alh_spec_position_accepted_tokens_total",
            "Accepted draft tokens by their position in the draft, from 0.",
            ["prompt_type", "position"],
            (
                ([label, str(position)], tokens)
                for label, accepted in self._accepted_at.items()
                for position, tokens in accepted.items()
            ),
        )
        hot = self._hot_types()
        yield family(
            "alh_prompt_type_hot",
            "1 for the busiest types, which together have half of the requests, and 0 for the rest.",
            ["prompt_type"],
            (([label], float(label in hot)) for label in self._sums),
        )
        for histogram in (self._ttft, self._tpot, self._duration, self._send_lag):
            yield histogram.family()

    def _add_successes(self, labels: Objects, r: Requests) -> None:
        # Both sides of a ratio cover the same requests.
        drafted = r.has_drafts
        reported = r.reports_hits
        columns = {
            "alh_prompt_tokens_total": r.prompt_tokens,
            "alh_output_tokens_total": r.output_tokens,
            "alh_spec_steps_total": np.where(drafted, r.spec_steps, np.nan),
            "alh_spec_accepted_tokens_total": np.where(drafted, r.accepted_tokens, np.nan),
            "alh_spec_position_steps_total": np.array(
                [sum(h) if h else np.nan for h in r.acceptance_histogram]
            ),
            "alh_cache_queried_tokens_total": np.where(reported, r.prompt_tokens, np.nan),
            "alh_cache_hit_tokens_total": np.where(reported, r.cached_tokens, np.nan),
            "alh_cacheable_tokens_total": np.where(r.prompt_tokens > 0, r.cacheable_tokens, np.nan),
        }
        self._count(labels, columns)
        for label, histogram in zip(labels, r.acceptance_histogram, strict=True):
            for position in range(min(len(histogram or ()) - 1, MAX_POSITIONS)):
                self._accepted_at[label][position] += sum(histogram[position + 1 :])
        self._ttft.add(r.queued_s + r.ttft_s)
        self._duration.add(r.queued_s + r.latency_s)
        self._tpot.add(r.time_per_token_s)

    def _count(self, labels: Objects, columns: dict[str, Floats]) -> None:
        for name, column in columns.items():
            known = np.isfinite(column) & (column >= 0)
            for label, amount in zip(labels[known], column[known].tolist(), strict=True):
                sums = self._sums[label]
                sums[name] = sums.get(name, 0.0) + amount

    def _hot_types(self) -> set[str]:
        requests = Counter({label: int(sums["alh_requests_total"]) for label, sums in self._sums.items()})
        total = requests.total()
        del requests[OTHER]
        ranked = requests.most_common()
        return {label for label, _ in ranked[: hot_count(np.array([count / total for _, count in ranked]))]}


class LevelMetrics:
    """Each type's reference acceptance length: of its early traffic, and what the detector has of its sentinels."""

    def __init__(self) -> None:
        # Each request's verify steps, and the draft tokens accepted in them.
        self._early: defaultdict[str, list[tuple[float, float]]] = defaultdict(list)
        self._sentinel_failed: dict[str, bool] = {}

    def add(self, labels: Objects, r: Requests) -> None:
        sent = (labels != OTHER) & r.has_role(Role.SENTINEL)
        self._sentinel_failed.update(zip(labels[sent], map(bool, r.error[sent]), strict=True))
        usable = (labels != OTHER) & r.has_role(Role.TRAFFIC) & r.ok & r.has_drafts
        for label, steps, accepted in zip(
            labels[usable], r.spec_steps[usable].tolist(), r.accepted_tokens[usable].tolist(), strict=True
        ):
            if len(early := self._early[label]) < EARLY_REQUESTS:
                early.append((steps, accepted))

    def forget(self, labels: Iterable[str]) -> None:
        for label in labels:
            self._early.pop(label, None)
            self._sentinel_failed.pop(label, None)

    def families(self, sentinels: Mapping[str, SentinelLevels]) -> Iterator[Metric]:
        yield _by_type(
            "alh_baseline_acceptance_length",
            f"Acceptance length of the type's first {EARLY_REQUESTS} requests.",
            {
                label: 1 + sum(accepted for _, accepted in early) / sum(steps for steps, _ in early)
                for label, early in self._early.items()
                if len(early) == EARLY_REQUESTS
            },
        )
        yield _by_type(
            "alh_sentinel_baseline_acceptance_length",
            "Acceptance length of the type's sentinels when their baseline was taken.",
            {label: levels.baseline for label, levels in sentinels.items()},
        )
        yield _by_type(
            "alh_sentinel_acceptance_length",
            "Acceptance length of the type's sentinels when they were last sent.",
            # Until a later round, that was at their baseline.
            {label: levels.current or levels.baseline for label, levels in sentinels.items()},
        )
        yield _by_type(
            "alh_twin_acceptance_length",
            "Acceptance length of the same prompts when they were last sent under a new cache salt.",
            {label: levels.fresh_twin for label, levels in sentinels.items()},
        )
        yield _by_type(
            "alh_sentinel_failing", "Whether the type's last sentinel got an error.", self._sentinel_failed
        )


def _by_type(name: str, text: str, values: Mapping[str, float | None]) -> Metric:
    return family(name, text, ["prompt_type"], (([label], value) for label, value in values.items()))
