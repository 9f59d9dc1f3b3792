import pytest

from alh.server.completion import Completion
from alh.server.logprobs import trace_of
from alh.server.survey import survey
from tests.copying_server import Copier
from tests.fake_server import client_of, event, serving


def completion_form(tokens):
    top = [{token: -0.25, "rival": -1.75} for token in tokens]
    return {"tokens": list(tokens), "token_logprobs": [-0.25] * len(tokens), "top_logprobs": top}


def chat_form(tokens):
    rival = {"token": "rival", "logprob": -1.75}
    own = [{"token": token, "logprob": -0.25} for token in tokens]
    return {"content": [entry | {"top_logprobs": [entry, rival]} for entry in own]}


def traced(chunks, form=completion_form, tokens=None, **counts):
    completion = Completion()
    for chunk in chunks:
        completion.feed(event(choices=[{"text": chunk, "logprobs": form(chunk)}]))
    usage = {"completion_tokens": tokens or len("".join(chunks))}
    metrics = {"speculative_decoding": counts} if counts else None
    completion.feed(event(choices=[{"finish_reason": "length"}], usage=usage, metrics=metrics))
    return trace_of(completion, "prompt")


@pytest.mark.parametrize("form", [completion_form, chat_form])
def test_both_apis_give_logprobs_margins_and_steps(form):
    rows = traced(["a", "bcd", "ef"], form, num_spec_steps=2, num_accepted_draft_tokens=4).rows
    assert (set(rows["logprob"]), set(rows["margin"])) == ({-0.25}, {1.5})
    assert rows["ends_step"].nonzero()[0].tolist() == [0, 3, 5]


def test_merged_chunks_give_no_steps_unless_the_server_lists_them():
    counts = {"num_spec_steps": 2, "num_accepted_draft_tokens": 4}
    assert not traced(["a", "bcdef"], **counts).rows["ends_step"].any()
    listed = traced(["abcdef"], **counts, per_step_accepted=[2, 2])
    assert listed.rows["ends_step"].nonzero()[0].tolist() == [0, 3]


@pytest.mark.parametrize(
    "form",
    [
        lambda _: None,
        lambda _: "none",
        lambda _: {"tokens": ["a"], "token_logprobs": [None]},
        lambda _: {"tokens": ["a"]},
    ],
)
def test_logprobs_in_another_form_give_no_trace_and_fail_no_request(form):
    assert traced(["a"], form) is None


def test_logprobs_for_only_some_tokens_give_no_trace():
    assert traced(["a", "bc"], tokens=5) is None


async def gives_logprobs(**settings):
    async with serving(**settings) as server, client_of(server, []) as client:
        return (await survey(client.transport, "fake", "completions", " a sample")).gives_logprobs


async def test_logprobs_are_asked_only_of_a_server_that_gives_them():
    assert await gives_logprobs(answer=Copier(gives_logprobs=True).answer)
    assert not await gives_logprobs()
    assert not await gives_logprobs(refuses=("logprobs",))


async def test_logprobs_are_not_asked_of_a_server_that_then_stops_drafting():
    copier = Copier(gives_logprobs=True)

    async def answer(request, body):
        return await copier.answer(request, body) if "logprobs" in body else None

    assert not await gives_logprobs(answer=answer)
