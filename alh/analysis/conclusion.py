"""From finished checks to the verdict. Its summary claims nothing that the coverage does not hold."""

import math
from collections.abc import Iterator, Sequence

import numpy as np
from msgspec.structs import replace

from alh.analysis.checks import Checks
from alh.analysis.coverage import fold, gaps, unchecked
from alh.analysis.run import Run
from alh.analysis.windows.table import MAX_KEYS
from alh.analysis.windows.tally import Sum, Tally
from alh.analysis.wording import some_of
from alh.model.counters import Rises
from alh.model.verdict import (
    Coverage,
    CoverageState,
    EngineSummary,
    Finding,
    Outcome,
    RequestCounts,
    Signal,
    TypeSummary,
    Verdict,
)

# How far counters may be from the responses, beyond chance and the requests that are in flight.
_LEAST_REQUESTS = 100
_HIT_RATE_MARGIN = 0.1
_LENGTH_MARGIN = 0.15  # the counters hold the sentinels too
_WHY = "Either other clients share the server, or its counters are wrong; alh goes by the responses."
_BY_SUBJECT = (Signal.ACCEPTANCE_LENGTH, Signal.CACHE_HIT_RATE)
_BY_METRICS = (Signal.MEMORY, Signal.PREEMPTIONS, Signal.KV_CACHE_USAGE)
_FORGOTTEN = "No check answered for it, which is a fault of alh's; please report it."
_NOTHING_JUDGED = (
    "No signal could be judged: the records hold no acceptance counts, cache hits, latencies or failures. "
    "Check a log's column names, or that the metrics are an engine's own."
)


def conclude(checks: Checks) -> Verdict:
    results, run, unsent = checks.finish(), checks.run, checks.completeness.unsent
    findings = sorted((f for result in results for f in result.findings), key=lambda f: f.alerted_at_s)
    coverage = _whole(checks, [entry for result in results for entry in result.coverage])
    bound = _ruled_out(coverage)
    if (outcome := fold(findings, coverage)) is Outcome.REGRESSION:
        summary = _what_was_found(findings)
    elif outcome is Outcome.INCONCLUSIVE:
        summary = _what_is_lacking(gaps(coverage))
    else:
        summary = _what_was_ruled_out(run, coverage, bound)
    sent, ok = int(run.tally[Sum.SENT]), int(run.tally[Sum.OK])
    return Verdict(
        verdict=outcome,
        summary=summary,
        requests=RequestCounts(sent=sent, ok=ok, failed=sent - ok, unsent=unsent),
        types=_type_summaries(run),
        findings=findings,
        notes=[*run.finding_log.notes, *_closing_notes(run, unsent)],
        coverage=coverage,
        sentinels=run.sentinels.levels(),
        started_at=run.origin if math.isfinite(run.origin) else None,
        ruled_out_loss=bound if outcome is Outcome.PASS else None,
        performance=run.meter.overall(),
        engines={
            engine.name or "engine": _engine_summary(engine.totals)
            for engine in (run.fleet.engines.values() if run.watches_metrics else ())
        },
    )


def _whole(checks: Checks, reported: Sequence[Coverage]) -> list[Coverage]:
    """What the checks said, with all that they left unsaid as unchecked."""
    policy = checks.run.policy
    reported = [
        _behind_front(checks.run, entry) for entry in reported if not checks.run.doubts.get(entry.signal)
    ]
    reported[:0] = [unchecked(signal, detail) for signal, detail in checks.run.doubts.items() if detail]
    doubted = {(c.signal, c.prompt_type, c.source) for c in reported if c.state is CoverageState.UNCHECKED}
    too_little = checks.completeness.too_little()
    coverage = [
        entry
        for entry in reported
        if entry.state is CoverageState.UNCHECKED
        or not (too_little or (entry.signal, entry.prompt_type, entry.source) in doubted)
    ]
    coverage += list(_unanswered(checks, coverage, too_little or _FORGOTTEN))
    coverage = [
        replace(entry, gates=False) if entry.signal in policy.warn_only else entry for entry in coverage
    ]
    # These are of the run itself, so no signal's `warn_only` lifts them.
    of_run = [unchecked(Signal.AVAILABILITY, detail) for detail in checks.completeness.gaps()]
    coverage = list(dict.fromkeys([*of_run, *coverage]))
    bound = _ruled_out(coverage)
    if policy.must_rule_out is not None and (bound is None or bound > policy.must_rule_out):
        reached = "none" if bound is None else f"only one of {bound:.1%}"
        detail = (
            f"The policy demands that a {policy.must_rule_out:.1%} loss be ruled out; this run rules out "
            f"{reached}. Run for longer."
        )
        coverage.append(unchecked(Signal.ACCEPTANCE_LENGTH, detail))
    if not gaps(coverage) and fold([], coverage) is Outcome.INCONCLUSIVE:
        coverage.insert(0, unchecked(Signal.AVAILABILITY, _NOTHING_JUDGED))
    return coverage


def _behind_front(run: Run, entry: Coverage) -> Coverage:
    """What a front hides is not thereby absent. Metrics are a loss that the responses can make up for."""
    if detail := run.hidden.get(entry.signal):
        is_shown = entry.signal is Signal.ACCEPTANCE_LENGTH and entry.state is CoverageState.CHECKED
        return entry if is_shown else unchecked(entry.signal, detail)
    is_absent = entry.state is CoverageState.NOT_APPLICABLE and not (entry.prompt_type or entry.source)
    if run.front and is_absent and entry.signal in _BY_METRICS:
        return replace(unchecked(entry.signal, run.front), gates=False)
    return entry


def _unanswered(checks: Checks, coverage: Sequence[Coverage], detail: str) -> Iterator[Coverage]:
    """Each signal needs an entry: one for the whole run, or else one for each hot type or engine."""
    run = checks.run
    answered = {(entry.signal, entry.prompt_type, entry.source) for entry in coverage}
    types = [(name, None) for name in run.hot_types()]
    replicas = [(None, engine.name) for engine in run.fleet.engines.values()]
    for signal in Signal:
        if (signal, None, None) in answered:
            continue
        if not any(entry.signal is signal for entry in coverage):
            yield unchecked(signal, detail)
        elif signal in _BY_SUBJECT:
            for name, source in replicas if run.watches_metrics else types:
                if (signal, name, source) not in answered:
                    yield unchecked(signal, detail, prompt_type=name, source=source)


def _ruled_out(coverage: Sequence[Coverage]) -> float | None:
    """The loss of acceptance length that would have been caught on every hot type."""
    losses = [
        entry.smallest_change or math.inf
        for entry in coverage
        if entry.signal is Signal.ACCEPTANCE_LENGTH
        and (
            entry.state is CoverageState.UNCHECKED
            or (entry.state is CoverageState.CHECKED and entry.prompt_type)
        )
    ]
    return worst if (worst := max(losses, default=math.inf)) < math.inf else None


def _what_was_found(findings: Sequence[Finding]) -> str:
    parts = []
    for signal in dict.fromkeys(finding.signal for finding in findings):
        names = sorted({f.prompt_type for f in findings if f.signal is signal and f.prompt_type is not None})
        where = f" on {some_of(names)}" if names else ""
        parts.append(signal.replace("_", " ").replace("slo", "an SLO") + where)
    cause = "; the cached prefix is damaged" if any(finding.cache_damaged for finding in findings) else ""
    return f"Regression in {'; '.join(parts)}{cause}."


def _what_is_lacking(lacking: Sequence[Coverage]) -> str:
    alike = [entry for entry in lacking if entry.detail == lacking[0].detail]
    names = [name for entry in alike if (name := entry.prompt_type or entry.source)]
    detail = alike[0].detail
    return detail if not names or detail.startswith(f"{names[0]}: ") else f"{some_of(names)}: {detail}"


def _what_was_ruled_out(run: Run, coverage: Sequence[Coverage], bound: float | None) -> str:
    tally = run.tally
    amount = (
        f"{tally[Sum.OK]:,.0f} requests"
        if tally[Sum.SENT]
        else f"{run.fleet.active_scrapes:,} active scrapes"
    )
    passed = f"No regression in {amount}"
    if not any(c.signal is Signal.ACCEPTANCE_LENGTH and c.state is CoverageState.CHECKED for c in coverage):
        return f"{passed}; acceptance length was not judged, for lack of speculation counts."
    if Signal.ACCEPTANCE_LENGTH in run.policy.warn_only:
        return f"{passed}; acceptance length only warns under this policy."
    if bound is not None:
        return f"{passed}; a {bound:.1%} loss of acceptance length on any hot type would have been caught."
    return f"{passed}, but too few to rule out a gradual loss." if tally[Sum.SENT] else f"{passed}."


def _closing_notes(run: Run, unsent: int) -> Iterator[str]:
    yield from _counter_notes(run.tally, run.fleet.totals)
    if unsent:
        yield f"{unsent:,} requests were due but not sent: too many were in flight, or alh was behind."
    if run.tally.types.overflowed:
        yield f"There are more than {MAX_KEYS:,} prompt types; the least active are not listed or followed."
    if run.baseline_check:
        yield run.baseline_check.note()


def _type_summaries(run: Run) -> dict[str, TypeSummary]:
    table, performances = run.tally.types, run.meter.by_type()
    summaries = {}
    for name, sums in sorted(zip(table.keys, np.transpose(table.cells).tolist(), strict=True)):
        sentinel_baseline, sentinel_current = run.sentinels.lengths(name)
        summaries[name] = TypeSummary(
            requests=int(sums[Sum.SENT]),
            acceptance_length=None if run.counts_unusable else run.tally.acceptance_length(name),
            cache_hit_rate=sums[Sum.CACHED_TOKENS] / sums[Sum.PROMPT_TOKENS]
            if sums[Sum.PROMPT_TOKENS]
            else None,
            sentinel_baseline=sentinel_baseline,
            sentinel_current=sentinel_current,
            performance=performances.get(name),
        )
    return summaries


def _engine_summary(totals: Rises) -> EngineSummary:
    steps, queried = totals.get("spec_steps"), totals.get("cache_queried_tokens")
    return EngineSummary(
        acceptance_length=1 + totals.get("accepted_tokens", 0) / steps if steps else None,
        cache_hit_rate=totals.get("cache_hit_tokens", 0) / queried if queried else None,
    )


def _counter_notes(tally: Tally, counters: Rises) -> Iterator[str]:
    """Where a server's counters and its responses tell different stories."""
    if tally[Sum.OK] < _LEAST_REQUESTS:
        return
    hit, queried = counters.get("cache_hit_tokens"), counters.get("cache_queried_tokens")
    if (
        hit == 0
        and counters.get("output_tokens")
        and tally[Sum.CACHED_TOKENS]
        and not counters.get("external_hit_tokens")
    ):
        yield "Responses report cache hits while the server's hit counter stays at 0: the counter is wrong."
    elif hit is not None and queried and tally[Sum.PROMPT_TOKENS]:
        cached, prompts = tally.other_cached_tokens, tally.other_prompt_tokens
        seen = (tally[Sum.CACHED_TOKENS] + cached) / (tally[Sum.PROMPT_TOKENS] + prompts)
        counted = (hit + counters.get("external_hit_tokens", 0)) / queried
        if abs(counted - seen) > _HIT_RATE_MARGIN:
            yield f"The server's counters give a hit rate of {counted:.0%}, and its responses {seen:.0%}. {_WHY}"
    steps, length = counters.get("spec_steps"), tally.acceptance_length()
    if steps and length and "accepted_tokens" in counters and not tally[Sum.ESTIMATED]:
        counted = 1 + counters["accepted_tokens"] / steps
        if abs(counted / length - 1) > _LENGTH_MARGIN:
            yield (
                f"The server's counters give an acceptance length of {counted:.2f}, and its responses "
                f"{length:.2f}. {_WHY}"
            )
