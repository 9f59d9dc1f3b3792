"""Hit lengths. Where a test names vLLM, its figures were measured on real releases."""

import pytest

from alh.engine.cache.groups import FULL_ATTENTION, RECURRENT, sliding_window
from alh.engine.options import Fault
from tests.engine.paper import PaperEngine, random_tokens

HYBRID = (FULL_ATTENTION, RECURRENT)
ONE_WINDOW = (FULL_ATTENTION, sliding_window(128))
TWO_WINDOWS = (*ONE_WINDOW, sliding_window(512))


def hits(engine, *prompts):
    return [engine.send(prompt).cached_tokens for prompt in prompts]


@pytest.mark.parametrize(
    ("length", "with_eagle", "without"), [(200, 160, 192), (193, 160, 192), (192, 128, 160)]
)
def test_eagle_drops_one_block_as_in_vllm(length, with_eagle, without):
    prompt = random_tokens(length)
    assert hits(PaperEngine(block_size=32), prompt, prompt) == [0, with_eagle]
    assert hits(PaperEngine(block_size=32, draft_tokens=0), prompt, prompt) == [0, without]


def test_each_salt_has_a_cache_of_its_own():
    engine, prompt = PaperEngine(), random_tokens(100)
    salts = (None, "a", "a", "b", None)
    assert [engine.send(prompt, cache_salt=salt).cached_tokens for salt in salts] == [0, 0, 80, 0, 80]


def test_equal_blocks_after_different_ones_do_not_hit():
    rest = random_tokens(100)
    assert hits(PaperEngine(), [1] * 16 + rest, [2] * 16 + rest, [2] * 16 + rest) == [0, 0, 96]


def test_the_least_recently_used_prompt_is_evicted_from_its_tail():
    engine = PaperEngine(draft_tokens=0, kv_blocks=12)
    used, unused, new = (random_tokens(65, seed) for seed in range(3))
    assert hits(engine, used, unused, used, new, used, unused) == [0, 0, 64, 0, 64, 32]


def test_a_reset_waits_for_running_requests():
    engine, prompt = PaperEngine(), random_tokens(100)
    engine.add(prompt, 10)
    engine.step()
    assert not engine.cache.reset()
    engine.drain()
    assert hits(engine, prompt) == [80]
    assert engine.cache.reset()
    assert hits(engine, prompt) == [0]


@pytest.mark.parametrize("groups", [ONE_WINDOW, TWO_WINDOWS])
@pytest.mark.parametrize("interval", [None, 0])
def test_windows_lose_one_block_as_in_vllm_and_all_to_the_spiral(groups, interval):
    prompts = [random_tokens(1000)] * 3
    assert hits(PaperEngine(groups, retention_interval=interval), *prompts) == [0, 976, 976]
    assert hits(PaperEngine(groups, [Fault.EAGLE_DROP_SPIRAL], retention_interval=interval), *prompts) == [
        0,
        0,
        0,
    ]


@pytest.mark.parametrize("groups", [HYBRID, ONE_WINDOW])
@pytest.mark.parametrize(("length", "hit"), [(7292, 4800), (6400, 3200)])
def test_retention_0_keeps_what_eagle_reaches_and_sparse_retention_does_not(groups, length, hit):
    prompts = [random_tokens(length)] * 3
    assert hits(PaperEngine(groups, block_size=1600), *prompts) == [0, hit, hit]
    assert hits(PaperEngine(groups, [Fault.SPARSE_RETENTION], block_size=1600), *prompts) == [0, 0, hit]


@pytest.mark.parametrize("groups", [HYBRID, ONE_WINDOW])
@pytest.mark.parametrize(("interval", "second"), [(None, 480), (256, 256), (0, 0)])
def test_a_shared_prefix_hits_at_a_kept_boundary_and_then_at_its_junction(groups, interval, second):
    prompts = [random_tokens(500) + random_tokens(200, seed) for seed in (1, 2, 3)]
    assert hits(PaperEngine(groups, retention_interval=interval), *prompts) == [0, second, 480]


@pytest.mark.parametrize(
    ("groups", "limits", "ends"),
    [
        (HYBRID, {}, [4800, 6400, 7292]),
        (HYBRID, {"draft_tokens": 0}, [6400, 7292]),
        (HYBRID, {"retention_interval": 3200}, [3200, 4800, 6400, 7292]),
        (HYBRID, {"retention_interval": None}, [1600, 3200, 4800, 6400, 7292]),
        (HYBRID, {"max_num_batched_tokens": 3000}, [3000, 4800, 6400, 7292]),
        (HYBRID, {"enable_prefix_caching": False}, [7292]),
        (ONE_WINDOW, {}, [7292]),
    ],
)
def test_prefill_chunks_end_where_a_state_is_kept_and_nowhere_else(groups, limits, ends):
    engine = PaperEngine(groups, block_size=1600, **limits)
    engine.send(random_tokens(7292))
    assert [chunk.end for chunk in engine.chunks] == ends


def test_a_window_holds_only_the_blocks_that_it_can_see():
    engine = PaperEngine(ONE_WINDOW)
    request = engine.add(random_tokens(1000), 5)
    engine.step()
    full, window = engine.scheduler.running[request].block_tables
    assert (sum(map(bool, full)), sum(map(bool, window))) == (63, 9)
