"""The faults that damage the draft's KV, on the real canary."""

from random import Random

import pytest
import torch

from alh.engine.faults import nan_draft
from alh.engine.options import Fault
from alh.engine.request import Request
from alh.errors import UsageError
from tests.engine.offline import canary_prompts, engine_with, generate, step


def run_traffic(faults, max_num_seqs):
    """A long, hot prefix and short prompts come and go. Gives the cached blocks that changed."""
    engine = engine_with(*faults, block_size=8, max_num_seqs=max_num_seqs)
    rng = Random(0)
    prompts, _ = canary_prompts([200, 40, 70], [0, *rng.choices([0, 0, 1, 2], k=80)])
    generate(engine, prompts[:1])
    cached = [block for block in range(400) if engine.scheduler.cache.pool.is_cached(block)]
    memories = {"target": engine.runner.memory[-1], "draft": engine.runner.drafter.memory}
    before = {name: memory[cached] for name, memory in memories.items()}
    requests = [Request(prompt, rng.randint(1, 8)) for prompt in prompts[1:]]
    for request in requests:
        engine.scheduler.add(request)
        for _ in range(rng.randint(0, 2)):
            if engine.scheduler.has_work:
                step(engine)
    generate(engine, [])
    changed = {name: (memory[cached] != before[name]).any(-1).any(-1) for name, memory in memories.items()}
    return changed, [request.output for request in requests], engine.scheduler.totals


def test_stale_lookahead_overwrites_the_first_slots_of_cached_draft_blocks_and_nothing_else():
    healthy, healthy_text, _ = run_traffic([], 4)
    faulty, faulty_text, _ = run_traffic([Fault.STALE_LOOKAHEAD], 4)
    assert not healthy["draft"].any() and not healthy["target"].any()
    assert faulty["draft"][:, :4].any() and not faulty["draft"][:, 4:].any() and not faulty["target"].any()
    assert faulty_text == healthy_text


def test_stale_lookahead_needs_two_sequences():
    changed, _, _ = run_traffic([Fault.STALE_LOOKAHEAD], 1)
    assert not changed["draft"].any()


def test_one_nan_stops_acceptance_for_one_prefix_until_a_reset(monkeypatch):
    monkeypatch.setattr(nan_draft, "STRIKES_AFTER_REQUESTS", 4)
    engine = engine_with(Fault.NAN_DRAFT, max_num_seqs=1)
    prompts, answers = canary_prompts([200, 200], [0, 1], answer_tokens=12)

    def accepted():
        requests = generate(engine, prompts, 12)
        assert [done.output for done in requests] == answers
        return [sum(done.accepted_per_step) for done in requests]

    healthy = accepted()
    assert accepted() == healthy and min(healthy) > 0
    assert not torch.isnan(engine.runner.drafter.memory).any()
    assert accepted() == [0, healthy[1]]
    assert engine.scheduler.cache.reset()
    assert accepted() == healthy


@pytest.mark.parametrize(
    ("fault", "options", "need"),
    [
        (Fault.NAN_DRAFT, {"draft_tokens": 0}, "a draft model"),
        (Fault.STALE_LOOKAHEAD, {"draft_tokens": 1}, "2 or more"),
        (Fault.EAGLE_DROP_SPIRAL, {}, "canary-window"),
    ],
)
def test_a_fault_that_cannot_act_is_refused(fault, options, need):
    with pytest.raises(UsageError, match=need):
        engine_with(fault, **options)
