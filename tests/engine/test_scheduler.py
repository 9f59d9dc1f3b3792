from collections import Counter
from random import Random

import pytest

from alh.engine.cache.groups import FULL_ATTENTION, RECURRENT, sliding_window
from alh.engine.cache.pool import NULL_BLOCK
from alh.engine.options import Fault
from alh.engine.request import ChunkResult
from tests.engine.paper import PaperEngine, plain_decoding, random_tokens

LAYOUTS = {
    "full": (FULL_ATTENTION,),
    "two windows": (FULL_ATTENTION, sliding_window(6), sliding_window(17)),
    "recurrent": (FULL_ATTENTION, RECURRENT),
    "all three": (FULL_ATTENTION, sliding_window(9), RECURRENT),
}


def assert_blocks_conserved(engine):
    pool = engine.cache.pool
    leases = engine.scheduler.running.values()
    held = Counter(block for lease in leases for table in lease.block_tables for block in table)
    del held[NULL_BLOCK]
    assert held == {block: count for block, count in enumerate(pool.holders) if count}
    assert len(held) + pool.num_free == pool.capacity


def random_engine(rng, groups):
    """Its pool is barely larger than what one request may need."""
    context, step, drafts, size = (
        80,
        rng.choice([1, 7, 24, 200]),
        rng.choice([0, 1, 3, 6]),
        rng.choice([1, 4, 8]),
    )
    least = 1 + sum(group.most_blocks(context, step, drafts, size) for group in groups)
    return PaperEngine(
        groups,
        draft_tokens=drafts,
        max_num_seqs=rng.randint(1, 6),
        max_num_batched_tokens=step,
        max_model_len=context,
        block_size=size,
        kv_blocks=least + rng.choice([0, 3, 40]),
        enable_prefix_caching=rng.random() < 0.85,
        retention_interval=rng.choice([None, 0, 0, 3 * size]),
    )


@pytest.mark.parametrize("groups", LAYOUTS.values(), ids=LAYOUTS)
def test_random_traffic_conserves_blocks_and_decodes_plainly(groups):
    seen = Counter()
    for seed in range(40):
        rng = Random(seed)
        engine, requests = random_engine(rng, groups), []
        while len(requests) < 12 or engine.scheduler.has_work:
            if len(requests) < 12 and (rng.random() < 0.5 or not engine.scheduler.has_work):
                prompt = random_tokens(rng.randint(1, 60), seed=rng.randrange(2))
                prompt += random_tokens(rng.choice([0, 0, 9]), seed=rng.random())
                requests.append(
                    engine.add(prompt, rng.randint(1, 30), cache_salt=rng.choice([None, None, "a"]))
                )
            engine.step()
            if rng.random() < 0.02:
                engine.scheduler.finish(rng.choice(requests), "abort")
            assert_blocks_conserved(engine)
        assert engine.cache.usage == 0
        for request in requests:
            prompt = request.tokens[: request.prompt_tokens]
            wanted = len(request.output) if request.finish_reason == "abort" else request.max_tokens
            assert request.output == plain_decoding(prompt, min(wanted, 80 - len(prompt))), seed
        totals = engine.scheduler.totals
        assert totals.output_tokens == sum(len(request.output) for request in requests)
        assert totals.hit_tokens == sum(request.cached_tokens or 0 for request in requests)
        assert sum(totals.accepted_by_position) == sum(sum(request.accepted_per_step) for request in requests)
        seen.update(preemptions=totals.preemptions, hits=totals.hit_tokens, steps=totals.verify_steps)
    assert min(seen.values()) > 20, "the traffic must reach what it is meant to test"


def test_a_long_prompt_is_chunked_and_shares_its_steps_with_decoding():
    engine = PaperEngine(max_num_batched_tokens=20)
    decoding = engine.add(random_tokens(5), 50)
    engine.step()
    long = engine.add(random_tokens(40, seed=1))
    steps = [[(chunk.request, len(chunk.tokens)) for chunk in engine.step()] for _ in range(3)]
    assert steps == [[(decoding, 4), (long, 16)], [(decoding, 4), (long, 16)], [(decoding, 4), (long, 8)]]


def test_a_request_that_skips_a_step_keeps_its_drafts():
    engine = PaperEngine(max_num_batched_tokens=4)
    first, second = engine.add([1, 2], 2), engine.add([3, 4], 9)
    engine.step()
    drafts = list(second.drafts)
    assert [chunk.request for chunk in engine.step()] == [first]
    (resumed,) = engine.step()
    assert len(drafts) == 3 and resumed.tokens == [second.tokens[2], *drafts]


def test_an_abort_during_a_step_discards_its_result():
    engine = PaperEngine()
    request = engine.add(random_tokens(40), 5)
    chunks = engine.scheduler.schedule()
    engine.scheduler.finish(request, "abort")
    assert engine.scheduler.update(chunks, [ChunkResult([1], [2, 3, 4])]) == []
    assert request.output == [] and engine.cache.usage == 0


def test_preempting_everyone_during_a_step_lets_a_reset_through_and_keeps_order_and_text():
    engine = PaperEngine()
    prompts = [random_tokens(40, seed) for seed in range(3)]
    requests = [engine.add(prompt, 9) for prompt in prompts]
    engine.step()
    chunks = engine.scheduler.schedule()
    engine.scheduler.preempt_all()
    assert engine.cache.reset() and list(engine.scheduler.waiting) == requests
    assert engine.scheduler.update(chunks, [ChunkResult([1], [2, 3, 4])] * 3) == []
    engine.drain()
    assert [request.output for request in requests] == [plain_decoding(prompt, 9) for prompt in prompts]


def test_a_stop_token_among_accepted_drafts_ends_the_output_there():
    prompt = random_tokens(10)
    expected = plain_decoding(prompt, 12)
    for stop in expected:
        request = PaperEngine().send(prompt, 30, stop_tokens=frozenset([stop]))
        assert (request.output, request.finish_reason) == (expected[: expected.index(stop) + 1], "stop")


def recomputation_after_preemption(faults):
    engine = PaperEngine(faults=faults, max_num_batched_tokens=32, kv_blocks=8, enable_prefix_caching=False)
    prompt = random_tokens(36, seed=1)
    engine.add(random_tokens(36), 40)
    victim = engine.add(prompt, 40)
    while not engine.scheduler.totals.preemptions:
        engine.step()
    assert victim.output and list(engine.scheduler.waiting) == [victim]
    engine.chunks.clear()
    engine.drain()
    assert victim.output == plain_decoding(prompt, 40)
    return [chunk for chunk in engine.chunks if chunk.request is victim and len(chunk.tokens) > 4]


def test_recomputation_carries_no_drafts():
    assert [chunk.num_drafts for chunk in recomputation_after_preemption([])] == [0, 0]


def test_stale_drafts_ride_on_the_last_chunk_of_recomputation_and_leave_the_text_right():
    assert [chunk.num_drafts for chunk in recomputation_after_preemption([Fault.STALE_DRAFTS])] == [0, 3]
