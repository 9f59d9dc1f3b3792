"""What a default probe may pass."""

import asyncio
from collections import Counter
from dataclasses import dataclass, field

import pytest
from aiohttp import web

from alh.launch.target import Target
from alh.probes.conclusion import print_checks
from alh.probes.result import CheckName
from alh.probes.run import ProbeOptions, probe
from tests.fake_server import event, prefix_cache, serving


@dataclass
class Speculator:
    """A word is a token. Every so many steps have a draft, of which so many tokens are accepted."""

    accepts: int = 2
    drafts_every: int = 1  # 0: never
    copies: bool = True  # or else it is too weak a model to go on with a repeated passage
    exact_counts: bool = False
    has_counters: bool = True
    other_tokens: int = 0  # of other clients, during each request
    other_accepted: int = 0  # of those, each in a step of its own
    steps_per_chunk: int = 1
    totals: Counter = field(default_factory=Counter)

    async def answer(self, _, body):
        words = str(body.get("prompt") or body["messages"][0]["content"]).split()
        wanted, totals, drafts = body["max_tokens"], [1], 0
        while totals[-1] < wanted:
            has_draft = bool(self.drafts_every and len(totals) % self.drafts_every == 0)
            drafts += has_draft
            totals.append(min(totals[-1] + 1 + has_draft * self.accepts, wanted))
        accepted = wanted - len(totals)
        self.totals.update(
            spec_decode_num_drafts=drafts + self.other_accepted,
            spec_decode_num_accepted_tokens=accepted + self.other_accepted,
            generation_tokens=wanted + self.other_tokens,
        )
        text = [f" {word}" for word in (words[-40:] if self.copies else ["no", "not", "I"]) * wanted]
        ends = [*totals[: -1 : self.steps_per_chunk], wanted]
        events = [
            event(
                choices=[{"text": "".join(text[a:b]), "finish_reason": "length" if b == wanted else None}],
                usage={"prompt_tokens": len(words), "completion_tokens": b},
            )
            for a, b in zip([0, *ends], ends, strict=False)
        ]
        if self.exact_counts:
            counts = {"num_spec_steps": drafts, "num_accepted_draft_tokens": accepted}
            events.append(event(choices=[], metrics={"speculative_decoding": counts}))
        return web.Response(body=b"".join(events) + b"data: [DONE]\n\n", content_type="text/event-stream")

    def page(self):
        names = ["generation_tokens"]
        names += ["spec_decode_num_drafts", "spec_decode_num_accepted_tokens"] * self.has_counters
        lines = [f"vllm:{name}_total {self.totals[name]}\n" for name in names]
        return "".join(lines) + 'vllm:cache_config_info{enable_prefix_caching="False"} 1\n'


async def probed(checks=(), workload=None, **settings):
    async with serving(**settings) as server:
        options = ProbeOptions(target=Target(urls=(server.url,)), checks=checks, workload=workload)
        return await asyncio.to_thread(probe, options)


async def probed_speculator(checks=(), **settings):
    server = Speculator(**settings)
    return await probed(checks, answer=server.answer, metrics=server.page)


def states(verdict):
    return {name: {entry.state for entry in result.coverage} for name, result in verdict.checks.items()}


@pytest.mark.parametrize("exact_counts", [True, False])
@pytest.mark.parametrize(
    ("settings", "outcome"),
    [
        ({}, "pass"),
        ({"copies": False}, "pass"),
        ({"drafts_every": 8}, "pass"),
        ({"accepts": 0}, "regression"),
        ({"accepts": 0, "copies": False, "other_tokens": 500}, "regression"),
        ({"accepts": 0, "steps_per_chunk": 4}, "regression"),
        ({"drafts_every": 0}, "regression"),
        ({"drafts_every": 0, "copies": False}, "inconclusive"),
        ({"drafts_every": 0, "other_tokens": 500}, "inconclusive"),
        ({"drafts_every": 0, "other_tokens": 500, "other_accepted": 200}, "inconclusive"),
    ],
    ids=str,
)
async def test_speculation_passes_only_where_it_gains_something(settings, outcome, exact_counts):
    verdict = await probed_speculator(exact_counts=exact_counts, **settings)
    assert verdict.verdict == outcome
    assert {finding.signal for finding in verdict.findings} <= {"acceptance_length"}


async def test_what_a_server_does_not_have_is_no_gap_unless_it_was_asked_for(capsys):
    plain = {"drafts_every": 0, "has_counters": False}
    verdict = await probed_speculator(**plain)
    assert verdict.verdict == "pass"
    assert states(verdict) == {
        "cache-rot": {"not_applicable"},
        "drafts": {"not_applicable"},
        "prefix-hits": {"not_applicable"},
        "answers": {"checked"},
        "sampling": {"checked"},
    }
    print_checks(verdict)
    assert "does not apply" not in capsys.readouterr().out, "the table has said it"
    named = await probed_speculator((CheckName.SAMPLING, CheckName.DRAFTS), **plain)
    assert (named.verdict, named.checks["drafts"].status) == ("inconclusive", "could_not_check")


async def test_a_probe_in_which_nothing_applies_is_no_pass(tmp_path):
    (workload := tmp_path / "workload.yaml").write_text("tokens: {fresh: 100}\nsentinels: {known_answers: 0}")
    server = Speculator(drafts_every=0, has_counters=False, copies=False)
    verdict = await probed(workload=str(workload), answer=server.answer, metrics=server.page)
    assert verdict.verdict == "inconclusive"


async def test_requests_that_fail_in_one_check_forbid_a_pass():
    async def fail_sampling(_, body):
        return web.Response(status=500) if body["max_tokens"] == 24 else None

    verdict = await probed(answer=fail_sampling, cached_tokens=prefix_cache())
    assert verdict.verdict == "inconclusive"
    assert (states(verdict)["prefix-hits"], states(verdict)["sampling"]) == ({"checked"}, {"unchecked"})


@pytest.mark.parametrize(("workload", "state"), [(None, "not_applicable"), ("skewed-30k", "unchecked")])
async def test_naming_prompts_asks_for_cache_rot(workload, state):
    verdict = await probed(workload=workload, cached_tokens=prefix_cache())
    assert (states(verdict)["cache-rot"], verdict.verdict == "pass") == ({state}, workload is None)


async def test_the_canary_is_never_too_weak_to_recite():
    verdict = await probed((CheckName.SAMPLING,), card={"id": "canary"})
    assert [finding.signal for finding in verdict.findings] == ["output"]
