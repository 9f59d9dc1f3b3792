"""What a sweep's steps show together, as the JSON that `sweep --json` prints and as a page."""

from collections.abc import Sequence

from alh.experiments.bench import Ending
from alh.experiments.measured import total
from alh.experiments.sweep.step import Step
from alh.model.performance import Timing
from alh.model.verdict import Finding, Outcome, Shape, Signal, Verdict
from alh.report.page import Curve, Page, Plot, Sheet
from alh.report.wording import figure, percentile, rate


class Sweep(Verdict, frozen=True, kw_only=True):
    """`performance`, `types` and `coverage` are those of the step that gave the capacity."""

    capacity_rps: float | None  # the highest load that met the SLOs
    steps: list[Step]
    scouts: list[Step]  # the search's short closed loops, too short to be held to a percentile
    slos: list[str]
    seed: int


def best_step(steps: Sequence[Step]) -> Step | None:
    return max((step for step in steps if step.meets_slos), key=_load_rps, default=None)


def conclude(
    steps: list[Step],
    scouts: list[Step],
    at_best: Verdict | None,
    slos: list[str],
    seed: int,
    notes: list[str],
    ending: Ending | None,
) -> Sweep:
    best = best_step(steps)
    outcome, summary = ending or _what_was_found(steps, scouts, " and ".join(slos))
    if ending and best:
        summary += f" Until then, the highest load that was met was {rate(_load_rps(best))} requests/s."
    findings = []
    if outcome is Outcome.REGRESSION:
        signal = Signal.AVAILABILITY if ending else Signal.SLO
        findings.append(
            Finding(
                signal=signal,
                prompt_type=None,
                shape=Shape.LEVEL,
                alerted_at_s=0,
                baseline=None,
                current=None,
                message=summary,
            )
        )
    return Sweep(
        verdict=outcome,
        summary=summary,
        requests=total([step.requests for step in (*scouts, *steps)]),
        types=at_best.types if at_best else {},
        findings=findings,
        notes=notes,
        coverage=[entry for entry in at_best.coverage if entry.signal is Signal.SLO] if at_best else [],
        performance=best.performance if best else None,
        capacity_rps=_load_rps(best) if best else None,
        steps=steps,
        scouts=scouts,
        slos=slos,
        seed=seed,
    )


def _load_rps(step: Step) -> float:
    return step.rate_rps or step.served_rps


def _what_was_found(steps: Sequence[Step], scouts: Sequence[Step], slos: str) -> tuple[Outcome, str]:
    def size(step: Step) -> float:
        return step.rate_rps or step.clients or 0

    if (best := best_step(steps)) is None:
        lightest = min(steps, key=size)
        if lightest.client_limit or not lightest.requests.ok:
            why = lightest.client_limit or lightest.problems[0]
            return Outcome.INCONCLUSIVE, f"No capacity was found, even at {lightest.load}. {why}"
        failed = f"No load meets {slos}" if slos else "The server kept up with no load"
        return Outcome.REGRESSION, f"{failed}, not even {lightest.load}: {' '.join(lightest.problems)}"
    found = f"{rate(_load_rps(best))} requests/s" + (f", at {best.load}" if best.clients else "")
    found += f", within {slos}" if slos else ""
    above = min((step for step in steps if size(step) > size(best)), key=size, default=None)
    if held_back := next(
        (s for s in (best, above or (scouts[-1] if scouts else None)) if s and s.client_limit), None
    ):
        return (
            Outcome.PASS,
            f"The capacity is at least {found}. At {held_back.load}, {held_back.client_limit}",
        )
    if above:
        why = " ".join(above.problems) or "It served no more."
        return Outcome.PASS, f"The capacity is {found}. At {above.load}: {why}"
    if scouts:
        most = rate(max(scout.served_rps for scout in scouts))
        return (
            Outcome.PASS,
            f"The capacity is {found}. However many clients waited, it served at most {most}.",
        )
    return Outcome.PASS, f"The capacity is at least {found}, the highest load that was tried."


def page_of(sweep: Sweep) -> Page:
    steps = sorted(sweep.steps, key=lambda step: step.rate_rps or step.clients or 0)
    sheets = [
        _sheet("Steps", steps, is_judged=True),
        _sheet("Closed loops that found the most it serves", sweep.scouts),
    ]
    remarks = [
        f"At {step.load}: {' '.join(filter(None, [step.client_limit, *step.problems]))}"
        for step in steps
        if not step.meets_slos or step.client_limit
    ]
    timings = (Timing.LATENCY, Timing.TTFT, Timing.TIME_PER_OUTPUT_TOKEN, Timing.CHUNK_GAP)
    plots = [_latency_plot(timing, steps, sweep) for timing in timings]
    for title, unit, name in (
        ("Acceptance length", "", "acceptance_length"),
        ("Hit rate", "%", "cache_hit_rate"),
    ):
        curves = [
            Curve(
                label,
                [(s.served_rps, value) for s in some if (value := getattr(s, name)) is not None],
                is_faint,
            )
            for label, some, is_faint in (("steps", steps, False), ("closed loops", sweep.scouts, True))
        ]
        plots.append(Plot(title, unit, curves, sweep.capacity_rps))
    return Page("sweep", sweep, sheets, plots, [*remarks, *sweep.notes])


def _sheet(title: str, steps: Sequence[Step], is_judged: bool = False) -> Sheet:
    rows = []
    for step in steps:
        performance = step.performance
        row = {
            "load": step.load.replace(" requests/s", "/s"),
            "served /s": rate(step.served_rps),
            "goodput /s": rate(performance.goodput_rps if performance else None),
            "TTFT p50": percentile(performance, Timing.TTFT, "p50"),
            "TTFT p99": percentile(performance, Timing.TTFT, "p99"),
            "TPOT p50": percentile(performance, Timing.TIME_PER_OUTPUT_TOKEN, "p50"),
            "latency p99": percentile(performance, Timing.LATENCY, "p99"),
            "AL": figure(step.acceptance_length),
            "hit rate": figure(step.cache_hit_rate, ".0%"),
        }
        met = "yes" if step.meets_slos else "alh" if step.client_limit else "no"
        rows.append(row | {"met": met} if is_judged else row)
    return Sheet(title, rows)


def _latency_plot(timing: Timing, steps: Sequence[Step], sweep: Sweep) -> Plot:
    def points(some: Sequence[Step], statistic: str) -> list[tuple[float, float]]:
        timed = ((step, step.performance and step.performance.of(timing)) for step in some)
        return [(step.served_rps, getattr(times, statistic)) for step, times in timed if times]

    curves = [
        Curve("p50", points(steps, "p50")),
        Curve("p99", points(steps, "p99")),
        Curve("p50 in closed loops", points(sweep.scouts, "p50"), is_faint=True),
    ]
    return Plot(timing.label.capitalize(), "s", curves, sweep.capacity_rps)
