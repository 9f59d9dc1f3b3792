from random import Random

import pytest

from alh.errors import UsageError
from alh.files import text
from alh.logs import request_log, sorted_parts
from alh.model.records import Pulse
from alh.run.export import export_log
from alh.run.inputs import merged, open_input, refuse_repeats
from alh.store import run
from tests.store.sample_runs import START, store, traffic


def test_runs_and_logs_merge_by_time(tmp_path, monkeypatch):
    monkeypatch.setattr(run, "_BATCH_RECORDS", 7)
    monkeypatch.setattr(sorted_parts, "_BATCH_REQUESTS", 5)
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


@pytest.fixture
def long_log(tmp_path, monkeypatch):
    """Reads a log of these times in parts of some thirty rows, which wait on disk."""
    monkeypatch.setattr(text, "MAX_LINE_CHARS", 200)
    monkeypatch.setattr(request_log, "PART_REQUESTS", 30)
    monkeypatch.setattr(sorted_parts, "_BATCH_REQUESTS", 7)
    monkeypatch.setattr(sorted_parts, "_IN_MEMORY_BYTES", 1)

    def read(times):
        rows = (f"{START + at},{number}\n" for number, at in enumerate(times))
        (tmp_path / "log.csv").write_text("timestamp,output_tokens\n" + "".join(rows))
        (log := open_input(tmp_path / "log.csv")).read()
        orders = log.batches(), log.as_written()
        return [[int(n) for batch in batches for n in batch.requests.output_tokens] for batches in orders]

    return read


def test_a_long_log_is_put_in_order_a_part_at_a_time(long_log):
    times = Random(0).sample(range(0, 300_000, 1000), 300)
    assert long_log(times) == [sorted(range(300), key=times.__getitem__), []]
    assert long_log(range(300)) == [list(range(300)), []]


@pytest.mark.parametrize("jump_at", range(88, 132, 4))
def test_a_clock_that_steps_back_is_seen_wherever_the_parts_end(long_log, jump_at):
    by_time, as_written = long_log([n - 3600 * (n >= jump_at) for n in range(300)])
    assert by_time == [*range(jump_at, 300), *range(jump_at)]
    assert as_written == list(range(300))


def test_an_input_given_twice_is_refused(tmp_path):
    with pytest.raises(UsageError, match="given twice"):
        refuse_repeats([store(tmp_path, []), tmp_path / "run.sqlite"])
