"""A comparison's tables and plots."""

from collections.abc import Sequence

from alh.durations import format_latency
from alh.experiments.compare.differences import Difference, Judgement
from alh.experiments.compare.result import ArmAtLoad, Comparison, change_text
from alh.model.performance import Timing
from alh.model.verdict import Signal
from alh.report.page import Curve, Page, Plot, Sheet
from alh.report.wording import figure, percentile, rate


def page_of(comparison: Comparison) -> Page:
    arms = comparison.arms
    sheets, details = [Sheet("Arms", list(map(_arm_row, arms)))], []
    for arm in arms:
        title = f"{arm.name} against {arm.reference}, at {arm.load}"
        # A type that stands out is shown with the whole, where it cannot be missed.
        shown = [d for d in arm.differences if d.prompt_type is None or _stands_out(arm, d)]
        sheets.append(Sheet(title, list(map(_difference_row, shown))))
        by_type = [_difference_row(each) for each in arm.differences if each.prompt_type is not None]
        details.append(Sheet(f"{title}, by prompt type", by_type, is_detail=True))
    timings = (Timing.LATENCY, Timing.TTFT, Timing.TIME_PER_OUTPUT_TOKEN)
    plots = [_plot(timing, arms) for timing in timings] if len({arm.load for arm in arms}) > 1 else []
    return Page("compare", comparison, sheets + details, plots, comparison.notes)


def _stands_out(arm: ArmAtLoad, difference: Difference) -> bool:
    overall = arm.overall(difference.figure)
    return difference.judgement is Judgement.WORSE and not (overall and overall.judgement is Judgement.WORSE)


def _arm_row(arm: ArmAtLoad) -> dict[str, str]:
    performance = arm.performance
    return {
        "arm": arm.name,
        "load": arm.load.replace(" requests/s", "/s"),
        "served /s": rate(performance.requests_per_s if performance else None),
        "goodput /s": rate(performance.goodput_rps if performance else None),
        "TTFT p50": percentile(performance, Timing.TTFT, "p50"),
        "TPOT p50": percentile(performance, Timing.TIME_PER_OUTPUT_TOKEN, "p50"),
        "latency p99": percentile(performance, Timing.LATENCY, "p99"),
        "AL": figure(arm.acceptance_length),
        "hit rate": figure(arm.cache_hit_rate, ".0%"),
    }


def _difference_row(difference: Difference) -> dict[str, str]:
    def level(value: float) -> str:
        if difference.signal is Signal.ACCEPTANCE_LENGTH:
            return figure(value)
        return format_latency(value) if difference.is_relative else figure(value, ".1%")

    return {
        "figure": difference.figure.replace("_", " "),
        "type": difference.prompt_type or "-",
        "from": level(difference.reference),
        "to": level(difference.value),
        "change (95% interval)": change_text(difference),
        "is": difference.judgement,
    }


def _plot(timing: Timing, arms: Sequence[ArmAtLoad]) -> Plot:
    points: dict[str, list[tuple[float, float]]] = {arm.name: [] for arm in arms}
    for arm in arms:
        if arm.performance and arm.performance.requests_per_s and (times := arm.performance.of(timing)):
            points[arm.name].append((arm.performance.requests_per_s, times.p50))
    return Plot(f"Median {timing.label}", "s", [Curve(name, each) for name, each in points.items()])
