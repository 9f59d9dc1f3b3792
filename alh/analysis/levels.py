"""What is wrong from the first request, which no trend can show. The limits are far from any healthy server."""

from collections.abc import Iterator

import numpy as np

from alh.analysis.engines import CounterTotals
from alh.analysis.journal import Journal
from alh.analysis.measures import LEAST_STEPS, USELESS_LENGTH, describe_useless
from alh.analysis.table import ratio
from alh.analysis.tally import Sum, Tally
from alh.analysis.verdict import Evidence, Finding, Shape, Signal

_LEAST_REQUESTS = 100
_LEAST_OF_A_TYPE = 20
_HIT_TO_MISS = 0.5  # accepted tokens a step on cached prefixes, over the same types' on uncached ones
_VERIFIED_SHARE = 0.75  # of the tokens decoded; a short answer's last step may have no draft
# Rounding to blocks, less the block that EAGLE drops, leaves a third of a prefix or none of it.
_BROKEN_CACHE = 0.2
_POOR_CACHE = 0.6
_DEAD_CACHE = 0.002
_REQUESTS_FOR_A_HIT = 2000  # within so many, even a tiny cache gets lucky


def judge_acceptance(tally: Tally, counters: CounterTotals, journal: Journal, now_s: float) -> bool:
    """Returns whether an acceptance length that looks wrong was held back, as an estimate that may mislead."""
    findings = list(_poor_acceptance(tally, not journal.about(Signal.ACCEPTANCE_LENGTH), now_s))
    if tally[Sum.ESTIMATED] and not _steps_have_drafts(counters):
        return bool(findings)
    for finding in findings:
        journal.report(finding)
    return False


def _steps_have_drafts(counters: CounterTotals) -> bool:
    """With n-gram most steps have none, and a stream shows each of those as a draft that was rejected."""
    if counters.spec_steps is None or counters.accepted_tokens is None or not counters.output_tokens:
        return False
    from_prefills = counters.finished_requests or 0
    decoded = counters.output_tokens - from_prefills
    return counters.spec_steps + counters.accepted_tokens >= _VERIFIED_SHARE * decoded


def _poor_acceptance(tally: Tally, untouched: bool, now_s: float) -> Iterator[Finding]:
    def found(name: str | None, baseline: float | None, current: float, message: str) -> Finding:
        return _level(Signal.ACCEPTANCE_LENGTH, name, now_s, baseline, current, message)

    cells, names = tally.types.cells, tally.types.keys
    overall = 1 + tally[Sum.ACCEPTED] / max(tally[Sum.STEPS], 1)
    if tally[Sum.STEPS] < LEAST_STEPS or tally[Sum.DRAFTED] < _LEAST_OF_A_TYPE:
        return
    if overall < USELESS_LENGTH and untouched:
        yield found(None, None, overall, f"All traffic: {describe_useless(overall)}")
    lengths = 1 + ratio(cells[Sum.ACCEPTED], cells[Sum.STEPS])
    judged = (cells[Sum.STEPS] >= LEAST_STEPS) & (cells[Sum.DRAFTED] >= _LEAST_OF_A_TYPE)
    for column in np.flatnonzero(judged & (lengths < USELESS_LENGTH) & (overall >= USELESS_LENGTH)):
        name, length = names[column], lengths[column]
        yield found(name, None, length, f"{name}: {describe_useless(length)}")

    # Only types with both hits and misses, each weighted alike on the two sides.
    weights = np.minimum(cells[Sum.HIT_REQUESTS], cells[Sum.MISS_REQUESTS])
    if untouched and weights.sum() >= _LEAST_OF_A_TYPE:
        on_hits = np.average(ratio(cells[Sum.HIT_ACCEPTED], cells[Sum.HIT_STEPS]), weights=weights)
        on_misses = np.average(ratio(cells[Sum.MISS_ACCEPTED], cells[Sum.MISS_STEPS]), weights=weights)
        if on_hits < _HIT_TO_MISS * on_misses and on_misses - on_hits > 0.5:
            message = (
                f"All traffic: acceptance length is {1 + on_hits:.2f} on cached prefixes and "
                f"{1 + on_misses:.2f} on the same types uncached, so drafting from the cache is broken."
            )
            yield found(None, 1 + on_misses, 1 + on_hits, message)


def judge_hits(tally: Tally, counters: CounterTotals, journal: Journal, now_s: float, last: bool) -> None:
    if tally[Sum.CACHEABLE_REQUESTS] < _LEAST_REQUESTS or journal.about(Signal.CACHE_HIT_RATE):
        return
    if tally[Sum.CHECKED_REQUESTS] >= _LEAST_REQUESTS:
        served = tally[Sum.SERVED_TOKENS] / tally[Sum.CHECKED_TOKENS]
        evidence = Evidence.TRAFFIC
    elif counters.cache_queried_tokens and counters.cache_hit_tokens is not None:
        # Older releases leave `cached_tokens` out when it is zero, so only the counters can tell.
        served = counters.cache_hit_tokens / tally[Sum.CACHEABLE_TOKENS]
        evidence = Evidence.METRICS
        if counters.cache_queried_tokens < tally[Sum.CACHEABLE_TOKENS] / 2:
            return  # they have not seen this traffic
    else:
        return
    if not served and counters.cache_queried_tokens == 0 and counters.output_tokens:
        journal.note("Prefix caching is off: the server never looks in its cache.", "hit level")
    elif _is_broken(served, tally, last):
        told_by = ", by the server's counters" if evidence is Evidence.METRICS else ""
        message = (
            f"All traffic: only {served:.1%} of the cacheable tokens hit the cache{told_by}, from the start."
        )
        journal.report(_level(Signal.CACHE_HIT_RATE, None, now_s, 1.0, served, message, evidence))


def _is_broken(served: float, tally: Tally, last: bool) -> bool:
    """A small cache misses by design, but it still serves a type that has only just been used."""
    if tally[Sum.REPEAT_REQUESTS] >= _LEAST_OF_A_TYPE:
        return max(served, tally[Sum.REPEAT_SERVED_TOKENS] / tally[Sum.REPEAT_TOKENS]) < _BROKEN_CACHE
    return served < _DEAD_CACHE and (last or tally[Sum.CACHEABLE_REQUESTS] >= _REQUESTS_FOR_A_HIT)


def hit_notes(tally: Tally, counters: CounterTotals) -> list[str]:
    notes = []
    served = tally[Sum.SERVED_TOKENS] / max(tally[Sum.CHECKED_TOKENS], 1)
    if (
        tally[Sum.CHECKED_REQUESTS] >= _LEAST_REQUESTS
        and served < _POOR_CACHE
        and not _is_broken(served, tally, last=True)
    ):
        notes.append(
            f"Only {served:.0%} of the cacheable tokens hit the cache; it may be too small for them."
        )
    if tally[Sum.PROMPT_TOKENS] and not tally[Sum.CACHED_TOKENS] and not tally[Sum.CACHEABLE_TOKENS]:
        notes.append(
            "No request hit the cache. Without cacheable_tokens, alh cannot tell whether any should have."
        )
    counter_is_dead = counters.cache_hit_tokens == 0 and counters.output_tokens
    if counter_is_dead and tally[Sum.CACHED_TOKENS] and tally[Sum.OK] >= _LEAST_REQUESTS:
        notes.append(
            "Responses report cache hits while the server's hit counter stays at 0: the counter is wrong."
        )
    return notes


def _level(
    signal: Signal,
    name: str | None,
    now_s: float,
    baseline: float | None,
    current: float,
    message: str,
    evidence: Evidence = Evidence.TRAFFIC,
) -> Finding:
    return Finding(
        signal=signal,
        prompt_type=name,
        shape=Shape.LEVEL,
        alerted_at_s=now_s,
        baseline=None if baseline is None else float(baseline),
        current=float(current),
        message=message,
        evidence=evidence,
        onset_s=0.0,
    )
