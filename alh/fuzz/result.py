"""From hunts to a verdict, by the same fold as a soak's. These types are the JSON of `fuzz --json`."""

from collections.abc import Iterator, Sequence

from msgspec import Struct

from alh.analysis.coverage import checked, fold, gaps, not_applicable, unchecked
from alh.fuzz import oracles
from alh.fuzz.bench import Bench
from alh.fuzz.confirm import Fault
from alh.fuzz.hunt import Hunt
from alh.fuzz.write_up import headline, recurrence
from alh.model.verdict import Coverage, Evidence, Finding, Outcome, RequestCounts, Shape, Signal, Verdict

SIGNALS = {
    oracles.TEXT: Signal.OUTPUT,
    oracles.STEPS: Signal.ACCEPTANCE_LENGTH,
    oracles.HITS: Signal.CACHE_HIT_RATE,
    oracles.USAGE: Signal.OUTPUT,
    oracles.FORM: Signal.ERRORS,
    oracles.ERRORS: Signal.ERRORS,
    oracles.BLOCKS: Signal.KV_CACHE_USAGE,
    oracles.LIVENESS: Signal.STALL,
}
_LEAST_ANSWERS = 50
_QUOTED_CHARACTERS = 160


class ConfigResult(Struct, frozen=True, kw_only=True):
    name: str
    verdict: Outcome
    requests: int = 0
    traffic_s: float = 0.0
    oracle: str | None = None
    shrunk_to: int | None = None  # requests
    report: str | None = None  # its path. Configurations that met the same fault share one


class FuzzVerdict(Verdict, frozen=True, kw_only=True):
    configs: list[ConfigResult]


def finding_of(fault: Fault, traffic_s: float, source: str | None) -> Finding:
    violation = fault.violation
    expected, got = (text[:_QUOTED_CHARACTERS] for text in (violation.expected, violation.got))
    return Finding(
        signal=SIGNALS[violation.oracle],
        prompt_type=None,
        shape=Shape.STEP,
        alerted_at_s=traffic_s,
        baseline=None,
        current=None,
        message=f"{headline(fault)}: expected {expected}, and got {got}. {recurrence(fault)}",
        evidence=Evidence.PROBE,
        source=source,
    )


def coverage_of(hunt: Hunt, bench: Bench, source: str | None) -> Iterator[Coverage]:
    judged = hunt.player.judged
    for oracle, signal in SIGNALS.items():
        trusted = judged[oracle] - (0 if bench.subject.is_canary else hunt.own_misses[oracle])
        if reason := bench.inapplicable.get(oracle):
            yield not_applicable(signal, f"The {oracle} oracle did not apply: {reason}.", source=source)
        elif strays := hunt.strays[oracle]:
            detail = f"The {oracle} oracle failed {strays} times, and not in a replay. Fuzz for longer."
            yield unchecked(signal, detail, source=source)
        elif oracle == oracles.TEXT and not bench.subject.is_canary and 2 * trusted < judged[oracle]:
            detail = "The text oracle did not apply: the model does not carry on a list that repeats."
            yield not_applicable(signal, detail, source=source)
        elif trusted > 0:
            yield checked(signal, f"The {oracle} oracle judged {trusted:,} requests.", source=source)
        elif oracle == oracles.HITS and hunt.sent >= _LEAST_ANSWERS:
            detail = "The hits oracle did not apply: the cache is too small to be sure of any hit."
            yield not_applicable(signal, detail, source=source)
        elif not hunt.fault:
            detail = f"The {oracle} oracle judged no request. Fuzz for longer, on a server that has no other client."
            yield unchecked(signal, detail, source=source)
    if judged[oracles.FORM] < _LEAST_ANSWERS and not hunt.fault:
        detail = (
            f"A pass takes {_LEAST_ANSWERS} answers, and there were {judged[oracles.FORM]}. Fuzz for longer."
        )
        yield unchecked(Signal.AVAILABILITY, detail, source=source)
    for feature, reason in hunt.left_out.items():
        yield not_applicable(Signal.OUTPUT, f"The feature {feature} was left out: {reason}.", source=source)


def conclude(
    configs: list[ConfigResult],
    findings: list[Finding],
    coverage: list[Coverage],
    notes: Sequence[str],
    failed: int,
) -> FuzzVerdict:
    outcome, sent = fold(findings, coverage), sum(config.requests for config in configs)
    reports = list(dict.fromkeys(config.report for config in configs if config.report))
    if findings:
        summary = f"A fault was found; see {', '.join(reports)}." if reports else findings[0].message
    elif outcome is Outcome.PASS:
        summary = f"No fault in {sent:,} fuzzed requests."
    else:
        summary = gaps(coverage)[0].detail
    return FuzzVerdict(
        verdict=outcome,
        summary=summary,
        requests=RequestCounts(sent=sent, ok=sent - failed, failed=failed),
        types={},
        findings=findings,
        notes=list(dict.fromkeys(notes)),
        coverage=coverage,
        configs=configs,
    )
