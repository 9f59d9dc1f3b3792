"""A log's cells may quote a prompt, and nothing of that is kept or shown."""

import csv
import json

import msgspec
import pyarrow as pa
import pyarrow.parquet
import pytest

from alh.errors import UsageError
from alh.report.files import ReportFiles
from alh.run.analyze import analyze
from tests.store.sample_runs import START
from tests.watch.watching import stored, watching

PROMPT = "my diagnosis is dropsy"
ROWS = [
    {"timestamp": START + i, "latency_s": 1, "error": f"HTTP 500: cannot take {PROMPT!r}" if i % 2 else None}
    for i in range(400)
]


def write(path, rows):
    if path.suffix == ".parquet":
        pyarrow.parquet.write_table(pa.Table.from_pylist(rows), path)
    elif path.suffix == ".jsonl":
        path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    else:
        with path.open("w") as file:
            csv.writer(file).writerows([rows[0], *(row.values() for row in rows)])
    return path


@pytest.mark.parametrize("suffix", ["csv", "jsonl", "parquet"])
def test_a_finding_gives_the_status_alone(tmp_path, suffix):
    verdict = analyze([write(tmp_path / f"log.{suffix}", ROWS)], None, None, ReportFiles())
    assert "HTTP 500" in verdict.findings[0].message
    assert b"dropsy" not in msgspec.json.encode(verdict)


@pytest.mark.parametrize("cell", [PROMPT, "dropsy"])
@pytest.mark.parametrize("suffix", ["csv", "jsonl"])
async def test_a_watch_keeps_no_text_of_an_error_or_of_a_bad_cell(tmp_path, suffix, cell):
    log = write(tmp_path / f"log.{suffix}", [*ROWS, ROWS[0] | {"latency_s": cell}])
    async with watching(tmp_path / "out", log=log) as watch:
        await watch.says("ALERT")
    assert "column `latency_s`: the text there is not a number" in watch.said
    assert stored(tmp_path / "out", "SELECT DISTINCT error FROM requests") == [None, "HTTP 500"]
    assert b"dropsy" not in watch.said.encode() + (tmp_path / "out/run.sqlite").read_bytes()


@pytest.mark.parametrize("content", [f"timestamp,latency_s\n1,{PROMPT}\n", f"1,{PROMPT}\n"])
def test_a_refusal_quotes_no_sentence(tmp_path, content):
    (log := tmp_path / "log.csv").write_text(content)
    with pytest.raises(UsageError) as refusal:
        analyze([log], None, None, ReportFiles())
    assert "dropsy" not in str(refusal.value)
