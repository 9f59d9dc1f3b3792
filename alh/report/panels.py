"""Chooses what each chart of the HTML report shows. A chart whose data the run lacks is left out."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from enum import StrEnum
from typing import Literal

import numpy as np

from alh.model.records import Role
from alh.model.verdict import Evidence, Finding, SentinelLevels, Signal, Verdict
from alh.report.bins import Bins, ChartSeries, middles, points_for
from alh.report.timeline import LATENCY_EDGES_S, Sums, Timeline

_EARLY_SHARE = 0.2


class Colour(StrEnum):
    MAIN = "#2563a8"
    SECOND = "#d98a1f"
    ALERT = "#c62f3e"
    MUTED = "#7b8594"


_LINE_COLOURS = (Colour.MAIN, Colour.SECOND, Colour.MUTED)


@dataclass(frozen=True)
class Line:
    label: str
    series: ChartSeries
    colour: Colour = Colour.MAIN
    style: Literal["solid", "dashed", "diamonds"] = "solid"


@dataclass(frozen=True)
class Panel:
    title: str
    lines: Sequence[Line]
    alerts: Sequence[Finding] = ()
    baseline: float | None = None
    baseline_label: str = "baseline"
    unit: str = ""  # "%" for shares, "s" and "B" with SI prefixes
    from_zero: bool = True


def type_panel(name: str, timeline: Timeline, verdict: Verdict) -> Panel | None:
    return _acceptance(name, (Sums.ACCEPTANCE, name), timeline.bins, _alerts(verdict, name))


def sentinel_panel(name: str, timeline: Timeline, verdict: Verdict) -> Panel | None:
    sentinels, twins = (_sweeps(timeline, name, role) for role in (Role.SENTINEL, Role.TWIN))
    if sentinels is None:
        return None
    lines = [
        Line("sentinels", sentinels),
        *([Line("fresh twins", twins, Colour.SECOND, "diamonds")] if twins else []),
    ]
    baseline = verdict.sentinels.get(name, SentinelLevels()).baseline
    return Panel(name, lines, _alerts(verdict, name), baseline, from_zero=False)


def overall_panels(timeline: Timeline, verdict: Verdict) -> list[Panel]:
    bins = timeline.bins

    def panel(
        title: str, unit: str, signals: Sequence[Signal], lines: dict[str, ChartSeries | None]
    ) -> Panel:
        drawn = [
            Line(label, series, colour, "solid" if colour is Colour.MAIN else "dashed")
            for (label, series), colour in zip(lines.items(), _LINE_COLOURS, strict=False)
            if series
        ]
        return Panel(title, drawn, [f for f in verdict.findings if f.signal in signals], unit=unit)

    def latency(table: Sums, scraped: Sums) -> dict[str, ChartSeries | None]:
        if table not in bins:
            return {"mean": bins.ratio(scraped, 1, 2)}
        return {"median": _quantile(bins, table, 0.5), "95th percentile": _quantile(bins, table, 0.95)}

    table = Sums.ACCEPTANCE if Sums.ACCEPTANCE in bins else Sums.SCRAPED_ACCEPTANCE
    acceptance = _acceptance("Acceptance length", table, bins, _alerts(verdict, None))
    hits = {
        "cached": bins.ratio(Sums.HITS, 1, 2, noisy=True) or bins.ratio(Sums.SCRAPED_HITS, 1, 2),
        "cacheable": bins.ratio(Sums.CACHEABLE, 1, 2, noisy=True),
        "sure to hit": bins.ratio(Sums.EXPECTED_HITS, 1, 2, noisy=True),
    }
    if Sums.HITS not in bins and Sums.CACHEABLE not in bins:
        hits = {"cached": hits["cached"], "from another tier": _if_any(bins, Sums.SCRAPED_EXTERNAL_HITS)}
    load = (
        _load(bins)
        if Sums.REQUESTS in bins
        else {
            "per engine": bins.ratio(Sums.SCRAPED_REQUESTS, 1, 2),
            "failed": _if_any(bins, Sums.SCRAPED_FAILURES),
        }
    )
    queue = (
        {"in flight": bins.ratio(Sums.IN_FLIGHT), "waiting, per engine": bins.ratio(Sums.SCRAPED_QUEUE, 2)}
        if Sums.IN_FLIGHT in bins
        else {"running": bins.ratio(Sums.SCRAPED_QUEUE), "waiting": bins.ratio(Sums.SCRAPED_QUEUE, 2)}
    )
    memory = {
        "all processes": bins.ratio(Sums.TREE_MEMORY) or bins.ratio(Sums.POD_MEMORY),
        "API process": bins.ratio(Sums.SCRAPED_MEMORY),
    }
    some_failed = Sums.SCRAPES in bins and np.not_equal(*bins.table(Sums.SCRAPES)).any()
    readings = {"succeeded": bins.ratio(Sums.SCRAPES) if some_failed else None}
    panels = [
        panel("Prefix-cache hit rate", "%", [Signal.CACHE_HIT_RATE], hits),
        panel("Requests per second", "", [Signal.ERRORS, Signal.AVAILABILITY], load),
        panel("Readings of /metrics", "%", [Signal.AVAILABILITY], readings),
        panel(
            "Time to first token", "s", [Signal.TIME_TO_FIRST_TOKEN], latency(Sums.TTFT, Sums.SCRAPED_TTFT)
        ),
        panel(
            "Time per output token",
            "s",
            [Signal.TIME_PER_OUTPUT_TOKEN],
            latency(Sums.TPOT, Sums.SCRAPED_TPOT),
        ),
        panel("Open requests", "", [Signal.STALL], queue),
        panel(
            "KV cache in use",
            "%",
            [Signal.PREEMPTIONS, Signal.KV_CACHE_USAGE],
            {"mean": bins.ratio(Sums.SCRAPED_KV_USAGE)},
        ),
        panel("Engine memory", "B", [Signal.MEMORY], memory),
    ]
    return [panel for panel in (acceptance, *panels) if panel and panel.lines]


def acceptance_by_position(bins: Bins) -> dict[str, list[float]]:
    """The share of steps that accepted each draft position, early and late in the traffic."""
    if Sums.POSITIONS not in bins:
        return {}
    table = bins.table(Sums.POSITIONS)
    requests = table[0]
    before = (np.cumsum(requests) - requests) / requests.sum()
    shares = {}
    for label, columns in (("first third", before < 1 / 3), ("last third", before >= 2 / 3)):
        at_least = np.cumsum(table[:0:-1, columns].sum(axis=1))[::-1]
        if len(at_least) > 1 and at_least[0]:
            shares[label] = (at_least[1:] / at_least[0]).tolist()
    return shares


def _alerts(verdict: Verdict, name: str | None) -> list[Finding]:
    return [f for f in verdict.findings if f.signal is Signal.ACCEPTANCE_LENGTH and f.prompt_type == name]


def _acceptance(title: str, table: Hashable, bins: Bins, alerts: list[Finding]) -> Panel | None:
    series = bins.ratio(table, 1, 2, noisy=table is not Sums.SCRAPED_ACCEPTANCE)
    if series is None:
        return None
    lines = [Line("traffic", series)]
    # An alert's baseline may be that of other prompts than this line's: of sentinels, or of a group of types.
    for alert in alerts:
        of_type = alert.prompt_type is not None and alert.evidence in (
            Evidence.TRAFFIC,
            Evidence.BASELINE_RUN,
        )
        if alert.baseline and of_type:
            return Panel(title, lines, alerts, alert.baseline, from_zero=False)
    _, yielded, steps = np.cumsum(bins.table(table), axis=1)
    early = int(np.argmax(steps >= _EARLY_SHARE * steps[-1]))
    return Panel(title, lines, alerts, yielded[early] / steps[early], "early level", from_zero=False)


def _sweeps(timeline: Timeline, name: str, role: Role) -> ChartSeries | None:
    """Whole rounds only: the prompts differ in AL, so a round that lacks one would look like a change."""
    prompts = max(
        (len(s.prompts) for s in timeline.sweeps.get((name, Role.SENTINEL), {}).values()), default=0
    )
    points = sorted(
        (sweep.time_s, 1 + sweep.accepted / sweep.steps)
        for sweep in timeline.sweeps.get((name, role), {}).values()
        if len(sweep.prompts) == prompts and np.isfinite(sweep.accepted)
    )
    return ChartSeries(*np.array(points).T) if points else None


def _quantile(bins: Bins, table: Sums, share: float) -> ChartSeries:
    edges_s, counts = bins.pooled(table, points_for(bins.table(table).sum()))
    below = np.cumsum(counts, axis=0)
    values = middles(LATENCY_EDGES_S)[np.argmax(below >= share * below[-1], axis=0)]
    return ChartSeries(middles(edges_s), np.where(below[-1] > 0, values, np.nan))


def _if_any(bins: Bins, table: Sums) -> ChartSeries | None:
    """Its ratio, unless that is zero throughout."""
    return bins.ratio(table, 1, 2) if table in bins and bins.table(table)[1].any() else None


def _load(bins: Bins) -> dict[str, ChartSeries | None]:
    def rate(table: Sums, row: int) -> ChartSeries | None:
        if table not in bins or not bins.table(table)[row].any():
            return None
        edges_s, counts = bins.pooled(table, points_for(bins.table(table)[0].sum()))
        return ChartSeries(middles(edges_s), counts[row] / np.diff(edges_s))

    return {
        "sent": rate(Sums.REQUESTS, 0),
        "failed": rate(Sums.REQUESTS, 1),
        "not sent": rate(Sums.UNSENT, 0),
    }
