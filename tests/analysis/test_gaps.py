"""The time in which a soak was down is a gap: no stall, no drift, and no end to what was found before it."""

import pytest
from msgspec.structs import replace

from alh.model.records import Event, EventKind, Pulse, RequestRecord
from tests.analysis.soaks import START, DamagedCache, Server, Soak, found, verdict_of


def with_gap(records, gap_s, *kinds):
    middle = records[len(records) // 2].observed_at

    def delayed(record):
        name = "timestamp" if isinstance(record, RequestRecord) else "observed_at"
        return replace(record, **{name: getattr(record, name) + gap_s * (record.observed_at > middle)})

    events = [Event(observed_at=middle + gap_s, kind=kind, message="resumed") for kind in kinds]
    return [*map(delayed, records), Event(observed_at=middle, kind=EventKind.INTERRUPTED), *events]


@pytest.mark.parametrize("gap_s", [3, 50_000])
def test_a_gap_changes_no_finding(gap_s):
    healthy, damaged = Soak(Server()), Soak(DamagedCache())
    assert verdict_of(with_gap(healthy.records, gap_s, EventKind.RESUMED)).verdict == "pass"
    assert found(verdict_of(with_gap(damaged.records, gap_s, EventKind.RESUMED))) == found(damaged.verdict)


def test_a_relaunched_engines_memory_is_judged_from_its_own_start():
    def memory_gib(at_s):
        return 3 if at_s <= 3600 else at_s / 3600

    pulses = [
        Pulse(
            observed_at=START + at_s,
            in_flight=1,
            silent_s=0,
            engine_memory_bytes=int(2**30 * memory_gib(at_s)),
        )
        for at_s in range(0, 7200, 10)
    ]
    [leak] = verdict_of(with_gap(pulses, 60, EventKind.RESUMED, EventKind.ENGINE_RESTARTED)).findings
    assert leak.signal == "memory"
    assert 2**30 < leak.baseline < leak.current < 2**31
