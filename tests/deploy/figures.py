"""What each panel of the dashboard should show at the end of a soak, worked out from the stored run."""

from collections import Counter
from dataclasses import dataclass

import numpy as np
import pandas as pd
from msgspec.structs import asdict
from pytest import approx

from alh.exporter.traffic import EARLY_REQUESTS
from alh.model.policy import MinimumEffects
from alh.model.records import Role
from alh.model.verdict import CoverageState

WINDOW_S = 900  # longer than the run, so that a rate is a total over this


@dataclass
class Between:
    low: float
    high: float

    def __eq__(self, value):
        return self.low <= value <= self.high


def pooled(value):
    return approx(value, abs=0.03 * max(value, 1))


def per_second(total):
    return approx(total / WINDOW_S, rel=0.15)


def length(rows):
    return 1 + rows.accepted_tokens.sum() / rows.spec_steps.sum()


def hit_rate(rows):
    return rows.cached_tokens.sum() / rows.prompt_tokens.sum()


def percentiles(times_s):
    """A histogram knows only the bucket, and rate() may move a percentile a little in rank."""
    low, high = times_s.quantile([0.45, 0.97]) / 1.67, times_s.quantile([0.55, 1.0]) * 1.67
    return dict(zip(("median", "99th percentile"), map(Between, low, high), strict=True))


def expected_panels(run, verdict):
    """By title, and within a panel by legend."""
    batches = list(run.batches())
    requests = pd.concat(pd.DataFrame(vars(batch.requests)) for batch in batches)
    scrapes = pd.DataFrame(
        asdict(scrape) for batch in batches for scrape in batch.scrapes if not scrape.error
    )
    pulse = [pulse for batch in batches for pulse in batch.pulses][-1]
    traffic = requests[requests.role == Role.TRAFFIC]
    return {
        **_verdict(verdict, traffic),
        **_coverage(verdict["coverage"]),
        **_acceptance(traffic, requests),
        **_cache_and_load(traffic, pulse),
        **_replica(scrapes, pulse),
        "alh's lag": {"longest pause": Between(0, 30), "late sending, 99th percentile": Between(0, 30)},
        "alh's CPU": {"CPU": Between(0.1 / WINDOW_S, 1)},
        "Alert deliveries": {
            "alertmanager-1 delivered": Between(1, 100),
            "alertmanager-1 failed": 0,
            "alertmanager-1 dropped": 0,
        },
    }


def _verdict(verdict, traffic):
    cells = {}
    for f in verdict["findings"]:
        row = {
            "state": 1,
            "baseline": f["baseline"],
            "at the alert": f["current"],
            "cache damaged": f["cache_damaged"],
        }
        cells |= {
            f"{f['prompt_type'] or f['signal']} {column}": value
            for column, value in row.items()
            if value is not None
        }
    return {
        "Verdict": {"regression": 1},
        "Newest evidence": {"Newest evidence": Between(0, 60)},
        "Open findings": {"Open findings": len(verdict["findings"])},
        "Acceptance length": {"Acceptance length": pooled(length(traffic))},
        "Hit rate": {"Hit rate": pooled(hit_rate(traffic))},
        "Findings": cells,
    }


def _coverage(entries):
    counts = Counter((entry["signal"], entry["state"]) for entry in entries)
    cells = {f"{signal} {state}": counts[signal, state] for signal, _ in counts for state in CoverageState}
    for signal in MinimumEffects.__struct_fields__:
        changes = [e["smallest_change"] for e in entries if (e["signal"], e["state"]) == (signal, "checked")]
        if changes and None not in changes:
            cells[f"{signal} smallest change"] = approx(100 * max(changes), abs=0.051)
    gaps = [entry for entry in entries if entry["state"] == "unchecked" and entry["gates"]]
    return {"Coverage": cells, "Gaps": {f"{gap['prompt_type'] or gap['signal']} gap": 1 for gap in gaps}}


def _acceptance(traffic, requests):
    types = dict(list(traffic.groupby("prompt_type")))
    early = {name: length(rows.head(EARLY_REQUESTS)) for name, rows in types.items()}
    is_hot = traffic.prompt_type.isin(["type-00", "type-01"])
    steps_accepting = np.sum(traffic.acceptance_histogram.tolist(), axis=0)
    sentinels = requests[requests.role == Role.SENTINEL]
    fixed = {
        "": sentinels,
        " baseline": sentinels[sentinels.sweep == 0],
        " twin": requests[requests.role == Role.TWIN],
    }
    return {
        "Acceptance length by type": {name: pooled(length(rows)) for name, rows in types.items()}
        | {f"{name} baseline": approx(level) for name, level in early.items()},
        "Change from baseline": {
            name: pooled(length(rows) / early[name] - 1) for name, rows in types.items()
        },
        "Hot against cold types": {
            "hot": pooled(length(traffic[is_hot])),
            "cold": pooled(length(traffic[~is_hot])),
        },
        "Sentinels against twins": {
            name + suffix: approx(length(rows.groupby("prompt_id").tail(1)))
            for suffix, readings in fixed.items()
            for name, rows in readings.groupby("prompt_type")
            if rows.prompt_id.nunique() == sentinels[sentinels.prompt_type == name].prompt_id.nunique()
        },
        "Acceptance by position": {
            f"position {position}": pooled(steps_accepting[position + 1 :].sum() / steps_accepting.sum())
            for position in range(len(steps_accepting) - 1)
        },
    }


def _cache_and_load(traffic, pulse):
    ideal = traffic.cacheable_tokens.sum() / traffic.prompt_tokens.sum()
    return {
        "Hit rate against ideal": {"hit rate": pooled(hit_rate(traffic)), "ideal": pooled(ideal)},
        "Hit rate by type": {name: pooled(hit_rate(rows)) for name, rows in traffic.groupby("prompt_type")},
        "Time to first token": percentiles(traffic.ttft_s),
        "Time per output token": percentiles(
            (traffic.latency_s - traffic.ttft_s) / (traffic.output_tokens - 1)
        ),
        "Request duration": percentiles(traffic.latency_s),
        "Requests": {"ended": per_second(len(traffic)), "failed": 0},
        "Tokens a second": {
            "prompt": per_second(traffic.prompt_tokens.sum()),
            "output": per_second(traffic.output_tokens.sum()),
        },
        "In flight": {"in flight": pulse.in_flight},
    }


def _replica(scrapes, pulse):
    """A soak has one replica, with no name, whose engine is 0."""
    counters = scrapes.select_dtypes("number")
    last, grown = counters.iloc[-1], counters.iloc[-1] - counters.iloc[0]
    return {
        "Acceptance length by replica": {"0": pooled(1 + grown.accepted_tokens / grown.spec_steps)},
        "Hit rate by replica": {"0": pooled(grown.cache_hit_tokens / grown.cache_queried_tokens)},
        "Replicas read": {"read": 1, "not read": 0},
        "Time to first token by replica": {"0": approx(grown.ttft_sum_s / grown.ttft_count, rel=0.15)},
        "Time per output token by replica": {"0": approx(grown.tpot_sum_s / grown.tpot_count, rel=0.15)},
        "Requests by replica": {"0": per_second(grown.finished_requests)},
        "Running": {"0": last.running},
        "Waiting": {"0": last.waiting},
        "Output tokens a second": {"0": per_second(grown.output_tokens)},
        "KV cache in use": {"0": approx(last.kv_cache_usage)},
        "Preemptions a second": {"0": per_second(grown.preemptions)},
        "Memory": {"0": last.memory_bytes, "launched engine": pulse.engine_memory_bytes},
    }
