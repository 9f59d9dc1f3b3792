"""Other tools' datasets give the requests that those tools would send."""

import json

import pyarrow as pa
import pyarrow.parquet
import pytest

from alh.errors import UsageError
from alh.server.request import Request
from alh.workload.spec import load_spec
from alh.workload.traces.formats import aiperf, json_values
from tests.workload.traces.samples import chat, counts, described, jsonl, outline, plan_of, prompts

FUNCTION = {"name": "tides", "parameters": {"type": "object"}}
TOOLS = [{"type": "function", "function": FUNCTION}]
HELLO = [{"role": "user", "content": "Hello"}]


def sent(path, **settings):
    """Each request's body, less what alh puts into all."""
    plan = plan_of(path, loop=False, **settings)
    bodies = [json.loads(Request(prompt=p, model="m", api=p.api or "chat").body()) for p in prompts(plan)]
    return [
        {k: v for k, v in body.items() if k not in ("model", "stream", "stream_options")} for body in bodies
    ]


def roles(body):
    return [message["role"] for message in body["messages"]]


def written(folder, name, text, encoding="utf-8"):
    (folder / name).write_bytes(text.encode(encoding))
    return folder / name


@pytest.mark.parametrize(
    ("row", "body"),
    [
        ({"prompt": "Hello", "output_tokens": 12}, {"messages": HELLO, "max_tokens": 12}),
        ({"prompt": "Hello", "completion": "Hi", "id": 7, "top_k": 5}, {"prompt": "Hello", "top_k": 5}),
        (
            {"system_prompt": "Be brief.", "prompt": "Hello", "output_tokens_count": 9},
            chat("Hello", system="Be brief.", max_tokens=9, ignore_eos=True),
        ),
        (
            {"question": "Hello", "answer": "Hi", "tools": json.dumps([FUNCTION])},
            {"messages": HELLO, "tools": TOOLS, "tool_choice": "required"},
        ),
        ({"text": "Hello", "output_length": 20}, {"messages": HELLO, "max_tokens": 20}),
        ({"text_input": "Hello", "extra": {"odd": 1}}, {"messages": HELLO, "odd": 1}),
        (
            {"texts": ["A", {"name": "more", "contents": ["B"]}]},
            chat([{"type": "text", "text": "A"}, {"type": "text", "text": "B"}]),
        ),
        (
            {"payload": {"prompt": "Hello", "odd": 1, "max_tokens": 3}},
            {"prompt": "Hello", "odd": 1, "max_tokens": 3},
        ),
        (
            chat("Hello", timestamp=0, output_length=12, extra={"temperature": 0.7}),
            {"messages": HELLO, "max_tokens": 12, "temperature": 0.7},
        ),
        (
            {
                "messages": [
                    {"role": "user", "content": [{"type": "text", "value": "Hello"}], "loss_weight": 0}
                ],
                "tools": json.dumps(TOOLS),
            },
            chat([{"type": "text", "text": "Hello"}], tools=TOOLS),
        ),
        (
            {"instruction": "Add.", "input": "1, 2", "output": "3", "history": [["Hello", "Hi"]]},
            chat("Hello", "Hi", "Add.\n1, 2"),
        ),
        ({"body": {"prompt": "Hello", "output_tokens": 1}}, {"prompt": "Hello", "output_tokens": 1}),
        (
            {
                "url": "/v1/responses",
                "body": {"input": "Hello", "instructions": "Be brief.", "max_output_tokens": 9},
            },
            chat("Hello", system="Be brief.", max_tokens=9),
        ),
    ],
    ids=range(13),
)
def test_a_row_means_what_it_does_in_its_tool(tmp_path, row, body):
    assert sent(jsonl(tmp_path, [row])) == [{"max_tokens": 256, "temperature": 0} | body]


def test_what_is_left_out_is_named_and_literal_sends_it(tmp_path):
    path = jsonl(tmp_path, [chat("Hello", source="web")])
    assert "are not sent: 'source'." in described(path).notes[-1]
    assert "are not sent: 'source'." in plan_of(path).notices[0]
    assert sent(path, literal=True)[0]["source"] == "web"


def test_a_run_is_no_baseline_for_one_that_reads_its_file_in_another_way(tmp_path):
    def is_one_workload(row):
        path = jsonl(tmp_path, [row])
        return plan_of(path).workload_digest == plan_of(path, literal=True).workload_digest

    assert is_one_workload(chat("Hello", source="web"))
    assert not is_one_workload({"prompt": "Hello", "output_tokens": 12})


def test_sharegpt_calls_its_tools(tmp_path):
    call = {"name": "tides", "arguments": {"port": "Ayr"}}
    turns = [("human", "When?"), ("function_call", json.dumps([call, call])), ("observation", '["six", 7]')]
    row = {
        "conversations": [{"from": who, "value": text} for who, text in turns],
        "tools": json.dumps([FUNCTION]),
    }
    first, second = sent(path := jsonl(tmp_path, [row]))
    _, answer, *results = second["messages"]
    assert first["tools"] == second["tools"] == TOOLS
    assert answer["tool_calls"][0]["function"] == {"name": "tides", "arguments": '{"port": "Ayr"}'}
    assert results == [
        {"role": "tool", "tool_call_id": call["id"], "content": text}
        for call, text in zip(answer["tool_calls"], ["six", "7"], strict=True)
    ]
    as_text = sent(path, literal=True)[1]
    assert (roles(as_text), "tools" in as_text) == (["user", "assistant", "user"], False)


@pytest.mark.parametrize(
    "rows",
    [
        [{"question_id": "q", "messages": [*HELLO, {"role": "user", "content": "Again"}]}],
        [{"turns": [{"text": "Hello"}, {"text": "Again", "delay": 5}]}],
        [{"session_id": "a", "text_input": "Hello"}, {"session_id": "a", "text_input": "Again"}],
        [{"prompt_1": "Again", "prompt_0": "Hello"}],
    ],
    ids=range(4),
)
def test_each_turn_is_a_request_with_its_history(tmp_path, rows):
    first, second = sent(jsonl(tmp_path, rows))
    assert (first["messages"], roles(second)) == (HELLO, ["user", "assistant", "user"])
    assert [message["content"] for message in second["messages"][::2]] == ["Hello", "Again"]
    assert second.keys() == {"messages", "max_tokens", "temperature"}


def test_aiperf_keeps_a_system_turn_and_gives_single_turns_no_history(tmp_path):
    turns = [{"role": "system", "text": "Be brief."}, {"text": "A"}, {"text": "B"}]
    assert list(map(roles, sent(jsonl(tmp_path, [{"turns": turns}])))) == [
        ["system", "user"],
        ["system", "user", "assistant", "user"],
    ]
    assert list(map(roles, sent(jsonl(tmp_path, [{"session_id": "a", "text": "A"}] * 2)))) == [["user"]] * 2


def test_a_sessions_lengths_add_up_unless_a_turn_holds_its_history(tmp_path, monkeypatch):
    turn = {"session_id": "a", "input_length": 640, "output_length": 60}
    found = described(path := jsonl(tmp_path, [turn, turn]))
    assert (found.input_tokens, found.ideal_hit_rate, found.duration_s) == (1980, 640 / 1980, None)
    assert plan_of(path).spec.arrivals.clients == 8
    whole = [outline(0, [1], session_id="a"), outline(500, [1, 2], session_id="a")]
    assert described(jsonl(tmp_path, whole, "whole")).input_tokens == 512 + 1024
    monkeypatch.setattr(aiperf, "MAX_SESSION_BYTES", 0)
    assert described(path).input_tokens == 1280


def test_conversations_that_overlap_are_sent_by_their_times(tmp_path):
    rows = [
        {"turns": [{"text": "A", "timestamp": 0}, {"text": "D", "delay": 900_000}]},
        {"turns": [{"text": "B", "timestamp": 1000}, {"text": "C", "timestamp": 2000}]},
    ]
    planned = list(plan_of(jsonl(tmp_path, rows), loop=False).requests())
    due = [(each.offset_s, each.write().messages[-1]["content"]) for each in planned]
    assert due == [(0, "A"), (1, "B"), (2, "C"), (900, "D")]


def lengths(*times):
    return [{"timestamp": time, "input_length": 300, "output_length": 50} for time in times]


@pytest.mark.parametrize(
    ("rows", "duration_s"),
    [
        (lengths(1780000000.0, 1780000120.5), 120.5),
        (lengths(1780000000000, 1780000120500), 120.5),
        (lengths(0, 500), 0.5),
        ([outline(0, [1]), outline(2, [1])], 0.002),
        ([outline(0.0, [1]), outline(500.5, [1])], 0.5005),
        ([{"prompt": "A", "relative_timestamp": time} for time in (0, 30)], 30),
        ([chat("A", timestamp=f"2026-05-28T20:2{minute}:00Z") for minute in (1, 2)], 60),
    ],
    ids=range(7),
)
def test_the_unit_of_time_is_told_from_the_file(tmp_path, rows, duration_s):
    assert described(jsonl(tmp_path, rows)).duration_s == duration_s


@pytest.mark.parametrize("rows", [lengths(0.0, 30.5), lengths(0, 2), [outline(0.0, [1]), outline(0.5, [1])]])
def test_a_unit_that_cannot_be_told_is_asked_for(tmp_path, rows):
    with pytest.raises(UsageError, match=r"could be in seconds.*time_unit: s"):
        described(jsonl(tmp_path, rows))
    last = rows[-1]["timestamp"]
    for unit, duration_s in (("s", last), ("ms", last / 1000), ("none", None)):
        workload = written(tmp_path, "load.yaml", f"trace: {{path: trace.txt, time_unit: {unit}}}")
        assert described(workload).duration_s == duration_s


def test_aiperfs_inputs_are_streamed(tmp_path, monkeypatch):
    session = {
        "session_id": "s",
        "payloads": [{"messages": HELLO, "model": "x", "max_completion_tokens": 16}],
    }
    path = written(tmp_path, "inputs.json", json.dumps({"data": [session] * 9}, indent=2))
    monkeypatch.setattr(json_values, "MAX_ROW_CHARS", 1000)
    assert sent(path) == [{"messages": HELLO, "max_tokens": 16, "temperature": 0}] * 9


@pytest.mark.parametrize(
    ("name", "text", "encoding"),
    [
        ("p.csv", 'prompt,max_tokens,top_p\n"Café, or\ntea?",20,0.5\n', "utf-8"),
        (
            "p.csv",
            'Prompts\r\n\r\nPrompt;Max Tokens;topP;\r\n"Café, or\r\ntea?";20;0,5;\r\n;;;\r\n',
            "cp1252",
        ),
        ("p.txt", 'prompt\tmax_tokens\ttop_p\r\n"Café, or\ntea?"\t20.0\t5E-01\r\n', "utf-16"),
    ],
)
def test_a_table_of_prompts(tmp_path, name, text, encoding):
    expected = chat("Café, or\ntea?", max_tokens=20, top_p=0.5, temperature=0)
    assert sent(written(tmp_path, name, text, encoding)) == [expected]


def test_parquet(tmp_path):
    pyarrow.parquet.write_table(pa.Table.from_pylist([chat("Hello", id=1)]), path := tmp_path / "rows")
    assert (described(path).format, sent(path)[0]["messages"]) == ("openai-chat", HELLO)


def test_a_text_file_has_a_prompt_on_each_line(tmp_path):
    lines = ["[INST] Hello", "Question, or not?", "# Context", "types: are they sound?"]
    path = written(tmp_path, "prompts.txt", "\r\n\r\n".join(lines), "utf-8-sig")
    assert described(path).format == "text"
    assert [body["messages"][0]["content"] for body in sent(path)] == lines


@pytest.mark.parametrize("name", ["load.txt", "load.yaml", "load"])
def test_a_workload_file_with_a_slip_is_not_sent_as_prompts(tmp_path, name):
    with pytest.raises(UsageError, match="did you mean `arrivals`"):
        load_spec(str(written(tmp_path, name, "tokens: {shared: 99}\narivals: {rate: 1}\n")))


def test_a_request_log_gives_times_types_lengths_and_prefixes(tmp_path):
    path = written(
        tmp_path,
        "log.csv",
        "timestamp,prompt_type,prompt_tokens,cached_tokens,output_tokens,error,alh_role\n"
        "1780000020,help,300,128,20,,traffic\n1780000000,help,300,0,20,,traffic\n"
        "1780000010,help,300,128,20,,traffic\n1780000011,help,,,,HTTP 500,traffic\n"
        "1780000012,code,100,0,5,,traffic\n1780000030,help,300,128,40,,sentinel\n",
    )
    found = described(path)
    assert (found.format, found.duration_s, found.input_tokens, found.output_tokens) == (
        "request-log",
        20,
        1000,
        65,
    )
    assert (counts(found), found.ideal_hit_rate) == ({"help": 3, "code": 1}, 0.256)
    assert "have no lengths" in found.notes[0]
    first, second = (prompt.text for prompt in prompts(plan_of(path), 2))
    assert first.split()[:128] == second.split()[:128]
    assert first != second


@pytest.mark.parametrize(
    ("name", "text", "problem"),
    [
        ("p.csv", 'prompt,max_tokens\nA,1\n"secret, an', "line 3: a quote opens here .*cut short"),
        ("p.csv", "prompt,max_tokens\nA,1\nsecret", "line 3: the row ends after 1 of 2 cells"),
        ("p.csv", "prompt,max_tokens\nsecret, too,1", "line 2: .*put quotes"),
        ("p.csv", 'prompt,max_tokens\nsecret,"1,200"', "line 2: `max_tokens` is not a plain number"),
        ("p.csv", "prompt,output_tokens\nA,secret", "line 2: `output_tokens`"),
        ("p.csv", "prompt,output_tokens\nsecret,1.000", "line 2: `output_tokens` is not a plain number"),
        ("p.txt", "secret\0 and more", "save the prompts as UTF-8"),
        ("p.csv", "timestamp,prompt_tokens\n1780000000,5\n", "no requests with both"),
        ("p.json", '{"data": [{"payloads": [{"prompt": "secret"}]}]', "cut short"),
        ("p.json", '{"data": [{"payloads": [{"prompt": "secret"}]}, {"pay', "line 1: .*not JSON"),
        ("p.parquet", "PAR1secret", "cannot read"),
        ("p.jsonl", '{"text": "secret", "image": "a.png"}', "does not load `image`"),
        ("p.jsonl", '{"prompt": "A", "tools": "secret"}', "`tools` is a string that holds no JSON"),
        ("p.jsonl", json.dumps(chat([{"type": "image", "value": "secret"}])), "not in OpenAI's form"),
        ("p.jsonl", '{"text": "A", "timestamp": 0}\n{"text": "secret"}', "line 2: this request has no time"),
        ("p.jsonl", '{"text_input": "secret"}\n{"input_length": 5}', "line 2: .*mixed"),
        ("p.jsonl", '{"url": "/v1/responses", "body": {"previous_response_id": "secret"}}', "cannot carry"),
    ],
    ids=range(17),
)
def test_a_bad_or_cut_file_is_refused(tmp_path, name, text, problem):
    with pytest.raises(UsageError, match=problem) as refusal:
        load_spec(str(written(tmp_path, name, text)))
    assert "secret" not in str(refusal.value)
