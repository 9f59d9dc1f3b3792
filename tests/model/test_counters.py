from alh.model.batch import Batch
from alh.model.counters import UnrecordedRestarts, rises, summed
from alh.model.records import Event, EventKind, RequestRecord, Scrape


def seen(*batches):
    restarts = UnrecordedRestarts()
    return [(e.observed_at, e.message) for records in batches for e in restarts.seen_in(Batch.of(records))]


def test_a_counter_that_fell_or_that_an_engine_lacks_has_no_rise():
    before = [Scrape(observed_at=0, output_tokens=5, spec_steps=9, preemptions=1)] * 2
    after = [Scrape(observed_at=1, output_tokens=8, spec_steps=2, preemptions=n) for n in (4, None)]
    assert rises(summed(before), summed(after)) == {"output_tokens": 6}


def test_a_replicas_engines_restart_as_one_and_a_failed_scrape_is_no_restart():
    def scrapes(at, started_at):
        return [Scrape(observed_at=at, source="a", engine=e, engine_started_at=started_at) for e in "01"]

    failed = [Scrape(observed_at=130, source="a", error="timed out")]
    assert seen(scrapes(100, 50), scrapes(115, 51), failed, scrapes(145, 140)) == [(145, "a restarted.")]


def test_without_a_start_time_each_fall_of_a_counter_is_a_restart():
    scrapes = [Scrape(observed_at=at, output_tokens=n) for at, n in enumerate([5, 9, 9, 2, 4, 1])]
    assert seen(scrapes) == [(3, "The engine restarted."), (5, "The engine restarted.")]


def test_a_log_shows_a_restart_once_though_old_requests_trail_in():
    starts = {100: 50, 110: None, 160: 150, 161: 50, 170: 151.5}
    records = [RequestRecord(timestamp=at, engine_started_at=start) for at, start in starts.items()]
    assert seen(records) == seen(*([record] for record in records)) == [(150, "The engine restarted.")]


def test_a_replica_that_was_up_before_the_log_began_did_not_restart():
    assert seen(*([RequestRecord(timestamp=200, engine_started_at=start)] for start in (50, 150))) == []


def test_a_relaunch_by_alh_has_its_event_already():
    before, after = (Scrape(observed_at=at, engine_started_at=at - 5) for at in (100, 200))
    relaunch = Event(observed_at=199, kind=EventKind.ENGINE_RESTARTED)
    request = RequestRecord(timestamp=201, engine_started_at=195)
    assert seen([before, relaunch, after, request]) == seen([before], [relaunch], [after, request]) == []
