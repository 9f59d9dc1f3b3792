"""What a comparison shows, as the JSON that `compare --json` prints."""

from collections.abc import Iterator, Sequence

from msgspec import Struct

from alh.analysis.coverage import checked, unchecked
from alh.analysis.wording import some_of
from alh.experiments.bench import Ending
from alh.experiments.compare.differences import (
    LEAST_PAIRS,
    Difference,
    Judgement,
    counts_alike,
    differences,
    paired,
)
from alh.experiments.measured import Measured, total
from alh.model.performance import Performance
from alh.model.policy import Policy
from alh.model.verdict import Coverage, Evidence, Finding, Outcome, RequestCounts, Shape, Signal, Verdict


class ArmAtLoad(Struct, frozen=True, kw_only=True):
    name: str
    load: str
    run: str  # its folder
    requests: RequestCounts
    performance: Performance | None
    acceptance_length: float | None
    cache_hit_rate: float | None
    missed_slos: str | None
    reference: str | None = None  # the arm that `differences` are from; None for that arm itself
    differences: list[Difference] = []
    notes: list[str] = []

    def overall(self, figure: str) -> Difference | None:
        return next((d for d in self.differences if d.figure == figure and d.prompt_type is None), None)


class Comparison(Verdict, frozen=True, kw_only=True):
    """Each arm has its own `performance`."""

    arms: list[ArmAtLoad]
    seed: int


def compare_at(
    load: str, names: Sequence[str], runs: Sequence[Measured], policy: Policy, blocks: int, alpha: float
) -> list[ArmAtLoad]:
    """Each run against the first."""
    arms = []
    for name, run in zip(names, runs, strict=True):
        a, b = paired(runs[0].requests, run.requests)
        is_later, notes = run is not runs[0], []
        if is_later and runs[0].acceptance_length and not run.acceptance_length:
            notes.append(f"`{name}` has no counts of speculation, so its acceptance length is not compared.")
        if not counts_alike(a, b):
            notes.append(f"Acceptance length is not compared for `{name}`: only one side's counts are exact.")
        arms.append(
            ArmAtLoad(
                name=name,
                load=load,
                run=str(run.path),
                requests=run.verdict.requests,
                performance=run.verdict.performance,
                acceptance_length=run.acceptance_length,
                cache_hit_rate=run.cache_hit_rate,
                missed_slos=next((f.message for f in run.verdict.findings if f.signal is Signal.SLO), None),
                reference=names[0] if is_later else None,
                differences=differences(a, b, policy, blocks, alpha / (len(runs) - 1)) if is_later else [],
                notes=notes,
            )
        )
    return arms


def is_decided(arm: ArmAtLoad, policy: Policy) -> bool:
    """Whether more requests would leave its outcome as it is."""
    judgements = {d.judgement for d in arm.differences if _gates(d, policy) and d.prompt_type is None}
    return arm.reference is None or Judgement.WORSE in judgements or Judgement.UNCLEAR not in judgements


def conclude(
    arms: list[ArmAtLoad], policy: Policy, seed: int, notes: list[str], ending: Ending | None
) -> Comparison:
    later = [arm for arm in arms if arm.reference is not None]
    has_loads = len({arm.load for arm in arms}) > 1
    findings: list[Finding] = []
    coverage: list[Coverage] = []
    notes = [*notes, *(note for arm in arms for note in arm.notes)]
    for arm in later:
        who = f"`{arm.name}`" + (f" at {arm.load}" if has_loads else "")
        for each in arm.differences:
            if each.judgement is Judgement.WORSE and _gates(each, policy):
                findings.append(_finding(arm, each.signal, f"{who}: {_sentence(each)}.", each))
            elif each.judgement is Judgement.WORSE and each.prompt_type is None:
                notes.append(f"Warning only ({each.signal}): {who}: {_sentence(each)}.")
        reference = next(each for each in arms if each.load == arm.load)
        if arm.missed_slos and not reference.missed_slos:
            findings.append(_finding(arm, Signal.SLO, f"{who}: {arm.missed_slos}", None))
        coverage += _coverage(arm, who, policy)
    notes += [f"`{arm.name}` at {arm.load}: {arm.missed_slos}" for arm in arms if arm.missed_slos]
    findings.sort(key=lambda finding: finding.prompt_type is not None)
    gaps = [entry.detail for entry in coverage if entry.state == "unchecked"]
    sentences = list(_where_it_pays(later))
    if findings:
        worse = some_of(list(dict.fromkeys(f"`{finding.source}`" for finding in findings)))
        outcome, opening = Outcome.REGRESSION, f"Worse than `{arms[0].name}`: {worse}. {findings[0].message}"
    elif gaps:
        outcome, opening = Outcome.INCONCLUSIVE, gaps[0]
    else:
        warned = ", but for what only warns" if any(note.startswith("Warning only") for note in notes) else ""
        outcome, opening = Outcome.PASS, f"No arm is worse than `{arms[0].name}`{warned}." if arms else ""
    if ending:
        outcome = Outcome.REGRESSION if findings else ending.outcome
        opening = f"{ending.message} {opening if findings else ''}".strip()
    return Comparison(
        verdict=outcome,
        summary=" ".join([opening, *sentences]),
        requests=total([arm.requests for arm in arms]),
        types={},
        findings=findings,
        notes=list(dict.fromkeys(notes)),
        coverage=coverage,
        arms=arms,
        seed=seed,
    )


def change_text(difference: Difference) -> str:
    """Such as `+21.0% (+19.2% to +22.8%)`. A change of a share is in points."""
    unit = "%" if difference.is_relative else " pt"
    change, low, high = (f"{100 * each:+.1f}" for each in (difference.change, *difference.interval))
    return f"{change}{unit} ({low} to {high})"


def _sentence(difference: Difference) -> str:
    where = "" if difference.prompt_type is None else f" on {difference.prompt_type}"
    return f"{difference.figure.replace('_', ' ')}{where} changed by {change_text(difference)}"


def _gates(difference: Difference, policy: Policy) -> bool:
    return difference.signal not in policy.warn_only


def _finding(arm: ArmAtLoad, signal: Signal, message: str, difference: Difference | None) -> Finding:
    return Finding(
        signal=signal,
        prompt_type=difference.prompt_type if difference else None,
        shape=Shape.LEVEL,
        alerted_at_s=0,
        baseline=difference.reference if difference else None,
        current=difference.value if difference else None,
        message=message,
        evidence=Evidence.BASELINE_RUN,
        source=arm.name,
    )


def _coverage(arm: ArmAtLoad, who: str, policy: Policy) -> Iterator[Coverage]:
    if not arm.overall("latency"):
        detail = (
            f"{who} and `{arm.reference}` did not both answer {LEAST_PAIRS} of the same prompts, which a comparison "
            "needs. See why requests failed, or run for longer."
        )
        yield unchecked(Signal.TIME_PER_OUTPUT_TOKEN, detail, source=arm.name)
    for each in arm.differences:
        if each.prompt_type is None and each.judgement is not Judgement.UNCLEAR:
            yield checked(each.signal, f"{who}: {_sentence(each)}.", source=arm.name)
        elif each.prompt_type is None and _gates(each, policy):
            detail = f"{who}: {_sentence(each)}, which is too noisy to judge. Run for longer."
            yield unchecked(each.signal, detail, source=arm.name)


def _where_it_pays(later: Sequence[ArmAtLoad]) -> Iterator[str]:
    """A sentence for each arm, by the latency of whole requests."""
    for name in dict.fromkeys(arm.name for arm in later):
        loads: dict[str, list[str]] = {"pays": [], "makes no clear difference": [], "costs": []}
        for arm in later:
            if arm.name == name and (latency := arm.overall("latency")):
                low, high = latency.interval
                effect = "pays" if high < 0 else "costs" if low > 0 else "makes no clear difference"
                loads[effect].append(f"{arm.load} (latency {latency.change:+.1%})")
        if parts := [f"{effect} at {' and '.join(where)}" for effect, where in loads.items() if where]:
            yield f"`{name}` {'; it '.join(parts)}."
