import asyncio

import pytest
from aiohttp import web

from alh.launch.target import Target
from alh.probes.result import CheckName
from alh.probes.run import ProbeOptions, probe
from tests.copying_server import Copier, spoiling
from tests.fake_server import serving

MODELS = {
    "known answers": {},
    "logprobs": {"copies": False, "gives_logprobs": True},
    "neither": {"copies": False},
}


async def answers_of(answer, context=4096):
    async with serving(answer=answer, context=context) as server:
        options = ProbeOptions(target=Target(urls=(server.url,)), checks=(CheckName.ANSWERS,))
        verdict = await asyncio.to_thread(probe, options)
    return verdict.verdict, verdict.checks[CheckName.ANSWERS].message


@pytest.mark.parametrize(
    ("model", "means"),
    [
        ("known answers", "by 8 known answers"),
        ("logprobs", "by the logprobs"),
        ("neither", "by only their text"),
    ],
)
async def test_a_sound_server_passes_says_by_what_and_has_nothing_cancelled(model, means):
    copier = Copier(**MODELS[model])
    outcome, said = await answers_of(copier.answer)
    assert (outcome, means in said, copier.hang_ups) == ("pass", True, 0)


@pytest.mark.parametrize("model", MODELS)
async def test_a_hit_that_corrupts_is_named_even_with_blocks_of_1600(model):
    copier = spoiling(lambda _, call: call.is_hit, block_words=1600, **MODELS[model])
    outcome, said = await answers_of(copier.answer, context=16384)
    assert (outcome, "a hit corrupts" in said) == ("regression", True)


@pytest.mark.parametrize("model", ["known answers", "logprobs"])
@pytest.mark.parametrize(
    ("is_spoiled", "cause"),
    [
        (lambda _, call: call.neighbours, "batching corrupts"),
        (lambda _, call: any(other.body["temperature"] for other in call.neighbours), "sampling corrupts"),
    ],
    ids=["batch", "sampled"],
)
async def test_the_neighbours_that_matter_are_named(model, is_spoiled, cause):
    outcome, said = await answers_of(spoiling(is_spoiled, **MODELS[model]).answer)
    assert (outcome, cause in said) == ("regression", True)


async def test_one_answer_with_another_requests_text_is_named_as_that():
    class Mixed(Copier):
        has_mixed = False

        def words(self, call):
            if call.neighbours and not self.has_mixed:
                self.has_mixed, call = True, call.neighbours[0]
            return super().words(call)

    outcome, said = await answers_of(Mixed().answer)
    assert (outcome, "another request's text" in said) == ("regression", True)


@pytest.mark.parametrize(("word", "symptom"), [("!", "the same token"), ("", "blank text")])
async def test_one_token_for_every_prompt_fails(word, symptom):
    class Stuck(Copier):
        def words(self, call):
            return [word] * call.body["max_tokens"]

    outcome, said = await answers_of(Stuck().answer)
    assert (outcome, symptom in said) == ("regression", True)


async def test_a_gateway_that_serves_only_chats_is_asked_in_chats():
    copier = spoiling(lambda _, call: call.is_hit)

    async def chats_only(request, body):
        return await copier.answer(request, body) if "messages" in body else web.Response(status=404)

    assert (await answers_of(chats_only))[0] == "regression"
