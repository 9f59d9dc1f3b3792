import shutil
import sqlite3
from contextlib import closing

import pytest

from alh.errors import UsageError
from alh.model.batch import Batch
from alh.model.records import Event, EventKind, Pulse, RequestRecord, Role, Scrape
from alh.store.run import RunWriter, StoredRun, claim_folder
from tests.store.sample_runs import START, as_lists, run_info, store, traffic

RECORDS = [
    RequestRecord(timestamp=START, latency_s=9.0, error="timed out", prompt_type="007"),
    RequestRecord(
        timestamp=START + 1,
        role=Role.TWIN,
        sweep=0,
        counts_estimated=True,
        acceptance_histogram=(3, 0, 5),
        text_crc=2**32 - 1,
        answer_correct=False,
    ),
    Scrape(observed_at=START + 2, source="a", engine="0", spec_steps=5.0),
    Pulse(observed_at=START + 3, in_flight=2, silent_s=0.5, engine_memory_bytes=2**40),
    Event(observed_at=START + 4, kind=EventKind.CACHE_RESET, message="ü"),
]


def count(folder):
    return sum(len(batch.requests) for batch in StoredRun(folder).batches())


def test_every_record_reads_back_as_written(tmp_path):
    stored, expected = StoredRun(store(tmp_path / "a b?#%", RECORDS)), Batch.of(RECORDS)
    [batch] = stored.batches()
    assert stored.info == run_info()
    assert as_lists(batch.requests) == as_lists(expected.requests)
    assert (batch.scrapes, batch.pulses, batch.events) == (expected.scrapes, expected.pulses, expected.events)
    assert [path.name for path in stored.folder.iterdir()] == ["run.sqlite"]


def test_a_servers_nan_is_unknown_and_its_broken_text_is_kept(tmp_path):
    records = [
        Scrape(observed_at=START, running=float("nan")),
        RequestRecord(timestamp=START, error="half a pair \ud83d"),
    ]
    [batch] = StoredRun(store(tmp_path, records)).batches()
    assert batch.scrapes[0].running is None
    assert batch.requests.error[0] == "half a pair \\ud83d"


@pytest.mark.parametrize("requests", [0, 20, 25])
def test_batches_are_bounded_in_order_and_lose_nothing(tmp_path, requests):
    pulses = [Pulse(observed_at=START + i, in_flight=i, silent_s=0) for i in range(45)]
    batches = list(StoredRun(store(tmp_path, [*traffic(requests, seconds=20), *pulses][::-1])).batches(10))
    assert [pulse for batch in batches for pulse in batch.pulses] == pulses
    assert [i for batch in batches for i in batch.requests.prompt_id] == list(range(requests))
    assert max(max(len(batch.requests), len(batch.pulses)) for batch in batches) <= 10
    times = [sorted([*b.requests.observed_at, *(p.observed_at for p in b.pulses)]) for b in batches]
    flat = [time for batch in times for time in batch]
    assert flat == sorted(flat)


def test_a_live_or_killed_run_can_be_read_and_copied(tmp_path):
    with RunWriter(tmp_path / "live", run_info()) as writer:
        writer.append(traffic(5))
        shutil.copytree(tmp_path / "live", tmp_path / "killed")
        StoredRun(tmp_path / "live").copy_to(tmp_path / "copy")
        writer.append(traffic(2))
        assert count(tmp_path / "live") == 7
    assert count(tmp_path / "killed") == count(tmp_path / "copy") == 5


def test_a_folder_holds_one_run(tmp_path):
    with claim_folder(tmp_path):
        with pytest.raises(UsageError, match="another run is using"), claim_folder(tmp_path):
            pass
        store(tmp_path, RECORDS)
    with pytest.raises(UsageError, match="already holds a run"), claim_folder(tmp_path):
        pass


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        ("PRAGMA user_version=99", "from a newer alh"),
        ("DELETE FROM run", "cannot read the run"),
        ("DROP TABLE pulses", "no such table"),
        ("UPDATE requests SET role='other'", "cannot read the run"),
        ("UPDATE events SET kind='other'", "cannot read the run"),
    ],
)
def test_a_damaged_run_is_refused(tmp_path, damage, message):
    with closing(sqlite3.connect(store(tmp_path, RECORDS) / "run.sqlite")) as db:
        db.executescript(damage)
    with pytest.raises(UsageError, match=message):
        count(tmp_path)


def test_other_folders_and_files_are_refused(tmp_path):
    with pytest.raises(UsageError, match="not a run folder"):
        StoredRun(tmp_path)
    (tmp_path / "run.sqlite").write_text("not a database" * 20)
    with pytest.raises(UsageError, match="cannot read the run"):
        StoredRun(tmp_path)


def test_a_run_from_before_a_field_was_added_can_be_read_and_continued(tmp_path):
    old, new = (Pulse(observed_at=START + at, in_flight=1, silent_s=0.0, silent_source="a") for at in (1, 2))
    with RunWriter(tmp_path, run_info()) as writer:
        writer.append([old, RequestRecord(timestamp=START)])
    with closing(sqlite3.connect(tmp_path / "run.sqlite")) as db:
        db.executescript(
            "ALTER TABLE pulses DROP silent_source; ALTER TABLE requests DROP expected_hit_tokens"
        )
    [batch] = StoredRun(tmp_path).batches()
    assert (batch.pulses[0].silent_source, len(batch.requests)) == ("", 1)
    with RunWriter(tmp_path, run_info()) as writer:
        writer.append([new])
    assert [p.silent_source for batch in StoredRun(tmp_path).batches() for p in batch.pulses] == ["", "a"]


def test_only_its_holder_removes_a_folder_in_which_no_run_began(tmp_path):
    folder = tmp_path / "run"
    with claim_folder(folder):
        with pytest.raises(UsageError, match="another run"), claim_folder(folder):
            pass
        assert folder.is_dir()
    assert not folder.exists()


def test_a_file_is_no_run_folder(tmp_path):
    (tmp_path / "run").touch()
    with pytest.raises(UsageError, match="it is a file; choose another"), claim_folder(tmp_path / "run"):
        pass
