"""The store of a watch, and how it rolls old records up."""

from itertools import pairwise

import pytest

from alh.errors import UsageError
from alh.model.records import Event, EventKind, RequestRecord, Role, Scrape
from alh.store.rollup import Limits, WatchStore
from alh.store.run import StoredRun, has_begun
from tests.store.sample_runs import START, as_lists, run_info, traffic

DAY_S = 86_400


def rolled_up(folder, records, pieces=1, **limits):
    """All that is left, as one batch."""
    size = len(records) // pieces
    for start in range(0, len(records), size):
        with WatchStore(folder, run_info(), Limits(**limits)) as store:
            store.append(records[start : start + size])
    [batch] = StoredRun(folder).batches()
    return batch


def scrapes(source, days, tokens=float):
    return [
        Scrape(observed_at=START + at, source=source, output_tokens=tokens(at))
        for at in range(0, days * DAY_S, 300)
    ]


def test_old_scrapes_thin_out_and_both_ends_stay(tmp_path):
    every = scrapes("a", 30)
    kept = rolled_up(tmp_path, every, pieces=30, scrapes=200).scrapes
    assert len(kept) < 200
    assert (kept[0], kept[-8:]) == (every[0], every[-8:])
    for earlier, later in pairwise(kept):
        age_s = every[-1].observed_at - earlier.observed_at
        assert later.observed_at - earlier.observed_at <= max(age_s / 4, 300)


def test_both_sides_of_a_restart_stay(tmp_path):
    kept = rolled_up(tmp_path, scrapes("a", 30, lambda at: float(at % (7 * DAY_S))), scrapes=200).scrapes
    drops = [
        (a.output_tokens, b.output_tokens) for a, b in pairwise(kept) if b.output_tokens < a.output_tokens
    ]
    assert drops == [(7 * DAY_S - 300, 0)] * 4


def test_a_replica_that_left_a_week_ago_is_dropped(tmp_path):
    kept = rolled_up(tmp_path, scrapes("stays", 10) + scrapes("left", 2), scrapes=200).scrapes
    assert {scrape.source for scrape in kept} == {"stays"}


def test_traffic_keeps_its_start_and_its_end_in_whole_slices(tmp_path):
    ids = rolled_up(tmp_path, traffic(10_000), pieces=5, requests=1000).requests.prompt_id.tolist()
    assert len(ids) < 1000
    assert (ids[:99], ids[-50:]) == (list(range(99)), list(range(9950, 10_000)))
    assert sum(later - earlier > 1 for earlier, later in pairwise(ids)) < len(ids) / 10


def test_baselines_and_the_start_of_traffic_outlast_newer_records(tmp_path):
    sentinels = [RequestRecord(timestamp=START + i, role=Role.SENTINEL, sweep=i // 2) for i in range(100)]
    kinds = [EventKind.NOTICE, EventKind.TRAFFIC_STARTED, *[EventKind.NOTICE] * 50]
    events = [Event(observed_at=START + i, kind=kind) for i, kind in enumerate(kinds)]
    batch = rolled_up(tmp_path, sentinels + events, sentinels=4, events=2)
    assert batch.requests.sweep.tolist() == [0, 0, 48, 48, 49, 49]
    assert batch.events == events[:2] + events[-2:]


def test_a_full_disk_is_a_clear_error_and_parts_no_state_from_its_records(tmp_path):
    records = traffic(5000)
    with (
        WatchStore(tmp_path, run_info()) as store,
        pytest.raises(UsageError, match=r"disk is full\. Earlier"),
    ):
        store._db.execute("PRAGMA max_page_count=60")
        for end in range(100, len(records), 100):
            store.write(records[end - 100 : end])
            store.commit({"read": b"%d" % end})
    with WatchStore(tmp_path, run_info()) as store:
        read = int(store.state()["read"])
        assert read >= 100
        store.append(records[read:])
    assert as_lists(*(b.requests for b in StoredRun(tmp_path).batches()))["prompt_id"] == list(range(5000))


def test_a_file_that_was_never_written_to_holds_no_run(tmp_path):
    (tmp_path / "run.sqlite").touch()
    assert not has_begun(tmp_path)
    with WatchStore(tmp_path, run_info()):
        assert has_begun(tmp_path)
        assert StoredRun(tmp_path).info == run_info()
