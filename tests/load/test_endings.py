"""An answer that ends early despite `ignore_eos` has failed, unless something explains it."""

import pytest
from msgspec.structs import replace

from alh.model.records import Role
from tests.fake_server import event, serving, streaming
from tests.load.wiring import DONE, PROMPT, fitted


def ending(tokens, finish_reason="stop", prompt_tokens=50, **choice):
    usage = {"prompt_tokens": prompt_tokens, "completion_tokens": tokens}
    return streaming(
        event(choices=[{"text": "a", "finish_reason": finish_reason, **choice}], usage=usage), DONE
    )


@pytest.mark.parametrize(
    ("answer", "body", "fails"),
    [
        (ending(1), {}, True),
        (ending(37), {"priority": 1, "stop": []}, True),
        (ending(8, "length"), {}, True),
        (ending(39), {}, False),
        (ending(35, "length"), {}, False),
        (ending(6, "length", prompt_tokens=4090), {}, False),
        (ending(8, stop_reason=200002), {}, False),
        (ending(8), {"ignore_eos": None}, False),
        (ending(8), {"stop": ["."]}, False),
        (ending(8), {"guided_json": {"type": "object"}}, False),
    ],
)
async def test_what_explains_a_short_answer(answer, body, fails):
    async with serving() as server, fitted(server) as (_, client):
        server.answer = answer
        record = await client.send(replace(PROMPT, max_tokens=40, body=body), Role.TRAFFIC)
    assert (record.error or "").startswith("the answer ended early") == bool(record.error) == fails


@pytest.mark.parametrize(("owner", "fails"), [("vllm", True), ("a gateway", False)])
async def test_only_an_unknown_server_may_overlook_the_field(owner, fails):
    async with serving(answer=ending(3), card={"owned_by": owner}) as server, fitted(server) as (fit, client):
        assert bool((await client.send(PROMPT, Role.TRAFFIC)).error) == fails
    assert any("overlooks `ignore_eos`" in notice for notice in fit.notices) != fails


async def test_a_server_that_refuses_the_field_may_end_its_answers():
    async with serving(answer=ending(3), refuses=("ignore_eos",)) as server, fitted(server) as (_, client):
        assert (await client.send(PROMPT, Role.TRAFFIC)).error is None
