import gzip
import json
import tracemalloc

import pytest

from alh.errors import UsageError
from alh.workload.spec import load_spec
from alh.workload.traces.formats import json_values
from alh.workload.traces.rows import TraceSettings
from alh.workload.traces.source import Trace
from tests.workload.traces.samples import chat, counts, described, jsonl, outline, plan_of, prompts

MOONCAKE = [outline(5000, [1, 2, 3], 1100), outline(5500, [1, 2, 4], 1200), outline(7000, [1, 2, 3], 1100)]


def totals(path):
    found = described(path)
    return found.format, found.requests, found.duration_s, found.input_tokens, found.output_tokens


def said(prompt):
    return [(message["role"], message["content"]) for message in prompt.messages]


def test_mooncake_is_in_milliseconds_and_blocks_of_512(tmp_path):
    path = jsonl(tmp_path, MOONCAKE)
    assert totals(path) == ("mooncake", 3, 2.0, 3400, 60)
    assert described(path).ideal_hit_rate == (1024 + 1100) / 3400


def test_bailian_is_in_seconds_and_its_ids_count_only_in_a_prefix(tmp_path):
    rows = [
        outline(time, ids, 40, chat_id=time, parent_chat_id=-1, type=kind)
        for time, ids, kind in ((60, [1, 2, 3], "text"), (61, [4, 5, 6], "file"), (62.5, [1, 5, 6], "text"))
    ]
    found = described(path := jsonl(tmp_path, rows))
    assert totals(path) == ("bailian", 3, 2.5, 120, 60)
    assert (found.ideal_hit_rate, counts(found)) == (16 / 120, {"text": 2, "file": 1})


@pytest.mark.parametrize(
    "text",
    [
        "TIMESTAMP,ContextTokens,GeneratedTokens\r\n2023-11-16 23:59:59.5000000,300,7\r\n"
        "2023-11-17 00:00:01.0000000,1200,9\r\n",
        "Our trace\n\nGeneratedTokens;Timestamp;ContextTokens\n7;16.11.2023 23:59:59,5;300\n"
        "9;17.11.2023 00:00:01;1200\n;;\n",
    ],
)
def test_azure(tmp_path, text):
    (path := tmp_path / "trace").write_text(text)
    assert totals(path) == ("azure", 2, 1.5, 1500, 16)
    assert described(path).ideal_hit_rate is None
    assert [prompt.cacheable_share for prompt in prompts(plan_of(path), 6)] == [0] * 6


def test_burstgpt_has_its_log_type_as_the_type_and_rows_of_failed_requests(tmp_path):
    (path := tmp_path / "trace").write_text(
        "Timestamp,Model,Request tokens,Response tokens,Total tokens,Log Type\n"
        "7,ChatGPT,400,30,430,Conversation log\n9,GPT-4,0,0,0,API log\n20,GPT-4,100,5,105,API log\n"
    )
    assert totals(path) == ("burstgpt", 3, 13, 500, 35)
    assert counts(described(path)) == {"API log": 2, "Conversation log": 1}
    failed = prompts(plan_of(path), 2)[1]
    assert (failed.max_tokens, bool(failed.text)) == (1, True)


def test_a_batch_row_is_sent_as_written_but_for_its_model(tmp_path):
    tools = [{"type": "function", "function": {"name": "look_up"}}]
    body = chat("Hello", system="Be brief.", model="other", n=3, temperature=0.7, tools=tools, max_tokens=9)
    rows = [
        {"custom_id": "a", "url": "/v1/chat/completions", "body": body},
        {"custom_id": "b", "url": "/v1/completions", "body": {"prompt": "Once upon"}},
    ]
    plan = plan_of(path := jsonl(tmp_path, rows), loop=False)
    first, second = prompts(plan)
    assert totals(path) == ("openai-batch", 2, None, None, None)
    assert (first.messages, first.text, first.max_tokens, first.users_own) == (body["messages"], "", 9, True)
    assert first.body == {"ignore_eos": None, "temperature": 0.7, "tools": tools}
    assert (second.api, second.text, second.max_tokens) == ("completions", "Once upon", 256)
    assert plan.sentinels(0)[0].body == {"tools": tools, "tool_choice": "none"}


def test_a_chat_loses_its_recorded_answer_and_half_an_emoji(tmp_path):
    [prompt] = prompts(plan_of(jsonl(tmp_path, [chat("Hi \ud83d \U0001f600", "Hello")]), loop=False))
    assert said(prompt) == [("user", "Hi ? \U0001f600")]


@pytest.mark.parametrize("indent", [None, 2])
def test_sharegpt_gives_a_request_for_each_turn(tmp_path, indent):
    turns = [("gpt", "cut off"), ("human", "A"), ("human", "B"), ("bard", "x" * 40), ("human", "C")]
    rows = [{"conversations": []}, {"conversations": [{"from": who, "value": text} for who, text in turns]}]
    (path := tmp_path / "trace").write_text(json.dumps(rows, indent=indent))
    first, second = prompts(plan_of(path, loop=False))
    assert (said(first), first.max_tokens) == ([("user", "A\n\nB")], 10)
    assert said(second) == [("user", "A\n\nB"), ("assistant", "x" * 40), ("user", "C")]
    assert described(jsonl(tmp_path, rows)) == described(path)


def test_spec_bench_has_categories_and_conversations(tmp_path):
    rows = [
        {"category": "math", "turns": ["1+1?", "And twice that?"], "reference": ["2", "4"]},
        {"category": "writing", "turns": ["Write.", "Again."]},
    ]
    found = described(path := jsonl(tmp_path, rows))
    sent = prompts(plan_of(path, loop=False))
    assert (found.rows, found.requests, counts(found)) == (2, 4, {"math": 2, "writing": 2})
    assert said(sent[1]) == [("user", "1+1?"), ("assistant", "2"), ("user", "And twice that?")]
    assert [role for role, text in said(sent[3]) if text] == ["user", "assistant", "user"]


def test_a_folder_has_a_prompt_in_each_file_and_a_type_in_each_subfolder(tmp_path):
    (tmp_path / "code").mkdir()
    (tmp_path / "code" / "up").symlink_to(tmp_path)
    for name in ("code/a.py", "code/b.py", "note.txt", ".hidden"):
        (tmp_path / name).write_text(f"about {name}\r\n", encoding="utf-16")
    assert counts(described(tmp_path)) == {"code": 2, "(mixed)": 1}
    assert said(prompts(plan_of(tmp_path), 1)[0]) == [("user", "about code/a.py\n")]


@pytest.mark.parametrize(
    "save",
    [
        lambda text: gzip.compress(text.encode()),
        lambda text: text.replace("\n", "\r\n\r\n").encode("utf-16"),
        lambda text: f"# exported\n{text}".replace("\n", "\r").encode("utf-8-sig"),
    ],
)
@pytest.mark.parametrize("read_chars", [7, 1000])
def test_how_a_file_is_saved_or_cut_into_reads_changes_nothing(tmp_path, monkeypatch, save, read_chars):
    expected = described(path := jsonl(tmp_path, MOONCAKE))
    monkeypatch.setattr(json_values, "_READ_CHARS", read_chars)
    path.write_bytes(save(path.read_text()))
    assert described(path) == expected


GOOD = json.dumps(outline(900_000, [1]))


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        (f'{GOOD}\n\n{{"timestamp": 1, "inp\n{GOOD}\n', "line 3: the row that starts here is not JSON"),
        (f"{GOOD}\n{GOOD.replace('512', '-1')}", "line 2 .*input_length"),
        (f"{GOOD}\n{GOOD.replace('900000', 'NaN')}", "line 2: .*NaN"),
        (f"{GOOD}\n{GOOD.replace('900000', '0')}", "line 2: .*sort the rows"),
        (f"{GOOD}\n{json.dumps(outline(900_000, [1, 2, 3], 48))}", "line 2 .*trace.block_tokens"),
        (f"[{GOOD},\n{GOOD},\n", "line 3: the array is never closed"),
        (f"{GOOD}\n7", "line 2: a row must be a JSON object"),
        ('{"riddle": "secret"}', "format has the fields 'riddle'; alh reads"),
        ('{"url": "/v1/embeddings", "body": {"input": "secret"}}', "line 1 .*`url`"),
        ('{"messages": [{"role": "assistant", "content": "secret"}]}', "line 1 .*nothing to answer"),
        ('{"turns": ' + "[" * 100_000, "line 1: "),
        (
            "TIMESTAMP,ContextTokens,GeneratedTokens\n1,5,5\n2,,5\n",
            "line 3, column `ContextTokens`.*whole number",
        ),
        ("TIMESTAMP,ContextTokens,GeneratedTokens\n45246.76,5,5\n45246.8,5,5\n", "spreadsheet days"),
        ("TIMESTAMP,ContextTokens,GeneratedTokens\n", "holds no requests"),
        ('{"conversations": [{"from": "hunam", "value": "secret"}]}', "line 1 .*`from` cannot be 'hunam'"),
        ("[]", "holds no requests"),
        ("", "is empty"),
    ],
    ids=range(17),
)
def test_a_bad_file_is_refused_before_the_run(tmp_path, text, problem):
    (path := tmp_path / "trace.jsonl").write_text(text)
    with pytest.raises(UsageError, match=f"trace.jsonl.*{problem}") as refusal:
        load_spec(str(path))
    assert "secret" not in str(refusal.value)


def test_a_row_past_the_limit_is_refused(tmp_path):
    path = jsonl(tmp_path, [chat("short"), chat("x" * json_values.MAX_ROW_CHARS)])
    with pytest.raises(UsageError, match=r"line 2: .*limit of 16,777,216 characters"):
        described(path)


def test_a_workload_file_written_as_json_is_no_trace(tmp_path):
    assert load_spec(str(jsonl(tmp_path, [{"tokens": {"shared": 99}}], "load.json"))).tokens.shared == 99


def test_an_array_on_one_line_is_streamed(tmp_path):
    row = {"conversations": [{"from": "human", "value": "word " * 4000}]}
    (path := tmp_path / "trace").write_text(json.dumps([row] * 1000))
    tracemalloc.start()
    try:
        assert sum(1 for _ in Trace(TraceSettings(path=str(path))).requests()) == 1000
        assert tracemalloc.get_traced_memory()[1] < path.stat().st_size / 5
    finally:
        tracemalloc.stop()
