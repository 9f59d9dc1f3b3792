"""The words and numbers that every form of the report shares."""

from alh.analysis.stats.measures import USELESS_LENGTH
from alh.durations import format_duration, format_latency
from alh.model.performance import Performance, Timing
from alh.model.verdict import Evidence, Finding, Signal, TypeSummary, Verdict

STATISTICS = ("mean", "p50", "p90", "p95", "p99")


def printable(text: str) -> str:
    """Control characters spelled out, since XML cannot hold them and a line break would end a table's row."""
    return text if text.isprintable() else "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def signal_name(signal: Signal) -> str:
    return signal.replace("_", " ").replace("kv ", "KV ").replace("slo", "SLO")


def kind(finding: Finding) -> str:
    resolved = (
        "" if finding.resolved_at_s is None else f", resolved at {format_duration(finding.resolved_at_s)}"
    )
    return f"{signal_name(finding.signal)}, {finding.shape}{resolved}"


def request_counts(verdict: Verdict) -> str:
    counts = verdict.requests
    unsent = f"; {counts.unsent:,} could not be sent" if counts.unsent else ""
    return f"{counts.sent:,} requests sent, {counts.ok:,} ok, {counts.failed:,} failed{unsent}"


def ranked_types(verdict: Verdict) -> list[str]:
    """The types that alerted, then the busiest."""
    alerted = {finding.prompt_type for finding in verdict.findings}
    return sorted(verdict.types, key=lambda name: (name not in alerted, -verdict.types[name].requests, name))


def figure(value: float | None, spec: str = ".2f") -> str:
    return "-" if value is None else format(value, spec)


def type_figures(summary: TypeSummary) -> dict[str, str]:
    performance = summary.performance
    sentinels = f"{figure(summary.sentinel_baseline)} to {figure(summary.sentinel_current)}"
    return {
        "requests": f"{summary.requests:,}",
        "AL": figure(summary.acceptance_length),
        "hit rate": figure(summary.cache_hit_rate, ".1%"),
        "sentinel AL": "-" if summary.sentinel_baseline is None else sentinels,
        "requests/s": rate(performance.requests_per_s if performance else None),
        "TTFT p50": percentile(performance, Timing.TTFT, "p50"),
        "TTFT p99": percentile(performance, Timing.TTFT, "p99"),
        "TPOT p50": percentile(performance, Timing.TIME_PER_OUTPUT_TOKEN, "p50"),
        "latency p50": percentile(performance, Timing.LATENCY, "p50"),
    }


def rate(per_s: float | None) -> str:
    return "-" if per_s is None else f"{per_s:,.0f}" if per_s >= 100 else f"{per_s:.3g}"


def percentile(performance: Performance | None, timing: Timing, statistic: str) -> str:
    times = performance.of(timing) if performance else None
    return format_latency(getattr(times, statistic)) if times else "-"


def throughput(performance: Performance) -> str:
    rates = {
        "requests/s": performance.requests_per_s,
        "output tokens/s": performance.output_tokens_per_s,
        "prompt tokens/s": performance.prompt_tokens_per_s,
        "requests/s within the SLOs": performance.goodput_rps,
    }
    return ", ".join(f"{rate(per_s)} {unit}" for unit, per_s in rates.items() if per_s is not None)


def timing_rows(performance: Performance) -> list[list[str]]:
    """The label and `STATISTICS` of each timing that is known."""
    return [
        [timing.label, *(percentile(performance, timing, statistic) for statistic in STATISTICS)]
        for timing in Timing
        if performance.of(timing)
    ]


def next_step(finding: Finding) -> str:
    """For the closing summary and an alert's runbook: the signal's advice, unless the finding says more."""
    if finding.cache_damaged and finding.signal is Signal.OUTPUT:
        return "Since the cached prefix is damaged, POST /reset_prefix_cache or restart, and watch for it to return."
    if finding.cache_damaged:
        return (
            "Since the cached prefix is damaged, POST /reset_prefix_cache (SGLang: /flush_cache) or restart; that "
            "helps until the damage builds up again. On vLLM 0.10.1 to 0.22.1, upgrade or "
            "apply alh's patch `lookahead`."
        )
    match finding.signal:
        case Signal.ACCEPTANCE_LENGTH if finding.current is None or finding.current < USELESS_LENGTH:
            return "Speculation gains nothing. Check its settings and the draft model, and read the engine's log."
        case Signal.ERRORS if finding.evidence is Evidence.SENTINELS:
            return "Check that alh's API key and the model's name still hold, then read the engine's log."
        case Signal.AVAILABILITY if finding.source:
            return (
                "Check that the replica is up and that alh can reach it. If it keeps crashing, read its log."
            )
    return finding.signal.next_step
