"""Measures the detector's false alarms and delay beside two simpler rules, on simulated twelve-hour runs,
and then on shorter runs of messy traffic.

Prints Markdown tables, and exits 1 if a target is missed.
"""

import argparse
import math
import os
import sys
from collections.abc import Iterable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, replace
from multiprocessing import get_context
from statistics import fmean, median

import numpy as np

from alh.analysis.windows.table import number
from alh.model.batch import Floats
from alh.model.verdict import Finding, Outcome, Shape, Signal
from benchmarks.detector_mess import MESSES, Mess, hot_types_lose
from benchmarks.detector_rivals import Windows
from benchmarks.detector_traffic import EPOCH, HOUR, Simulation, judge, ramp, wandering

FALSE_ALARM_SHARE = 0.02  # of whole runs; the detector is designed for half of that
HEALTHY_ALERT_SHARE = 0.01
COMPLETE_SHARE = PASS_SHARE = CAUGHT_SHARE = 0.9
MESSY_RUNS = 3  # healthy ones, for each run of another case
PLANTED_LOSS = 0.1
ALH, THRESHOLD = "alh", "5% rule"
RULES = (ALH, THRESHOLD, "Mann-Kendall", "with Bonferroni")


@dataclass(frozen=True, kw_only=True)
class Fault:
    types: int | None  # how many of the busiest are affected; None for the whole engine
    within_min: float  # the target for the median delay
    within_share_of_threshold_rule: float = math.inf
    signal: Signal = Signal.ACCEPTANCE_LENGTH
    shape: Shape = Shape.DRIFT
    onset_h: float = 0.0


CASES: dict[str, tuple[Simulation, Fault | None]] = {
    "Nothing changes": (Simulation(), None),
    "4% dip at peak load": (Simulation(acceptance=lambda a: 1 - 0.04 * a.load), None),
    "Load climbs for 6 h, past a knee": (
        Simulation(
            load_cycle_h=12, acceptance=lambda a: 1 - 0.08 * a.load**6, step_time=lambda a: 1 + a.load**6
        ),
        None,
    ),
    "The mix of prompts moves": (Simulation(drifting_mix=True), None),
    "Types wander by 0.5% over 15 min": (Simulation(acceptance=wandering(0.005, 900)), None),
    "Types wander by 1% over 30 min": (Simulation(acceptance=wandering(0.01, 1800)), None),
    "3 types lose 1.5% an hour": (
        Simulation(acceptance=ramp(3, 0.015)),
        Fault(types=3, within_min=130, within_share_of_threshold_rule=0.5),
    ),
    "5 types lose 5% an hour": (Simulation(acceptance=ramp(5, 0.05)), Fault(types=5, within_min=70)),
    "3 types lose 2% an hour, from hour 6": (
        Simulation(acceptance=ramp(3, 0.02, from_h=6)),
        Fault(types=3, within_min=90, onset_h=6),
    ),
    "1 type falls to 1.0": (
        Simulation(acceptance=lambda a: 1.0 - (a.kind == 0) * (a.hours > 5)),
        Fault(types=1, within_min=2, shape=Shape.STEP, onset_h=5),
    ),
    "Prefix hits stop": (
        Simulation(hit_chance=lambda a: np.where(a.hours < 4, 1.0, 0.0)),
        Fault(types=None, within_min=3, signal=Signal.CACHE_HIT_RATE, shape=Shape.STEP, onset_h=4),
    ),
    "Steps slow by 2.5% an hour": (
        Simulation(step_time=lambda a: 1 + 0.025 * a.hours),
        Fault(types=None, within_min=300, signal=Signal.TIME_PER_OUTPUT_TOKEN),
    ),
}


@dataclass(frozen=True)
class Score:
    """Of one rule on one run."""

    false_alarm: bool
    delay_min: float = math.inf
    named_min: float = math.inf  # until every affected type is named with the right shape; alh only
    passed: bool = False  # alh only


def score_findings(findings: list[Finding], fault: Fault | None) -> Score:
    if fault is None:
        return Score(bool(findings))
    affected = {f"type-{rank:02}" for rank in range(fault.types or 0)}
    delays = {
        (f.prompt_type, f.shape): (f.alerted_at_s - fault.onset_h * HOUR) / 60
        for f in findings
        if f.signal is fault.signal
        and f.alerted_at_s >= fault.onset_h * HOUR
        and (fault.types is None or f.prompt_type in affected | {None})
    }
    if affected:
        named_min = max(delays.get((name, fault.shape), math.inf) for name in affected)
    else:
        named_min = min((d for (_, shape), d in delays.items() if shape is fault.shape), default=math.inf)
    return Score(len(delays) < len(findings), min(delays.values(), default=math.inf), named_min)


def score_rival(alerts_s: Floats, fault: Fault | None) -> Score:
    """`alerts_s` is by type, the busiest first."""
    if fault is None or fault.types is None:
        return Score(bool(np.isfinite(alerts_s).any()))
    delays_s = alerts_s[: fault.types] - fault.onset_h * HOUR
    false_alarm = np.isfinite(alerts_s[fault.types :]).any() or (delays_s <= 0).any()
    return Score(bool(false_alarm), float(delays_s[delays_s > 0].min(initial=math.inf)) / 60)


def score_run(case: str, seed: int) -> dict[str, Score]:
    simulation, fault = CASES[case]
    columns = simulation.columns(seed)
    names, codes = number(columns["prompt_type"].tolist())
    ranks = np.argsort(np.argsort(names))[codes]
    windows = Windows(columns["timestamp"] - EPOCH, ranks, columns["spec_steps"], columns["accepted_tokens"])
    rivals = windows.threshold_rule(), windows.mann_kendall(0.05), windows.mann_kendall(0.05 / len(names))
    verdict = judge(columns)
    own = replace(score_findings(verdict.findings, fault), passed=verdict.verdict is Outcome.PASS)
    return dict(zip(RULES, [own, *(score_rival(r, fault) for r in rivals)], strict=True))


def can_plant(case: str) -> bool:
    mess = MESSES[case]
    return isinstance(mess, Mess) and mess.rate >= 1


def score_healthy_mess(case: str, seed: int) -> Score:
    verdict = MESSES[case].verdict(seed)
    return Score(bool(verdict.findings), passed=verdict.verdict is Outcome.PASS)


def score_planted_loss(case: str, seed: int) -> Score:
    """The hot types lose a tenth of their acceptance length, halfway through."""
    mess = MESSES[case]
    onset_h = mess.hours / 2
    verdict = replace(mess, acceptance=hot_types_lose(PLANTED_LOSS, onset_h)).verdict(seed)
    return score_findings(verdict.findings, Fault(types=None, within_min=math.inf, onset_h=onset_h))


def report_messes(
    healthy: dict[str, list[Score]], planted: dict[str, list[Score]], tidy: list[Score]
) -> list[str]:
    """As `report`. The `tidy` healthy runs count in the totals."""
    _print_head("Messy traffic", "Healthy: alerts", "Healthy: passes", "10% loss: caught", "Median minutes")
    for case, runs in healthy.items():
        delays = [run.delay_min for run in planted.get(case, [])]
        loss = (_count(map(math.isfinite, delays)), _minutes(median(delays))) if delays else ("", "")
        _print_row(case, _count(run.false_alarm for run in runs), _count(run.passed for run in runs), *loss)
    runs = tidy + [run for runs in healthy.values() for run in runs]
    alerts, passes = [run.false_alarm for run in runs], [run.passed for run in runs]
    caught = [math.isfinite(run.delay_min) for runs in planted.values() for run in runs]
    print(
        f"\nHealthy runs: {_count(alerts)} alerted, {_count(passes)} passed. Losses caught: {_count(caught)}."
    )
    targets = {
        f"over {HEALTHY_ALERT_SHARE:.0%} of the healthy runs alerted": fmean(alerts) <= HEALTHY_ALERT_SHARE,
        f"under {PASS_SHARE:.0%} of the healthy runs passed": fmean(passes) >= PASS_SHARE,
        f"under {CAUGHT_SHARE:.0%} of the planted losses were caught": fmean(caught) >= CAUGHT_SHARE,
    }
    return [missed for missed, is_met in targets.items() if not is_met]


def report(results: dict[str, list[dict[str, Score]]]) -> list[str]:
    """Prints the tables, and returns the targets that were missed."""
    missed = []
    _print_head("Healthy runs with a false alarm", *RULES)
    for case, runs in results.items():
        if CASES[case][1] is None:
            _print_row(
                case, *(f"{sum(run[rule].false_alarm for run in runs)} of {len(runs)}" for rule in RULES)
            )
    _print_head("Median minutes to alert", *RULES, "alh names every type")
    for case, runs in results.items():
        if fault := CASES[case][1]:
            delays = {rule: median(run[rule].delay_min for run in runs) for rule in RULES}
            named = [run[ALH].named_min for run in runs]
            complete = sum(map(math.isfinite, named))
            _print_row(
                case,
                *map(_minutes, delays.values()),
                f"{_minutes(median(named))} ({complete} of {len(runs)})",
            )
            target_min = min(fault.within_min, fault.within_share_of_threshold_rule * delays[THRESHOLD])
            if delays[ALH] > target_min:
                missed.append(f"{case}: {delays[ALH]:.1f} minutes, against a target of {target_min:.1f}")
            if complete < max(1, int(COMPLETE_SHARE * len(runs))):
                missed.append(f"{case}: every type named with the right shape in only {complete} runs")
    alarms = [run[ALH].false_alarm for runs in results.values() for run in runs]
    print(f"\nalh raised a false alarm in {sum(alarms)} of {len(alarms)} runs, those with a fault included.")
    if sum(alarms) > math.ceil(FALSE_ALARM_SHARE * len(alarms)):
        missed.append(f"false alarms in more than {FALSE_ALARM_SHARE:.0%} of the runs")
    return missed


def _count(outcomes: Iterable[bool]) -> str:
    outcomes = list(outcomes)
    return f"{sum(outcomes)} of {len(outcomes)}"


def _minutes(delay_min: float) -> str:
    return f"{delay_min:.{int(delay_min < 10)}f}" if math.isfinite(delay_min) else "never"


def _print_row(*cells: str) -> None:
    print(f"| {' | '.join(cells)} |")


def _print_head(*titles: str) -> None:
    print()
    _print_row(*titles)
    _print_row(*["---"] * len(titles))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=10, help="of each case (default: %(default)s)")
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--jobs", type=int, default=os.cpu_count(), help="processes (default: one a core)")
    args = parser.parse_args()
    if args.runs < 1 or args.jobs < 1 or args.first_seed < 0:
        parser.error("--runs and --jobs must be at least 1, and --first-seed at least 0")
    os.environ["OPENBLAS_NUM_THREADS"] = "1"  # for the workers, which already fill the cores
    results, healthy, planted = {}, {}, {}
    with ProcessPoolExecutor(args.jobs, get_context("spawn")) as pool:
        for index, case in enumerate(CASES):
            print(f"{case}...", file=sys.stderr)
            # Cases share no seed, or one unlucky draw would count as several false alarms.
            seeds = [(args.first_seed + run) * len(CASES) + index for run in range(args.runs)]
            results[case] = list(pool.map(score_run, [case] * args.runs, seeds))
        for index, case in enumerate(MESSES):
            print(f"{case}...", file=sys.stderr)
            runs = range(MESSY_RUNS * args.first_seed, MESSY_RUNS * (args.first_seed + args.runs))
            seeds = [run * len(MESSES) + index for run in runs]
            healthy[case] = list(pool.map(score_healthy_mess, [case] * len(seeds), seeds))
            if can_plant(case):
                planted[case] = list(pool.map(score_planted_loss, [case] * args.runs, seeds))
    tidy = [run[ALH] for case, runs in results.items() if CASES[case][1] is None for run in runs]
    missed = report(results) + report_messes(healthy, planted, tidy)
    for target in missed:
        print(f"MISSED: {target}")
    return int(bool(missed))


if __name__ == "__main__":
    sys.exit(main())
