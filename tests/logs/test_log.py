import gzip
import io
import json
import os
import subprocess
import sys
from datetime import UTC, datetime, timedelta

import pyarrow as pa
import pyarrow.parquet
import pytest

from alh.errors import UsageError
from alh.files import text as text_file
from alh.logs import request_log as log
from alh.logs.request_log import read_log
from tests.store.sample_runs import START, as_lists

HEADER = "timestamp,prompt_type,prompt_tokens,latency_s,error\n"
FIRST, SECOND = "1780000000.125,café,29123,1.234,\n", "1780000002.5,NA,,0.5,HTTP 500\n"
CLEAN = HEADER + FIRST + SECOND
EXPECTED = {
    "timestamp": [START + 0.125, START + 2.5],
    "prompt_type": ["café", "NA"],
    "prompt_tokens": [29123, None],
    "latency_s": [1.234, 0.5],
    "error": [None, "HTTP 500"],
}
ROWS = [dict(zip(EXPECTED, row, strict=True)) for row in zip(*EXPECTED.values(), strict=True)]
JSONL = "".join(f"{json.dumps(row)}\n" for row in ROWS)
GERMAN = CLEAN.replace(",", ";").replace(".", ",")


def parquet(**changes):
    stream = io.BytesIO()
    pyarrow.parquet.write_table(pa.table(EXPECTED | changes), stream)
    return stream.getvalue()


def with_times(first, second):
    return CLEAN.replace("1780000000.125", first).replace("1780000002.5", second)


@pytest.fixture
def read(tmp_path):
    def read(content):
        (tmp_path / "log").write_bytes(content.encode() if isinstance(content, str) else content)
        return as_lists(read_log(tmp_path / "log"))

    return read


SAME = {
    "clean": CLEAN,
    "semicolons": CLEAN.replace(",", ";"),
    "tabs": CLEAN.replace(",", "\t"),
    "bars": CLEAN.replace(",", "|"),
    "decimal commas": GERMAN,
    "decimal commas in one column": GERMAN.replace("0,125", "0.125").replace("2,5", "2.5"),
    "grouped with points": GERMAN.replace("29123", "29.123").replace("1780000000,", "1.780.000.000,"),
    "grouped with spaces": GERMAN.replace("29123", "29\u202f123"),
    "grouped with commas": CLEAN.replace("29123", '"29,123"'),
    "quoted decimal commas": "\n".join('"' + row.replace(";", '","') + '"' for row in GERMAN.splitlines()),
    "byte-order mark": CLEAN.encode("utf-8-sig"),
    "utf-16": CLEAN.encode("utf-16"),
    "windows-1252": CLEAN.encode("cp1252"),
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "no last newline": CLEAN.rstrip(),
    "header spelling": " TimeStamp ,Prompt Type,promptTokens,Latency (s),ERROR\n" + FIRST + SECOND,
    "title rows": "sep=,\nRequests by timestamp, May\n\n" + CLEAN,
    "blank rows": HEADER + "\n" + FIRST + ",,,,\n  \n# a comment\n" + SECOND + "\n\n",
    "joined files": HEADER + FIRST + "\ufeff" + HEADER + SECOND,
    "comments that name the time": HEADER + FIRST + "# timestamp\n# sorted by,timestamp\n" + SECOND,
    "markdown fence": f"```csv\n{CLEAN}```\n",
    "out of order": HEADER + SECOND + FIRST,
    "padding": CLEAN.replace(",", " , "),
    "other columns": "".join(
        f"{role},{line}\n" for role, line in zip(["role", "a", "b"], CLEAN.splitlines(), strict=True)
    ),
    "trailing separators": HEADER + (FIRST + SECOND).replace("\n", ",\n"),
    "trimmed rows": CLEAN.replace(",\n", "\n"),
    "null words": CLEAN.replace(",,", ",N/A,").replace(",\n", ",null\n"),
    "counts as floats": CLEAN.replace("29123", "29123.0"),
    "milliseconds": with_times("1780000000125", "1780000002500"),
    "nanoseconds": with_times("1780000000125000000", "1780000002500000000"),
    "iso": with_times("2026-05-28T20:26:40.125Z", "2026-05-28T22:26:42.5+02:00"),
    "iso without a zone": with_times("2026-05-28 20:26:40.125", "2026-05-28 20:26:42.500"),
    "iso and epoch": with_times("2026-05-28 20:26:40.125 UTC", "1780000002.5"),
    "local dates": with_times("28.05.2026 20:26:40.125", "5/28/2026 8:26:42.5 PM"),
    "month names": with_times("28 May 2026 20:26:40.125 PM", '"May 28, 2026 8:26:42.5 pm"'),
    "zones in words": with_times('"2026/05/28 20:26:40,125 GMT"', "28.5.2026 22:26:42.5 +0200"),
    "gzip": gzip.compress(CLEAN.encode()),
    "jsonl": JSONL,
    "jsonl as saved": ("\n" + JSONL.replace("\n", "\r\n\r\n")).encode("utf-8-sig"),
    "jsonl joined, the last file empty": "\ufeff" + JSONL.replace("\n", "\r\ufeff"),
    "jsonl below comments": "# exported\n\n// by the gateway\n" + JSONL,
    "jsonl in a markdown fence": f"```json\n{JSONL}```\n",
    "jsonl with NaN": JSONL.replace("null", "NaN"),
    "jsonl with mixed keys and types": JSONL.replace("prompt_type", "Prompt Type", 1).replace("0.5", '"0.5"'),
    "jsonl with false": JSONL.replace('"error": null', '"error": false'),
    "a json array": json.dumps(ROWS, indent=2),
    "jsonl gzip": gzip.compress(JSONL.encode()),
    "parquet": parquet(),
    "parquet gzip": gzip.compress(parquet()),
    "parquet with rich types": parquet(
        timestamp=[datetime.fromtimestamp(time, UTC) for time in EXPECTED["timestamp"]],
        prompt_type=pa.array(EXPECTED["prompt_type"], pa.large_string()).dictionary_encode(),
        latency_s=[timedelta(seconds=seconds) for seconds in EXPECTED["latency_s"]],
        cached_tokens=[None, None],
    ),
}


@pytest.mark.parametrize("form", SAME)
def test_a_file_as_people_save_it_reads_like_a_clean_one(read, form):
    columns = read(SAME[form])
    assert {name: columns[name] for name in EXPECTED} == EXPECTED
    assert columns["spec_steps"] == [None, None]
    assert columns["role"] == ["traffic", "traffic"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "is empty"),
        ("time,tokens\n1,2\n", "no header row with a `timestamp` column.*'time,tokens'"),
        ("timestamp,Time Stamp\n", "line 1: columns 1 and 2 are both `timestamp`"),
        ("Title\n\n" + CLEAN.replace("0.5", "slow"), "line 5, column `latency_s`: 'slow' is not a number"),
        (
            CLEAN.replace("café", '"a\nb"').replace("0.5", "-1"),
            "line 4, column `latency_s`: '-1' is negative",
        ),
        (CLEAN.replace("0.5", "inf"), "line 3, column `latency_s`.*finite"),
        (CLEAN.replace("0.5", "1e9"), "line 3, column `latency_s`.*longer than a day"),
        (CLEAN.replace("29123", "29.123"), "line 2, column `prompt_tokens`.*not a whole number"),
        (CLEAN.replace("0.5", '"0,5"'), "line 2, column `latency_s`.*decimal or a thousands"),
        (CLEAN.replace("1.234", '"1,25"'), "line 2, column `latency_s`.*decimal mark is `.`"),
        ("timestamp;latency_s\n1780000000;1.234\n", "line 2, column `latency_s`.*decimal or a thousands"),
        (CLEAN.replace("0.5", "0,5"), "line 3, column 6: the row has 6 cells"),
        (CLEAN.replace("1.234", "1,234"), "line 2, column 6: the row has 6 cells"),
        (CLEAN + "1780000003,caf", "line 4, column `prompt_tokens`: the row ends"),
        (CLEAN.replace("HTTP", '"HTTP'), "line 3: a quote opens here"),
        (HEADER + '1,"caf\n2,a,,,\n3,"b",,,\n', "line 2: a quote opens here"),
        (CLEAN + "timestamp,prompt_type,latency_s,prompt_tokens,error\n", "line 4: this header has other"),
        ("# timestamp,ttft_s\n1,1\n# timestamp,latency_s\n2,9\n", "line 3: this header has other"),
        (CLEAN + "error,timestamp\n", "line 4: this header has other"),
        (with_times("05.28.2026 10:00", ""), "line 2.*day or its month first"),
        (with_times("2026-05-28 20:26:40 +" + "9" * 30 + ":00", ""), "line 2.*not a time"),
        (with_times("28/05/26 10:00", ""), "line 2.*four-digit year"),
        (with_times("May 28 20:26:40", ""), "line 2.*four-digit year"),
        (with_times("2026-05-28 20:26:40 UTC+2", ""), "line 2.*not a time"),
        (with_times("28 May 2026 20:26:40 EST", ""), "line 2, column `timestamp`"),
        (with_times("1780000000", ""), "line 3, column `timestamp`: an empty cell"),
        (with_times("1780000000", "0"), "line 3, column `timestamp`.*400 days"),
        (with_times("01/02/2026 10:00", ""), "line 2, column `timestamp`.*day or its month first"),
        (with_times("2026-05-28T20:26:40Z", "2026-05-28T20:26:41"), "line 3.*time zone"),
        (with_times("2026-05-28", "2026-05-28"), "line 2.*time of day"),
        (with_times("2026-13-28T20:26:40", ""), "line 2.*not a time"),
        (with_times("20260528202640", "20260528202641"), "line 2.*not a time"),
        (with_times("1.78E+09", "1.78E+09"), "line 2.*rounded by a spreadsheet"),
        (with_times("46170.85", "46170.86"), "spreadsheet days"),
        ("timestamp,alh_role\n1,user\n", "line 2, column `alh_role`: 'user' is not one of traffic"),
        (
            "timestamp,prompt_type\n" + "".join(f"1,{i}\n" for i in range(1001)),
            "line 1002.*1,000 prompt types",
        ),
        (CLEAN.replace("café", "x" * 1001), "line 2.*1,000 characters"),
        (CLEAN + "x" * 2**21, "line 4: the line is longer than the limit"),
        (JSONL + '\n{"timestamp": 17', "line 4, column 17: not JSON"),
        (JSONL + "[1]\n", "line 3, column 1: each line must hold one JSON object"),
        (JSONL + '{"when": 1}\n', "line 3, column `timestamp`: an empty cell"),
        (JSONL + '{"timestamp": 1, "Timestamp": 2}\n', "line 3: two keys are both"),
        (JSONL + '{"timestamp": 1780000003, "latency_s": Infinity}', "line 3, column `latency_s`.*finite"),
        (JSONL + '{"timestamp":' + "[" * 100_000, "line 3: a value is too deeply nested"),
        (JSONL + '{"a":' + "[" * 100_000, "line 3: a value is too deeply nested"),
        (JSONL.replace("29123", "true"), "line 1, column `prompt_tokens`: '[Tt]rue' is not a number"),
        (parquet(latency_s=[1, -1]), "row 2, column `latency_s`"),
        (parquet(latency_s=[True, False]), "row 1, column `latency_s`.*not a number"),
        (parquet(timestamp=pa.array([1, 10**18 + 1], pa.timestamp("ns"))), "row 2.*400 days"),
        (parquet(timestamp=pa.array([1, 10**15], pa.timestamp("ms", "UTC"))), "row 2.*400 days"),
        (parquet(prompt_tokens=pa.array([1, 2], pa.duration("ns"))), "row 1.*not a number"),
        (json.dumps(ROWS, indent=2)[:-9], "line 14: the file is cut short"),
        (parquet()[:-20], "cannot read"),
        (gzip.compress(CLEAN.encode(), mtime=0)[:-12], "cannot read"),
        (b"PK\x03\x04", "workbook or an archive"),
    ],
    ids=lambda value: value[:40] if isinstance(value, str) else "bytes",
)
def test_what_is_wrong_or_ambiguous_is_named(read, content, message):
    with pytest.raises(UsageError, match=message):
        read(content)


def test_json_values_of_any_type_can_be_text(read):
    rows = [{"prompt_type": 7, "error": {"code": 500}}, {"prompt_type": "\udc00", "error": {}}]
    for chosen in (rows, rows[:1], rows[1:]):
        columns = read("".join(f"{json.dumps(row | {'timestamp': 1})}\n" for row in chosen))
        expected = [("7", "HTTP 500") if row is rows[0] else ("?", None) for row in chosen]
        assert list(zip(columns["prompt_type"], columns["error"], strict=True)) == expected


@pytest.mark.parametrize("ending", ["", ",", ",,"])
def test_a_type_that_begins_like_a_comment_is_a_request(read, ending):
    content = f"prompt_type,timestamp,ttft_s,error\n# part 1, of 2\n#help,1,0.5{ending}\n"
    assert read(content)["prompt_type"] == ["#help"]


def test_a_cell_of_several_lines_may_be_padded(read):
    assert read('timestamp , prompt_type , ttft_s\n1 , "a ""b"" ,\nc" , 2\n')["prompt_type"] == ['a "b" ,\nc']


def test_a_count_with_a_fraction_can_only_be_grouped(read):
    assert read("timestamp;prompt_tokens\n1780000000;29.123\n")["prompt_tokens"] == [29123]


@pytest.mark.parametrize("block_chars", range(60, 75))
def test_rows_and_line_numbers_do_not_depend_on_where_blocks_end(read, monkeypatch, block_chars):
    monkeypatch.setattr(text_file, "MAX_LINE_CHARS", block_chars)
    rows = [f'{i},"a\r\n\r\n1,b",\r\n' if i % 3 else f'{i},5" disk,{i // 9 or ""}\r\n' for i in range(30)]
    content = "timestamp,prompt_type,spec_steps\r\n" + "".join(rows)
    columns = read(content)
    assert columns["prompt_type"] == ['5" disk', "a\r\n\r\n1,b", "a\r\n\r\n1,b"] * 10
    assert columns["spec_steps"][::9] == [None, 1, 2, 3]
    with pytest.raises(UsageError, match="line 72, column `timestamp`"):
        read(content + "soon,a,1\r\n")


def test_a_header_alone_is_a_log_with_no_requests(read):
    assert read(HEADER)["timestamp"] == []


def test_too_many_requests_are_refused(read, monkeypatch):
    monkeypatch.setattr(log, "MAX_REQUESTS", 1)
    with pytest.raises(UsageError, match="limit of 1 requests"):
        read(CLEAN)


def test_a_nearly_right_heading_is_pointed_out(read, caplog):
    assert read("timestamp,promt_type,user\n1,a,x\n")["prompt_type"] == ["all"]
    [warning] = caplog.messages
    assert "'promt_type' is not read; is it `prompt_type`?" in warning


def test_plain_logs_are_read_without_importing_pandas(tmp_path):
    (tmp_path / "csv").write_text(CLEAN)
    (tmp_path / "jsonl").write_text(JSONL)
    script = (
        "import pathlib, sys; from alh.logs.request_log import read_log; "
        "print(*(len(read_log(path)) for path in pathlib.Path(sys.argv[1]).iterdir()), 'pandas' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", script, tmp_path], text=True) == "2 2 False\n"


def test_a_log_can_come_through_a_pipe(tmp_path):
    reading, writing = os.pipe()
    os.write(writing, CLEAN.encode())
    os.close(writing)
    assert len(read_log(tmp_path / f"/dev/fd/{reading}")) == 2
    os.close(reading)


@pytest.mark.parametrize("cell", ["#VALUE!", "#DIV/0!", "#NAME?", "#N/A", "########"])
def test_a_spreadsheet_error_in_the_first_column_is_no_comment(read, cell):
    with pytest.raises(UsageError, match="line 2, column `timestamp`"):
        read(with_times(cell, "1780000002.5"))


@pytest.mark.parametrize("counts", [[3, 0, 5], [3.0, 0.0, 5.0], ["3", "0", "5"], "[3 0 5]"])
def test_a_histogram_may_hold_floats_or_text(read, counts):
    line = json.dumps({"timestamp": START, "acceptance_histogram": counts})
    assert read(line)["acceptance_histogram"] == [(3, 0, 5)]
