"""A run in which one type slides, and a verdict that says so."""

from msgspec.structs import replace

from alh.analysis.coverage import checked
from alh.model.batch import Batch
from alh.model.records import Event, EventKind, Pulse, Role
from alh.model.verdict import (
    Finding,
    Outcome,
    RequestCounts,
    SentinelLevels,
    Shape,
    Signal,
    TypeSummary,
    Verdict,
)
from alh.report.timeline import Timeline
from tests.store.sample_runs import START, traffic


def verdict_on(names, alerted=(), outcome=None):
    findings = [
        Finding(
            signal=Signal.ACCEPTANCE_LENGTH,
            prompt_type=name,
            shape=Shape.DRIFT,
            onset_s=100,
            alerted_at_s=300,
            baseline=3.0,
            current=2.7,
            message=f"AL of {name} fell from 3.00 to 2.70.",
        )
        for name in alerted
    ]
    return Verdict(
        verdict=outcome or (Outcome.REGRESSION if alerted else Outcome.PASS),
        summary=f"Something about {names[0]}." if names else "Nothing to judge.",
        requests=RequestCounts(sent=1200, ok=1199, failed=1),
        types={name: TypeSummary(requests=20, acceptance_length=3.0, cache_hit_rate=0.8) for name in names},
        sentinels=dict.fromkeys(names, SentinelLevels(3.0, 2.6)),
        findings=findings,
        notes=[f"A note on {name}." for name in alerted],
        coverage=[checked(Signal.ACCEPTANCE_LENGTH, f"Of {name}.", prompt_type=name) for name in names],
    )


def full_run(names):
    def accepted(name, time_s):
        return 26 - time_s / 100 * (name == names[0])

    records = [replace(r, acceptance_histogram=(3, 3, 2, 1, 4)) for r in traffic(3000, names, accepted)]
    for sweep in range(6):
        fixed = replace(records[0], timestamp=START + 100 * sweep, sweep=sweep)
        records.append(replace(fixed, role=Role.SENTINEL, accepted_tokens=26 - sweep))
        records.append(replace(fixed, role=Role.TWIN, accepted_tokens=26))
    records += [
        Pulse(observed_at=START + i, in_flight=4, silent_s=0, engine_memory_bytes=10**9) for i in range(600)
    ]
    return [*records, Event(observed_at=START + 550, kind=EventKind.CACHE_RESET, message=f"about {names[0]}")]


def timeline_of(*batches):
    timeline = Timeline()
    for records in batches:
        timeline.feed(Batch.of(records))
    return timeline
