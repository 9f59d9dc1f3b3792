import gzip
import json
import random

import pytest

from alh import api
from alh.errors import UsageError
from alh.logs import json_stream
from alh.logs.request_log import read_log
from tests.store.sample_runs import START, as_lists

NS = int(START) * 10**9
SENT = ("2026-05-28T20:26:40Z", "2026-05-28T20:26:50Z")


def lines(rows):
    return "".join(f"{json.dumps(row)}\n" for row in rows)


def aiperf_record(at_s=0.0, accepted=12, error=None, **metadata):
    counts = {"input_sequence_length": 90, "usage_prompt_tokens": 100, "usage_completion_tokens": 21}
    counts |= {"spec_decode_steps": 20 - accepted, "spec_decode_accepted_draft_tokens": accepted}
    metrics = {tag: {"value": count, "unit": "tokens"} for tag, count in counts.items()}
    metrics |= {
        "time_to_first_token": {"value": 250, "unit": "ms"},
        "request_latency": {"value": 1500, "unit": "ms"},
    }
    times = {"request_start_ns": NS + int(at_s * 1e9), "request_end_ns": NS + int((at_s + 2) * 1e9)}
    return {"metadata": times | metadata, "metrics": {} if error else metrics, "error": error}


def guidellm_request(at_s, error=None):
    times = {"request_start": START + at_s, "first_token_iteration": START + at_s + 0.25}
    return {
        "request_args": "a prompt",
        "info": {"error": error, "timings": times | {"request_end": START + at_s + 1.5}},
        "input_metrics": {"text_tokens": 100},
        "output_metrics": {"text_tokens": 21},
    }


def span(at_s, name="chat m", trace="", status=1, **attributes):
    attributes = {"gen_ai.usage.input_tokens": 100, "gen_ai.usage.output_tokens": 21} | attributes
    return {
        "traceId": trace or f"t{at_s}",
        "name": name,
        "startTimeUnixNano": str(NS + at_s * 10**9),
        "endTimeUnixNano": str(NS + at_s * 10**9 + 1_500_000_000),
        "attributes": [
            {"key": key, "value": {"stringValue": str(value)}} for key, value in attributes.items()
        ],
        "status": {"code": status},
    }


def otlp(*spans):
    return json.dumps({"resourceSpans": [{"resource": {}, "scopeSpans": [{"spans": spans}]}]})


BENCH = {
    "date": "20260528-202650", "model_id": "m", "num_prompts": 2, "input_lens": [100, 100], "output_lens": [21, 0],
    "ttfts": [0.25, 0.0], "itls": [[0.15625] * 8, []], "start_times": [70.0, 80.0], "generated_texts": ["a", ""],
    "errors": ["", "Internal Server Error"], "spec_decode_num_drafts": 8, "spec_decode_accepted_tokens": 12,
}  # fmt: skip
GUIDELLM = {
    "successful": [guidellm_request(0)],
    "errored": [guidellm_request(10, "HTTP 500")],
    "incomplete": [],
}
LITELLM = {
    "call_type": "acompletion", "startTime": START, "completionStartTime": START + 0.25, "endTime": START + 1.5,
    "prompt_tokens": 100, "completion_tokens": 21, "cache_hit": "None", "status": "success", "metadata": "{}",
}  # fmt: skip
LITELLM_FAILURE = LITELLM | {
    "startTime": START + 10, "completionStartTime": START + 11, "endTime": START + 11, "status": "failure",
    "metadata": json.dumps({"error_information": {"error_code": "500", "error_message": "a prompt"}}),
}  # fmt: skip
ENVOY = {
    "start_time": SENT[0], "duration": "1500", "response_code": 200, "response_flags": "-",
    "gen_ai.usage.input_tokens": "100", "gen_ai.usage.output_tokens": "21",
}  # fmt: skip
# In each, a success and then a failure.
FILES = {
    "aiperf": lines([aiperf_record(), aiperf_record(10, error={"code": 500, "message": "a prompt"})]),
    "guidellm": json.dumps(
        {"metadata": {"guidellm_version": "0.8.1"}, "benchmarks": [{"requests": GUIDELLM}]}
    ),
    "vllm bench": json.dumps(BENCH),
    "litellm": lines([LITELLM, LITELLM_FAILURE]),
    "litellm's api": json.dumps([LITELLM, LITELLM_FAILURE]),
    "envoy": lines([ENVOY, ENVOY | {"start_time": SENT[1], "response_code": 500}]),
    "otlp": otlp(span(0), span(10, status=2, **{"error.type": "500"})),
}
SAVED = {
    "as written": str.encode,
    "by Windows": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "by jq": lambda text: "\n".join(
        json.dumps(json.loads(line), indent=2) for line in text.splitlines()
    ).encode(),
    "in a fence": lambda text: f"```json\n{text}\n```\n".encode("utf-8-sig"),
    "gzipped": lambda text: gzip.compress(text.encode()),
}


@pytest.fixture
def write(tmp_path):
    def write(content, name="file"):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return tmp_path / name

    return write


@pytest.mark.parametrize("saved", SAVED)
@pytest.mark.parametrize("tool", FILES)
def test_each_tools_file_gives_its_requests(write, monkeypatch, tool, saved):
    monkeypatch.setattr(json_stream, "_READ_CHARS", 7)
    good, bad = read_log(write(SAVED[saved](FILES[tool]))).records()
    assert (good.timestamp, good.latency_s, good.prompt_tokens, good.output_tokens) == (START, 1.5, 100, 21)
    assert good.ttft_s == (None if tool in ("envoy", "otlp") else 0.25)
    assert (good.error, bad.error, bad.timestamp) == (None, "HTTP 500", START + 10)


@pytest.mark.parametrize("tool", FILES)
def test_a_file_that_is_cut_short_is_refused(write, tool):
    text = FILES[tool].rstrip()
    for end in range(len(text) - 100, len(text), 9):
        with pytest.raises(UsageError, match=r"line \d.*(cut short|whole object)"):
            read_log(write(text[:end]))


def test_warm_ups_and_cancelled_requests_are_no_traffic(write):
    records = [
        aiperf_record(benchmark_phase="warmup"),
        aiperf_record(1, was_cancelled=True),
        aiperf_record(2),
    ]
    assert as_lists(read_log(write(lines(records))))["role"] == ["warmup", "cancelled", "traffic"]


def test_envoy_tells_a_broken_stream_from_a_client_that_left(write):
    rows = [ENVOY | {"response_flags": "UC"}, ENVOY | {"response_flags": "DC", "response_code": 0}]
    columns = as_lists(read_log(write(lines(rows))))
    assert (columns["error"], columns["role"]) == (["the answer ended early", None], ["traffic", "cancelled"])


def test_litellms_unstreamed_and_cached_answers_time_no_token(write):
    rows = [LITELLM | {"completionStartTime": START + 1.5}, LITELLM | {"cache_hit": "True"}]
    columns = as_lists(read_log(write(lines(rows))))
    assert (columns["ttft_s"], columns["latency_s"]) == ([None, None], [None, 1.5])


def test_a_request_with_spans_from_several_services_counts_once(write):
    agent = span(0, "agent", **{"gen_ai.operation.name": "invoke_agent", "gen_ai.usage.input_tokens": 200})
    spans = span(0, "llm_request", "a"), span(0, "chat m", "a"), span(5, "llm_request", "a"), agent
    assert as_lists(read_log(write(otlp(*spans))))["timestamp"] == [START, START + 5]


def test_spans_of_no_trace_are_requests_of_their_own(write):
    spans = (span(at_s, name) | {"traceId": ""} for at_s, name in ((0, "chat a"), (5, "chat b")))
    assert as_lists(read_log(write(otlp(*spans))))["timestamp"] == [START, START + 5]


@pytest.mark.parametrize("order", [sorted, reversed])
def test_a_benchmarks_keys_may_come_in_any_order(write, order):
    assert len(read_log(write(json.dumps(dict(order(BENCH.items())))))) == 2


def test_a_benchmarks_totals_are_shared_out_only_if_its_chunks_are_its_steps(write):
    assert api.analyze(write(json.dumps(BENCH))).types["all"].acceptance_length == 2.5
    verdict = api.analyze(write(json.dumps(BENCH | {"spec_decode_num_drafts": 4})))
    assert verdict.types["all"].acceptance_length is None
    assert any("length of 4.00 for the run" in entry.detail for entry in verdict.coverage)


def test_appended_results_are_one_log(write):
    log = read_log(write(lines([BENCH, BENCH | {"date": "20260528-202750"}])))
    assert as_lists(log)["timestamp"] == [START, START + 10, START + 60, START + 70]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ({key: BENCH[key] for key in ("date", "model_id", "num_prompts")}, "--save-detailed"),
        (BENCH | {"ttfts": [1]}, "differ in length"),
        ({"aiperf_version": "0.13.0", "request_latency": {}}, "profile_export.jsonl"),
        (aiperf_record(request_start_ns="soon"), "line 1: Expected `int`"),
        ({"spans": [{"name": "GET /"}]}, "no span of a model's answer"),
    ],
)
def test_a_file_that_holds_too_little_says_what_to_give(write, content, message):
    with pytest.raises(UsageError, match=message):
        read_log(write(json.dumps(content)))


def test_results_serve_as_a_baseline_and_in_a_comparison(write):
    def run(name, accepted, gap_s=0.5):
        rng = random.Random(name)
        return write(lines(aiperf_record(i * gap_s, accepted + rng.randint(-1, 1)) for i in range(320)), name)

    old, same, worse = run("old", 12), run("same", 12), run("worse", 9)
    assert api.analyze(same, baseline=old).verdict == api.compare(old, same).verdict == "pass"
    for verdict in (api.analyze(worse, baseline=old), api.compare(old, worse)):
        assert [finding.signal for finding in verdict.findings] == ["acceptance_length"]
    with pytest.raises(UsageError, match="their loads differ"):
        api.compare(old, run("busier", 12, gap_s=0.1))
