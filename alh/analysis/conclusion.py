"""From finished judges to the verdict: what was found, what a pass ruled out, or what was lacking."""

import math

import numpy as np

from alh.analysis.judges import Judges
from alh.analysis.levels import hit_notes
from alh.analysis.policy import Policy
from alh.analysis.table import MAX_KEYS
from alh.analysis.tally import Sum
from alh.analysis.verdict import Finding, Outcome, RequestCounts, Signal, TypeSummary, Verdict
from alh.analysis.wording import some_of

_RECENT_SHARE = 0.75  # of the run; an older sweep says too little about its end
_USELESS_BOUND = 0.6


def conclude(judges: Judges, policy: Policy) -> Verdict:
    sent, ok = int(judges.tally[Sum.SENT]), int(judges.tally[Sum.OK])
    findings = judges.journal.findings
    bound = _ruled_out(judges, policy)
    if findings:
        outcome, summary = Outcome.REGRESSION, _what_was_found(findings)
    elif lack := _what_is_lacking(judges, policy, bound):
        outcome, summary = Outcome.INCONCLUSIVE, lack
    else:
        outcome, summary = Outcome.PASS, _what_was_ruled_out(judges, policy, bound)
    return Verdict(
        verdict=outcome,
        summary=summary,
        requests=RequestCounts(sent=sent, ok=ok, failed=sent - ok, unsent=judges.backlog.unsent),
        types=_type_summaries(judges),
        findings=findings,
        notes=judges.journal.notes + _closing_notes(judges),
        started_at=judges.origin if math.isfinite(judges.origin) else None,
        ruled_out_loss=bound if outcome is Outcome.PASS else None,
    )


def _ruled_out(judges: Judges, policy: Policy) -> float | None:
    """For the worst-covered hot type, the better of what its traffic and its sentinels can show."""
    if not (trend := judges.trends.get(Signal.ACCEPTANCE_LENGTH)):
        return None
    by_traffic = (
        dict.fromkeys(judges.tally.hot_types(), math.inf) if policy.sentinels_only else trend.ruled_out
    )
    if not by_traffic:
        return None
    since_s = _RECENT_SHARE * (judges.now - judges.origin)
    bounds = {name: (bound, judges.sentinels.ruled_out(name, since_s)) for name, bound in by_traffic.items()}
    # In a soak the workload says which types are hot: those that every sweep covers.
    swept = [min(bound, by_sentinels) for bound, by_sentinels in bounds.values() if by_sentinels]
    worst = max(swept if 2 * len(swept) > len(bounds) else [min(b, s or b) for b, s in bounds.values()])
    return worst if worst < _USELESS_BOUND else None


def _what_was_found(findings: list[Finding]) -> str:
    parts = []
    for signal in dict.fromkeys(finding.signal for finding in findings):
        names = sorted({f.prompt_type for f in findings if f.signal is signal and f.prompt_type is not None})
        where = f" on {some_of(names)}" if names else ""
        parts.append(signal.replace("_", " ") + where)
    cause = "; the cached prefix is damaged" if any(finding.cache_damaged for finding in findings) else ""
    return f"Regression in {'; '.join(parts)}{cause}."


def _what_is_lacking(judges: Judges, policy: Policy, bound: float | None) -> str | None:
    tally, counters = judges.tally, judges.counters
    sent, ok = tally[Sum.SENT], tally[Sum.OK]
    watched = not counters.has_pulses and bool(counters.engines or counters.failed_scrapes)
    if judges.missing:
        return f"{' '.join(judges.missing)} There was no regression in the {ok:,.0f} requests that were recorded."
    if judges.interrupted:
        seen = f"there was no regression in {ok:,.0f} requests" if ok else "no traffic was answered"
        return f"The run was interrupted; until then {seen}."
    enough_scrapes = watched and counters.active_scrapes >= policy.min_active_scrapes
    if watched and not sent and not enough_scrapes:
        return _too_few_scrapes(judges, policy)
    if not watched and not sent:
        return f"No request was recorded; a verdict needs {policy.min_requests:,} successful ones."
    if not enough_scrapes and ok < policy.min_requests:
        if ok < sent:
            return (
                f"Only {ok:,.0f} of {sent:,.0f} requests succeeded; a verdict needs {policy.min_requests:,}."
            )
        return f"Only {ok:,.0f} requests were recorded; a verdict needs {policy.min_requests:,}, so run for longer."
    if shortfall := judges.backlog.shortfall(sent, tally[Sum.LATE], policy):
        return shortfall
    if Signal.ACCEPTANCE_LENGTH not in policy.warn_only:
        if judges.counts_unusable:
            return "Acceptance length could not be judged: its estimate disagrees with the server's counters."
        if judges.doubts_estimate:
            return (
                "Acceptance length could not be judged: its estimate is far too low, "
                "but the server's counters do not show that every step had a draft."
            )
        if not watched and counters.totals.spec_steps and tally[Sum.DRAFTED] == 0:
            return "Acceptance length could not be judged: the server speculates, but no response had counts."
        rests_on_sentinels = policy.sentinels_only and judges.sent_sentinels and tally[Sum.DRAFTED]
        if rests_on_sentinels and not judges.sentinels.were_compared:
            return "Acceptance length could not be judged: it rests on sentinels, and too few of them were answered."
        if judges.versus and judges.versus.lacks(Signal.ACCEPTANCE_LENGTH):
            return (
                "The baseline run has an acceptance length, and this run has too little to compare with it."
            )
    if judges.versus and not judges.versus.compared:
        return "Nothing in this run could be compared with the baseline run."
    if policy.must_rule_out is not None and (bound is None or bound > policy.must_rule_out):
        reached = "none" if bound is None else f"only one of {bound:.1%}"
        return f"The policy demands that a {policy.must_rule_out:.1%} loss be ruled out; this run rules out {reached}."
    return None


def _too_few_scrapes(judges: Judges, policy: Policy) -> str:
    if not judges.counters.engines:
        return "No metrics could be read; check the address, and that the server is up."
    return (
        f"Scrapes that saw any work: {judges.counters.active_scrapes}; a verdict needs "
        f"{policy.min_active_scrapes}, so watch for longer while the server has traffic."
    )


def _what_was_ruled_out(judges: Judges, policy: Policy, bound: float | None) -> str:
    if not judges.tally[Sum.SENT]:
        unjudged = "" if judges.counters.totals.spec_steps else "; acceptance length was not judged"
        return f"No regression in {judges.counters.active_scrapes:,} active scrapes{unjudged}."
    passed = f"No regression in {judges.tally[Sum.OK]:,.0f} requests"
    if judges.counts_unusable or not judges.tally[Sum.DRAFTED]:
        return f"{passed}; acceptance length was not judged, for lack of speculation counts."
    if Signal.ACCEPTANCE_LENGTH in policy.warn_only:
        return f"{passed}; acceptance length only warns under this policy."
    if bound is None and policy.sentinels_only:
        return f"{passed}, but only sentinels follow acceptance length here, and too few came to rule out a loss."
    if bound is None:
        return f"{passed}, but the run was too short, or its load too one-sided, to rule out a gradual loss."
    return f"{passed}; a {bound:.1%} loss of acceptance length on any hot type would have been caught."


def _closing_notes(judges: Judges) -> list[str]:
    tally, errors = judges.tally, judges.errors
    notes = hit_notes(tally, judges.counters.totals)
    if judges.journal.findings:  # otherwise the summary says it
        notes += judges.missing
    if unsent := judges.backlog.unsent:
        notes.append(
            f"{unsent:,} requests were due but not sent: too many were in flight, or alh was behind."
        )
    if tally[Sum.ESTIMATED] and not judges.counts_unusable:
        notes.append(
            "Acceptance length is an estimate from stream chunks, and reads a few percent low, or far lower with "
            "n-gram drafts. vLLM 0.29 and later give exact counts with --per-request-spec-decode-metrics summary."
        )
    if tally[Sum.OK] and not tally[Sum.DRAFTED] and not judges.counts_unusable:
        notes.append("No request shows speculative decoding, so only the other signals were judged.")
    if errors.events and not judges.journal.about(Signal.ERRORS):
        notes.append(f"{errors.events:,} of {errors.trials:,} requests failed. The last: {errors.example}")
    if tally.types.overflowed:
        notes.append(
            f"There are more than {MAX_KEYS:,} prompt types; the least active are not listed or followed."
        )
    if judges.versus:
        notes.append(judges.versus.note())
    return notes


def _type_summaries(judges: Judges) -> dict[str, TypeSummary]:
    table = judges.tally.types
    summaries = {}
    for name, sums in sorted(zip(table.keys, np.transpose(table.cells).tolist(), strict=True)):
        has_length = sums[Sum.STEPS] and not judges.counts_unusable
        sentinel_baseline, sentinel_current = judges.sentinels.lengths(name)
        summaries[name] = TypeSummary(
            requests=int(sums[Sum.SENT]),
            acceptance_length=1 + sums[Sum.ACCEPTED] / sums[Sum.STEPS] if has_length else None,
            cache_hit_rate=sums[Sum.CACHED_TOKENS] / sums[Sum.PROMPT_TOKENS]
            if sums[Sum.PROMPT_TOKENS]
            else None,
            sentinel_baseline=sentinel_baseline,
            sentinel_current=sentinel_current,
        )
    return summaries
