import csv

import pytest
from msgspec.structs import replace

from alh.errors import UsageError
from alh.logs.request_log import read_log
from alh.model.batch import Batch
from alh.model.records import Role
from alh.run.export import export_log
from tests.store.sample_runs import AWKWARD_NAMES, START, as_lists, store, traffic

FORMATS = ["csv", "jsonl", "parquet", "csv.gz", "jsonl.gz", "parquet.gz"]
TRAFFIC = traffic(len(AWKWARD_NAMES), AWKWARD_NAMES)
TRAFFIC[0] = replace(
    TRAFFIC[0], error="HTTP 500 (InternalServerError)", spec_steps=None, due_at=START - 1 / 3
)
TRAFFIC[1] = replace(TRAFFIC[1], acceptance_histogram=(3, 0, 5), answer_correct=True, text_crc=2**32 - 1)
OTHERS = [replace(TRAFFIC[2], role=role, sweep=0) for role in Role if role is not Role.TRAFFIC]


@pytest.fixture
def run(tmp_path):
    return store(tmp_path / "run", TRAFFIC + OTHERS)


@pytest.mark.parametrize("all_roles", [False, True])
@pytest.mark.parametrize("suffix", FORMATS)
def test_every_field_survives_a_round_trip(run, tmp_path, suffix, all_roles):
    roles = export_log(run, tmp_path / f"log.{suffix}", all_roles)
    expected = Batch.of(TRAFFIC + OTHERS if all_roles else TRAFFIC).requests
    assert as_lists(read_log(tmp_path / f"log.{suffix}")) == as_lists(expected)
    assert (roles[Role.TRAFFIC], roles[Role.SENTINEL]) == (len(TRAFFIC), 1)


def test_no_csv_cell_is_a_formula(run, tmp_path):
    export_log(run, tmp_path / "log.csv")
    with (tmp_path / "log.csv").open(newline="", encoding="utf-8") as file:
        cells = [cell for row in csv.reader(file) for cell in row]
    assert "'=HYPERLINK(A1)" in cells
    assert not [cell for cell in cells if cell.startswith(tuple("=+-@\t\r"))]


@pytest.mark.parametrize("suffix", FORMATS[:3])
def test_a_failure_never_reads_back_as_a_success(tmp_path, suffix):
    run = store(tmp_path, [replace(TRAFFIC[0], error=error) for error in ("None", "0", "")])
    export_log(run, tmp_path / f"log.{suffix}")
    assert all(read_log(tmp_path / f"log.{suffix}").error)


@pytest.mark.parametrize("suffix", FORMATS[:3])
def test_a_run_with_no_requests_exports(tmp_path, suffix):
    export_log(store(tmp_path, []), tmp_path / f"log.{suffix}")
    assert len(read_log(tmp_path / f"log.{suffix}")) == 0


def test_the_input_is_never_overwritten(run, tmp_path):
    log, link = tmp_path / "log.csv", tmp_path / "link.csv"
    export_log(run, log)
    link.symlink_to(run / "run.sqlite")
    for source, output in ((log, log), (run, link)):
        with pytest.raises(UsageError, match="would destroy the input"):
            export_log(source, output)


def test_a_failed_export_leaves_the_old_file_and_nothing_else(tmp_path):
    (tmp_path / "bad.csv").write_text("timestamp\nsoon\n")
    (tmp_path / "out.csv").write_text("old")
    with pytest.raises(UsageError, match="line 2"):
        export_log(tmp_path / "bad.csv", tmp_path / "out.csv")
    assert (tmp_path / "out.csv").read_text() == "old"
    assert sorted(path.name for path in tmp_path.iterdir()) == ["bad.csv", "out.csv"]


@pytest.mark.parametrize(
    ("name", "message"), [("log.xlsx", "end it in"), ("run/run.sqlite/a.csv", "cannot write")]
)
def test_an_unusable_output_is_refused(run, tmp_path, name, message):
    with pytest.raises(UsageError, match=message):
        export_log(run, tmp_path / name)
