import json

import pytest
from msgspec.structs import replace

from alh.server.request import EncodedPrefixes, Request
from alh.workload.prompt import Prompt

LONG = 'a "quoted" \\ line\n世界 ' * 200
PROMPT = Prompt("t", 0, '"tail"\n', 5, prefix=LONG)


def body_of(prompt, api="chat", **more):
    return json.loads(Request("m", api, prompt, **more).body())


@pytest.mark.parametrize("tail", ["", '"\\é\0'])
def test_a_kept_prefix_gives_the_same_body(tail):
    prefixes, prompt = EncodedPrefixes(), replace(PROMPT, tail=tail)
    for _ in range(2):
        assert body_of(prompt, "completions", prefixes=prefixes)["prompt"] == LONG + tail
    assert 2 * len(LONG) < prefixes.held_bytes < 3 * len(LONG)


def test_kept_prefixes_are_bounded():
    prefixes = EncodedPrefixes(limit_bytes=50_000)
    for number in [*range(20), 0]:
        prompt = replace(PROMPT, prefix=f"{number}{LONG}")
        assert body_of(prompt, "completions", prefixes=prefixes)["prompt"] == prompt.text
        assert 0 < prefixes.held_bytes <= 50_000


def test_a_chat_is_the_system_then_earlier_turns_then_the_text():
    turns = [
        {"role": "user", "content": [{"type": "text", "text": "hi"}]},
        {"role": "assistant", "content": "yes"},
    ]
    assert body_of(replace(PROMPT, system=LONG, messages=turns), prefixes=EncodedPrefixes())["messages"] == [
        {"role": "system", "content": LONG},
        *turns,
        {"role": "user", "content": PROMPT.text},
    ]
    assert body_of(Prompt("t", 0, "", 5, messages=turns))["messages"] == turns


def test_the_prompts_fields_lie_over_the_workloads_and_under_alhs_own():
    prompt = replace(PROMPT, body={"top_p": 0.5, "temperature": 1, "cache_salt": "theirs", "stream": False})
    body = body_of(prompt, fields={"top_p": 0.9, "priority": 1, "ignore_eos": None}, cache_salt="ours")
    del body["messages"], body["stream_options"]
    assert body == {
        "model": "m", "max_tokens": 5, "temperature": 1, "top_p": 0.5, "priority": 1,
        "cache_salt": "ours", "stream": True,
    }  # fmt: skip
