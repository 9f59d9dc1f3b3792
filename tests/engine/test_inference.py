"""Real inference on the shipped pairs: no feature of the engine may change the text."""

from random import Random

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention

from alh.errors import UsageError
from tests.canary.pairs import DISTINCT_PAIRS
from tests.engine.offline import canary_prompts, engine_with, generate

TYPES = [0, 1, 0, 0, 1, 0]


@pytest.fixture(scope="module", params=DISTINCT_PAIRS)
def plain(request):
    """A pair, prompts, and what decoding each alone and without a cache or drafts gives."""
    prompts, answers = canary_prompts([330, 150], TYPES)
    # The canary is too sure of its answers for a small error to show, so one prompt is nonsense to it.
    prompts.append(prompts[0][:300] + Random(0).choices(range(256), k=21))
    engine = engine_with(model=request.param, draft_tokens=0, enable_prefix_caching=False, max_num_seqs=1)
    outputs = [done.output for done in generate(engine, prompts)]
    assert sum(map(list.__eq__, outputs, answers)) >= len(answers) - 1
    return request.param, prompts, outputs


@pytest.mark.parametrize("seed", range(3))
def test_drafting_caching_and_chunking_keep_the_greedy_text(plain, seed, device):
    model, prompts, outputs = plain
    rng = Random(seed)
    engine = engine_with(
        model=model,
        device=device,
        draft_tokens=(5, 2, 0)[seed],
        block_size=(32, 16, 8)[seed],
        retention_interval=(0, None, 64)[seed],
        max_num_batched_tokens=rng.randint(40, 200),
        max_num_seqs=rng.randint(2, 4),
    )
    assert [done.output for done in generate(engine, prompts)] == outputs
    assert engine.scheduler.totals.hit_tokens > 0 and engine.scheduler.cache.usage == 0


def test_drafts_are_as_good_from_the_cache_and_in_chunks_as_without(plain):
    model, prompts, _ = plain
    cold = generate(engine_with(model=model, enable_prefix_caching=False), prompts[:2])
    engine = engine_with(model=model, max_num_batched_tokens=77, max_num_seqs=1)
    first, second = generate(engine, prompts[:2]), generate(engine, prompts[:2])
    assert all(done.cached_tokens for done in second)
    counts = [[done.accepted_per_step for done in run] for run in (cold, first, second)]
    assert counts[0] == counts[1] == counts[2]
    assert sum(map(sum, counts[0])) > sum(map(len, counts[0]))


@pytest.mark.parametrize("caching", [True, False])
def test_preemption_keeps_the_text(plain, caching, device):
    model = plain[0]
    prompts, _ = canary_prompts([30] * 5, range(5))
    settings = {"model": model, "block_size": 8, "max_num_batched_tokens": 48, "max_model_len": 128}
    roomy = engine_with(**settings)
    expected = [done.output for done in generate(roomy, prompts, 40)]
    engine = engine_with(
        **settings,
        device=device,
        kv_blocks=52 if "window" in model else 28,
        enable_prefix_caching=caching,
    )
    assert [done.output for done in generate(engine, prompts, 40)] == expected
    assert engine.scheduler.totals.preemptions > 0 == roomy.scheduler.totals.preemptions


@pytest.mark.parametrize(("gpus", "name", "seen"), [(0, "cuda", "no CUDA GPU"), (2, "cuda:2", "only 2")])
def test_a_gpu_that_is_not_there_is_refused(monkeypatch, gpus, name, seen):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: gpus)
    with pytest.raises(UsageError, match=f"sees {seen}.*--device cpu"):
        engine_with(device=name)


def test_output_ends_at_the_context_limit():
    (prompt,), (answer,) = canary_prompts([60], [0])
    (done,) = generate(engine_with(max_model_len=len(prompt) + 17), [prompt], max_tokens=100)
    assert (done.output, done.finish_reason) == (answer[:17], "length")


def test_paged_steps_compute_what_one_dense_pass_does(plain):
    """Text can stay right through a small error, so this compares the logits that were sampled from."""
    model, prompts, _ = plain
    engine = engine_with(model=model, block_size=8, max_num_batched_tokens=50)
    generate(engine, prompts[:1], 1)
    seen, logits = [], engine.target.logits
    engine.target.logits = lambda hidden: seen.append(logits(hidden)) or seen[-1]
    (done,) = generate(engine, prompts[:1], 40)
    assert done.cached_tokens and 0 < sum(done.accepted_per_step) < sum(done.drafted_per_step)

    def attend(layer, queries, keys, values):
        age = torch.arange(len(keys))[:, None] - torch.arange(len(keys))
        visible = (age >= 0) & (age < (engine.target.config.windows[layer] or len(keys)))
        by_head = (tensor.transpose(0, 1) for tensor in (queries, keys, values))
        return scaled_dot_product_attention(*by_head, visible, enable_gqa=True).transpose(0, 1)

    tokens = torch.tensor(done.tokens)
    hidden, _ = engine.target(tokens, torch.arange(len(tokens)), attend)
    steps = zip([rows for rows in seen if len(rows)], [0, *done.accepted_per_step], strict=True)
    stood = torch.cat([rows[: accepted + 1] for rows, accepted in steps])[:40]
    torch.testing.assert_close(stood, logits(hidden[-41:-1]), atol=2e-3, rtol=0)
