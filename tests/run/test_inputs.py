import pytest

from alh.errors import UsageError
from alh.model.records import Pulse
from alh.run import inputs
from alh.run.export import export_log
from alh.run.inputs import merged, open_input, refuse_repeats
from alh.store import run
from tests.store.sample_runs import START, store, traffic


def test_runs_and_logs_merge_by_time(tmp_path, monkeypatch):
    monkeypatch.setattr(run, "_BATCH_RECORDS", 7)
    monkeypatch.setattr(inputs, "_BATCH_REQUESTS", 5)
    requests = traffic(60, seconds=60)
    pulses = [Pulse(observed_at=START + 2 * i, in_flight=i, silent_s=0) for i in range(40)]
    export_log(store(tmp_path / "c", requests[2:30:3]), tmp_path / "c.csv")
    paths = [
        store(tmp_path / "a", requests[::3] + pulses[::2]),
        store(tmp_path / "b", requests[1::3] + requests[32::3] + pulses[1::2]),
        tmp_path / "c.csv",
        store(tmp_path / "empty", []),
    ]
    batches = list(merged([open_input(path) for path in paths]))
    assert [i for batch in batches for i in batch.requests.prompt_id] == list(range(60))
    assert [pulse for batch in batches for pulse in batch.pulses] == pulses
    times = [
        t for b in batches for t in sorted([*b.requests.observed_at, *(p.observed_at for p in b.pulses)])
    ]
    assert times == sorted(times)


def test_an_input_given_twice_is_refused(tmp_path):
    with pytest.raises(UsageError, match="given twice"):
        refuse_repeats([store(tmp_path, []), tmp_path / "run.sqlite"])
