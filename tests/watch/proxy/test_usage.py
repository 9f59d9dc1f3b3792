"""Usage that the client did not ask for is taken out again, to the byte."""

import json
from pathlib import Path

import pytest
from aiohttp import web

from alh.watch.proxy.asked import decode_asked
from alh.watch.proxy.usage import PlainStreamReader, UsageRemover, asking_usage
from tests.watch.proxy.proxying import Engine, chat, column, events, post, proxying

CAPTURES = Path(__file__).parents[2] / "server/captures"
DONE = b"data: [DONE]\n\n"
TEXT = {"choices": [{"delta": {"content": 'é,"usage":null "usage":{ }'}, "finish_reason": None}]}
STOP = {"choices": [{"delta": {}, "finish_reason": "stop"}]}
USAGE = {"choices": [], "usage": {"completion_tokens": 9}}
NULL, TIMINGS = {"usage": None}, {"timings": {"predicted_n": 9}}


def vllm(name):
    """Without usage, vLLM stamps the closing event: see `system_fingerprint` in its `serving.py`."""
    asked = (CAPTURES / f"0.32.0-{name}.sse").read_bytes()
    *texts, closing, _, done, _ = asked.split(b"\n\n")
    stamped = closing[:-1] + b',"system_fingerprint":"vllm-0.32.0-5885763d"}'
    return b"\n\n".join([*texts, stamped, done, b""]), asked


STREAMS = {
    "vLLM's chat": vllm("chat"),
    "vLLM's completions": vllm("completions"),
    "null only when asked": (events(TEXT, STOP) + DONE, events(TEXT | NULL, NULL | STOP, USAGE) + DONE),
    "null always": (events(TEXT | NULL, STOP | NULL), events(TEXT | NULL, STOP | NULL, USAGE)),
    "timings move": (events(TEXT, STOP | TIMINGS) + DONE, events(TEXT, STOP, USAGE | TIMINGS) + DONE),
    "an empty choice": (events(TEXT, STOP), events(TEXT, STOP, USAGE | {"choices": [{"delta": {}}]})),
    "on the closing event": (events(TEXT, STOP), events(TEXT, USAGE | STOP)),
    "comments and no last line": (
        b": ping\n\n" + events(STOP) + b"data: {",
        b": ping\n\n" + events(STOP, USAGE) + b"data: {",
    ),
}


@pytest.mark.parametrize("line_end", [b"\n", b"\r\n"])
@pytest.mark.parametrize("name", STREAMS)
def test_the_stream_is_the_one_that_was_not_asked_for_usage(name, line_end):
    plain, asked = (stream.replace(b"\n", line_end) for stream in STREAMS[name])
    (reader := PlainStreamReader()).feed(plain)
    assert reader.plain.may_ask
    for size in (1, 7, 150, len(asked)):
        remover = UsageRemover(reader.plain)
        pieces = [remover.feed(asked[at : at + size]) for at in range(0, len(asked), size)]
        assert b"".join(pieces) + remover.close() == plain


def test_a_server_that_sends_usage_unasked_is_left_alone():
    (reader := PlainStreamReader()).feed(events(TEXT, STOP, USAGE))
    assert not reader.plain.may_ask


@pytest.mark.parametrize(
    "options", ["", '"stream_options":null,', '"stream_options":{"include_usage":false},']
)
def test_asking_changes_nothing_else(options):
    body = f' {{"stream":true,{options}"seed":1e0,"prompt":"{{\\u00e9"}}'.encode()
    asking = asking_usage(body, decode_asked(body))
    assert json.loads(asking) == json.loads(body) | {"stream_options": {"include_usage": True}}
    assert b'"seed":1e0,"prompt":"{\\u00e9"' in asking


async def test_a_client_that_asks_for_no_usage_gets_none_and_is_counted(tmp_path):
    body = chat("a", "b", stream=True)
    async with proxying(tmp_path, Engine()) as watch:
        direct = await post(watch, body, watch.direct)
        for count in (1, 2, 3):
            assert await post(watch, body) == direct
            await watch.until(lambda count=count: len(column(tmp_path, "spec_steps")) == count)
    assert column(tmp_path, "spec_steps") == [None, 13, 13]  # the first showed how this server streams


async def test_a_server_that_refuses_to_be_asked_loses_no_request_and_earns_no_pass(tmp_path):
    engine, refusals = Engine(), []

    async def strict(request):
        if "stream_options" in await request.text():
            refusals.append(request)
            return web.Response(status=422)
        return await engine(request)

    async with proxying(tmp_path, strict) as watch:
        statuses = {(await post(watch, chat("a", "b", stream=True)))[0] for _ in range(10)}
    assert (statuses, len(refusals)) == ({200}, 1)
    assert "were answered with no usage" in watch.verdict.summary
