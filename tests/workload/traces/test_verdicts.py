"""A trace, replayed to a simulated server with a finite cache, and judged."""

from collections import OrderedDict
from itertools import islice
from random import Random

import msgspec
import pytest

from alh.model.policy import Policy
from alh.model.records import MIXED_TRAFFIC, REFUSED, RequestRecord
from alh.workload.traces.prefixes import chain_keys
from alh.workload.traces.room import Room
from tests.analysis.soaks import START, verdict_of
from tests.workload.traces.samples import chat, jsonl, outline, plan_of, public

BLOCK = 32


class Server:
    """Evicts the least recently used block, and drafts better the longer the prompt."""

    def __init__(self, cache_tokens, hits_until_s=1e9, drafts_until_s=1e9):
        self.room = Room(context_tokens=4096, cache_tokens=cache_tokens, block_tokens=BLOCK)
        self.hits_until_s, self.drafts_until_s = hits_until_s, drafts_until_s
        self.blocks, self.rng = OrderedDict(), Random(0)

    def answer(self, prompt, at_s):
        words = prompt.text.split()
        keys = chain_keys(hash(tuple(words[n : n + BLOCK])) for n in range(0, len(words) - BLOCK, BLOCK))
        # A request that left in the same instant has not been cached yet, and EAGLE drops a block.
        hit = sum(self.blocks.get(key, at_s) < at_s for key in keys) - 1
        for key in reversed(keys):
            self.blocks[key] = self.blocks.pop(key, at_s)
        while len(self.blocks) * BLOCK > self.room.cache_tokens:
            self.blocks.popitem(last=False)
        length = (3.5 if len(words) >= 1024 else 2.8) * (0.8 if at_s > self.drafts_until_s else 1)
        steps = max(1, round(prompt.max_tokens / length + self.rng.uniform(-1, 1)))
        return RequestRecord(
            timestamp=START + at_s,
            latency_s=0.1,
            prompt_type=prompt.prompt_type,
            prompt_tokens=len(words),
            cached_tokens=max(hit, 0) * BLOCK if at_s < self.hits_until_s else 0,
            cacheable_tokens=round(prompt.cacheable_share * len(words)),
            expected_hit_tokens=round(prompt.expected_hit_share * len(words)),
            output_tokens=prompt.max_tokens,
            spec_steps=steps,
            accepted_tokens=max(0, prompt.max_tokens - steps),
        )

    def replay(self, path, count=2000):
        plan = plan_of(path, self.room, "canary")
        return [self.answer(each.write(), each.offset_s) for each in islice(plan.requests(), count)]


@pytest.fixture(scope="module")
def moving(tmp_path_factory):
    """Documents come back after ever longer times, in pairs at one instant, and get shorter."""
    rng, rows = Random(0), []
    for n in range(2000):
        document = rng.randrange(1 + n // 4) if rng.random() < n / 2000 else max(0, n // 4 - rng.randrange(4))
        ids = [100 * document + block for block in range(1 if n > 1200 and n % 4 else 3)]
        rows.append(outline(n // 2 * 1000, [*ids, -n - 2], 512 * len(ids) + 112, output=40))
    return jsonl(tmp_path_factory.mktemp("moving"), rows)


def signals(records):
    return {finding.signal for finding in verdict_of(records).findings}


def test_moving_hits_and_lengths_raise_nothing_and_take_a_new_baseline_in_a_plain_log(moving):
    records = Server(60_000).replay(moving)
    assert verdict_of(records).verdict == "pass"
    for record in records:
        msgspec.structs.force_setattr(record, "expected_hit_tokens", None)
        msgspec.structs.force_setattr(record, "prompt_type", "other")
    assert any("new baseline" in note for note in verdict_of(records).notes)


def test_a_cache_that_stops_hitting_and_drafts_that_get_worse_alert(moving):
    records = Server(60_000, hits_until_s=400, drafts_until_s=400).replay(moving)
    assert signals(records) == {"cache_hit_rate", "acceptance_length"}


@pytest.mark.parametrize(("hits_until_s", "expected"), [(1e9, set()), (300, {"cache_hit_rate"})])
def test_mooncakes_synthetic_trace(hits_until_s, expected):
    assert signals(Server(262_144, hits_until_s).replay(public("mooncake_synthetic.jsonl"))) == expected


def test_a_trace_that_hardly_tests_the_cache_says_so(moving):
    assert any("sure to hit" in note for note in verdict_of(Server(60_000).replay(moving, 50)).notes)


@pytest.mark.parametrize(("slowdown", "expected"), [(1, set()), (5, {"time_per_output_token"})])
def test_a_traces_bursts_raise_nothing_and_a_gross_slowdown_alerts(moving, slowdown, expected):
    def timed(n):
        step_s = 0.01 * (2.5 if n % 300 > 200 else 1) * (slowdown if n > 1000 else 1)
        return {"ttft_s": 100 * step_s**2, "latency_s": 100 * step_s**2 + 39 * step_s, "output_tokens": 40}

    records = [RequestRecord(timestamp=START + n, **timed(n)) for n in range(1790)]
    assert {
        finding.signal for finding in verdict_of(records, plan_of(moving).spec.policy).findings
    } == expected


def real_traffic(change, name=MIXED_TRAFFIC):
    return [
        RequestRecord(timestamp=START + n, prompt_type=name, latency_s=0.1, **change(n)) for n in range(1000)
    ]


def test_real_prompts_of_one_type_are_followed_in_traffic_only_on_request(tmp_path):
    path = jsonl(tmp_path, [chat("Hi", category="a")])
    records = real_traffic(lambda n: {"spec_steps": 20, "accepted_tokens": 50 if n < 500 else 20}, "a")
    asked = plan_of(path, spec={"policy": Policy(sentinels_only=False)})
    assert verdict_of(records, plan_of(path).spec.policy).verdict == "pass"
    assert verdict_of(records, asked.spec.policy).verdict == "regression"


def test_a_change_of_subject_among_mixed_prompts_raises_nothing():
    verdict = verdict_of(real_traffic(lambda n: {"spec_steps": 20, "accepted_tokens": 50 if n < 500 else 20}))
    assert verdict.verdict == "pass"
    assert any("only a collapse" in note for note in verdict.notes)


@pytest.mark.parametrize(
    ("error", "every", "outcome"),
    [(REFUSED, 20, "pass"), (REFUSED, 3, "inconclusive"), ("HTTP 500", 20, "regression")],
)
def test_refused_prompts_never_alert_and_many_never_pass(error, every, outcome):
    assert verdict_of(real_traffic(lambda n: {} if n % every else {"error": error})).verdict == outcome
