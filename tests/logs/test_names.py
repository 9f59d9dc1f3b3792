import io
import json

import pyarrow as pa
import pyarrow.parquet
import pytest

from alh import api
from alh.errors import UsageError
from alh.logs.request_log import read_log
from tests.store.sample_runs import START, as_lists

COUNTS = {
    "prompt_tokens": 100,
    "output_tokens": 21,
    "cached_tokens": 64,
    "spec_steps": 8,
    "accepted_tokens": 12,
}
TIMES = {"timestamp": START, "ttft_s": 0.25, "latency_s": 1.5}
USAGE = {"prompt_tokens": 100, "completion_tokens": 21, "prompt_tokens_details": {"cached_tokens": 64}}
METRICS = {"speculative_decoding": {"num_spec_steps": 8, "num_accepted_draft_tokens": 12}}
TOKENS = {"input_tokens": 100, "completion_tokens": 21, "num_cached_tokens": 64}


def as_jsonl(rows):
    return "".join(f"{json.dumps(row)}\n" for row in rows).encode()


def as_csv(rows):
    def cell(value):
        return (
            '"' + json.dumps(value).replace('"', '""') + '"' if isinstance(value, dict | list) else str(value)
        )

    return "\n".join([",".join(rows[0]), *(",".join(map(cell, row.values())) for row in rows)]).encode()


def as_parquet(rows):
    pyarrow.parquet.write_table(pa.Table.from_pylist(rows), stream := io.BytesIO())
    return stream.getvalue()


def as_array(rows):
    return json.dumps(rows, indent=2).encode()


@pytest.fixture
def write(tmp_path):
    def write(rows, form=as_jsonl, name="log"):
        (tmp_path / name).write_bytes(form(rows))
        return tmp_path / name

    return write


def steady(**columns):
    return [
        {"timestamp": START + i / 10, "latency_s": 0.5, "output_tokens": 21} | columns for i in range(320)
    ]


@pytest.mark.parametrize("form", [as_jsonl, as_csv, as_parquet, as_array])
@pytest.mark.parametrize(
    "row",
    [
        TIMES | {"usage": USAGE, "metrics": METRICS},
        TIMES | {"metadata": {"usage": USAGE, "metrics": METRICS}},
        TIMES | TOKENS | {"num_spec_steps": 8, "num_accepted_draft_tokens": 12},
        TIMES | TOKENS | {"acceptance_length": 2.5},
        TIMES | TOKENS | {"acceptance_histogram": [2, 0, 6]},
        COUNTS | {"time": START, "ttft_ms": 250, "duration_ms": 1500},
        COUNTS | {"start_time": START, "first_token_at": START + 0.25, "end_time": START + 1.5},
        {"created": 5, "completion_tokens": 7, "latency_ms": "slow", "usage": {"prompt_tokens": 1}}
        | TIMES
        | COUNTS,
    ],
)
def test_the_usual_names_and_nested_forms_are_read(write, form, row):
    [request] = read_log(write([row], form)).records()
    assert {name: getattr(request, name) for name in TIMES | COUNTS} == TIMES | COUNTS


@pytest.mark.parametrize(
    ("column", "good", "bad", "error"),
    [
        ("status_code", 200, 503, "HTTP 503"),
        ("status_code", 200, 0, "the answer ended early"),
        ("status", "200 OK", "429 Too Many Requests", "HTTP 429"),
        ("status", "success", "failure", "failed"),
        ("success", True, False, "failed"),
        ("is_error", 0, 1, "failed"),
        ("finish_reason", "length", "error", "failed"),
    ],
)
def test_a_status_tells_the_failures(write, column, good, bad, error):
    rows = [{"timestamp": START, column: good}, {"timestamp": START + 1, column: bad}]
    assert as_lists(read_log(write(rows, as_csv)))["error"] == [None, error]


@pytest.mark.parametrize(
    ("columns", "signal"),
    [
        ({"draft_acceptance_rate": 0.5}, "acceptance_length"),
        ({"spec_steps": 8}, "acceptance_length"),
        ({"acepted_tokens": 8}, "acceptance_length"),
        ({"engine": {"kv": {"cacheReadTokens": 64}}}, "cache_hit_rate"),
        ({"cached_tokens": 64}, "cache_hit_rate"),
        ({"ttft": 250}, "time_to_first_token"),
        ({"upstream_status": 502}, "errors"),
        ({"status": "purple"}, "errors"),
    ],
)
def test_evidence_that_is_not_read_forbids_a_pass(write, columns, signal):
    verdict = api.analyze(write(steady(**columns)))
    assert verdict.verdict == "inconclusive"
    assert [entry.signal for entry in verdict.coverage if entry.state == "unchecked"] == [signal]
    assert next(iter(columns)) in verdict.summary
    assert "--column" in verdict.summary


def test_columns_that_are_no_evidence_leave_the_pass(write):
    others = {
        "model": "m",
        "accept": "*/*",
        "cache_control": "none",
        "cpu_usage": 3,
        "ttft": None,
        "max_latency": 9,
    }
    assert api.analyze(write(steady(**others))).verdict == "pass"


def test_a_column_is_named_or_dismissed_by_its_option(write):
    log = write(steady(kv={"hit": 64, "asked": 128}, ttft=250, draft_share=0.5))
    options = ["cached_tokens=kv.hit", "prompt_tokens=kv.asked", "ttft_ms=ttft", "spec_steps="]
    verdict = api.analyze(log, column=options)
    assert (verdict.verdict, verdict.types["all"].cache_hit_rate) == ("pass", 0.5)
    assert verdict.performance.ttft_s.mean == 0.25


def test_evidence_that_the_baseline_could_not_give_forbids_a_pass(write):
    verdict = api.analyze(write(steady()), baseline=write(steady(accept_rate=0.5), name="old"))
    assert verdict.verdict == "inconclusive"
    assert "old, `accept_rate`" in verdict.summary


@pytest.mark.parametrize(
    ("row", "option", "message"),
    [
        (TIMES, "tokens=a", "no column 'tokens'"),
        (TIMES, "cached_tokens", "NAME=PATH"),
        (TIMES | {"kv": {"hits": 1}}, "cached_tokens=kv.hit", "no such column; is it 'kv.hits'"),
        ({"time": 1.5, "latency_s": 1}, (), "could be a duration"),
        ({"timestamp": START, "end_time": START - 1}, (), "before the request was sent"),
        (TIMES | TOKENS | {"acceptance_length": 0.6}, (), "under 1"),
        ({"Time": START, "Acceptance length": 3}, (), "watch --prometheus"),
    ],
)
def test_what_cannot_be_right_is_refused(write, row, option, message):
    with pytest.raises(UsageError, match=message):
        api.analyze(write([row], as_jsonl if "kv" in row else as_csv), column=option)


def test_types_that_look_alike_are_one(write):
    rows = [{"timestamp": START, "prompt_type": name} for name in ("café bot", "cafe\u0301\xa0bot")]
    assert set(read_log(write(rows)).prompt_type) == {"café bot"}
