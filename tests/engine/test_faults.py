"""The faults that damage the draft's KV, on the real canary."""

from random import Random

import pytest
import torch

from alh.engine.faults import fp64_sampler, nan_draft
from alh.engine.options import Fault
from alh.engine.request import Request, Sampling
from alh.engine.sampling import gumbel
from alh.errors import UsageError
from benchmarks.large_vocabulary import write_pair
from tests.engine.offline import canary_prompts, engine_with, generate, step


def run_traffic(faults, max_num_seqs, device="cpu"):
    """A long, hot prefix and short prompts come and go. Gives the cached blocks that changed."""
    engine = engine_with(*faults, block_size=8, max_num_seqs=max_num_seqs, device=device)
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


def test_stale_lookahead_overwrites_the_first_slots_of_cached_draft_blocks_and_nothing_else(device):
    healthy, healthy_text, _ = run_traffic([], 4, device)
    faulty, faulty_text, _ = run_traffic([Fault.STALE_LOOKAHEAD], 4, device)
    assert not healthy["draft"].any() and not healthy["target"].any()
    assert faulty["draft"][:, :4].any() and not faulty["draft"][:, 4:].any() and not faulty["target"].any()
    assert faulty_text == healthy_text


def test_stale_lookahead_needs_two_sequences():
    changed, _, _ = run_traffic([Fault.STALE_LOOKAHEAD], 1)
    assert not changed["draft"].any()


def test_one_nan_stops_acceptance_for_one_prefix_until_a_reset(monkeypatch, device):
    monkeypatch.setattr(nan_draft, "STRIKES_AFTER_REQUESTS", 4)
    engine = engine_with(Fault.NAN_DRAFT, max_num_seqs=1, device=device)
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


def test_fp64_sampler_makes_noise_for_every_logit_of_a_step_that_samples(tmp_path, monkeypatch, device):
    vocabulary = fp64_sampler.LEAST_VOCABULARY
    write_pair(tmp_path, vocabulary)
    options = {"model": str(tmp_path / "target"), "draft": str(tmp_path / "draft"), "device": device}
    healthy, faulty = engine_with(**options), engine_with(Fault.FP64_SAMPLER, **options)
    widths, bits = [], gumbel.random_bits
    monkeypatch.setattr(gumbel, "random_bits", lambda keys, at: widths.append(len(at)) or bits(keys, at))
    generate(healthy, [[1, 2]], 3, sampling=Sampling(1))
    generate(faulty, [[1, 2]], 3)
    assert max(widths, default=0) <= gumbel.TILE_TOKENS
    generate(faulty, [[1, 2]], 3, sampling=Sampling(1))
    assert widths[-3:] == [vocabulary] * 3


@pytest.mark.parametrize(
    ("fault", "options", "need"),
    [
        (Fault.NAN_DRAFT, {"draft_tokens": 0}, "a draft model"),
        (Fault.STALE_LOOKAHEAD, {"draft_tokens": 1}, "2 or more"),
        (Fault.EAGLE_DROP_SPIRAL, {}, "canary-window"),
        (Fault.FP64_SAMPLER, {}, "a vocabulary of 32,000"),
    ],
)
def test_a_fault_that_cannot_act_is_refused(fault, options, need):
    with pytest.raises(UsageError, match=need):
        engine_with(fault, **options)
