from alh.batch import Batch
from alh.outlets.restarts import Restart, Restarts
from alh.records import Event, EventKind, RequestRecord, Scrape


def seen(*batches):
    restarts = Restarts()
    return [restart for records in batches for restart in restarts.seen_in(Batch.of(records))]


def test_a_replicas_engines_restart_as_one_and_a_failed_scrape_is_no_restart():
    def scrapes(at, started_at):
        return [Scrape(observed_at=at, source="a", engine=e, engine_started_at=started_at) for e in "01"]

    failed = [Scrape(observed_at=130, source="a", error="timed out")]
    assert seen(scrapes(100, 50), scrapes(115, 51), failed, scrapes(145, 140)) == [
        Restart(145, "a restarted.")
    ]


def test_without_a_start_time_a_counter_that_falls_is_a_restart():
    batches = ([Scrape(observed_at=at, output_tokens=n)] for at, n in enumerate([5, 9, 9, 2, 4]))
    assert seen(*batches) == [Restart(3, "The engine restarted.")]


def test_a_log_shows_a_restart_once_though_old_requests_trail_in():
    batches = ([RequestRecord(timestamp=200, engine_started_at=at)] for at in (50, None, 150, 50, 150))
    assert seen(*batches) == [Restart(150, "The engine restarted.")]


def test_a_cache_reset_is_marked_and_a_notice_is_not():
    events = [Event(observed_at=1, kind=kind) for kind in (EventKind.CACHE_RESET, EventKind.NOTICE)]
    assert seen(events) == [Restart(1, "The prefix cache was reset.")]
