"""Top-k, top-p, seeds and verification, alone and through the real engine."""

import math

import pytest
import torch
from scipy import stats
from torch.nn.functional import scaled_dot_product_attention

from alh.engine.request import Chunk, Request, Sampling
from alh.engine.sampling.sampler import Sampler, sampled_positions
from alh.engine.sampling.truncation import truncate
from tests.engine.offline import canary_prompts, engine_with, generate

PROBABILITIES = torch.tensor([0.1, 0.4, 0.0, 0.2, 0.3])
SIGNIFICANCE = 1e-4
KEPT = {
    Sampling(1): [0, 1, 3, 4],
    Sampling(1, top_k=3): [1, 3, 4],
    Sampling(1, top_k=1): [1],
    Sampling(1, top_k=2**31): [0, 1, 3, 4],
    Sampling(1, top_p=0.75): [1, 3, 4],
    Sampling(0.5, top_p=0.75): [1, 4],  # top-p sees the temperature
    Sampling(1, top_k=3, top_p=0.75): [1, 4],  # and what top-k has left
    Sampling(1, top_p=1e-300): [1],
    Sampling(1e-5, top_p=0.99): [1],
}


def kept(logits, settings):
    return [row.nonzero()[:, 0].tolist() for row in truncate(logits, settings) != -math.inf]


def test_each_row_is_truncated_by_its_own_settings(device):
    logits = PROBABILITIES.log().to(device).expand(len(KEPT), -1)
    assert kept(logits, list(KEPT)) == list(KEPT.values())
    assert [kept(logits[:1], [sampling])[0] for sampling in KEPT] == list(KEPT.values())


def test_truncation_keeps_ties_and_leaves_broken_rows_their_argmax(device):
    rows = [[1, 1, 1, 0], [-math.inf] * 4, [0, math.nan, 1, 2], [0, 1, math.inf, 2]]
    logits = torch.tensor(rows, device=device)
    for sampling in (Sampling(1, top_k=2), Sampling(1, top_p=0.4)):
        assert kept(logits[:1], [sampling]) == [[0, 1, 2]] and kept(logits[1:2], [sampling]) == [[]]
        assert truncate(logits, [sampling] * 4).argmax(1).tolist() == [0, 0, 1, 2]


def test_top_p_counts_tokens_too_rare_for_float32_to_add(device):
    logits = math.log(1e-8) - torch.arange(100_001, device=device) * 1e-5
    logits[0] = 0
    top_p = float(logits.double().softmax(0)[:50_000].sum()) - 1e-9
    assert len(kept(logits[None], [Sampling(1, top_p=top_p)])[0]) == 50_000


@pytest.mark.parametrize("draft", [1, 2])
def test_verification_keeps_the_distribution_whatever_the_draft(device, draft):
    chunks = [
        Chunk(Request([0], 9, Sampling(temperature=1, seed=seed)), 0, [0, draft], 1, None, [], True)
        for seed in range(4000)
    ]
    outputs = Sampler().verify(chunks, PROBABILITIES.log().to(device).expand(2 * len(chunks), -1))
    assert all((len(output) == 2) == (output[0] == draft) for output in outputs)
    for position in range(2 if PROBABILITIES[draft] else 1):
        tokens = torch.tensor([output[position] for output in outputs if len(output) > position])
        error = tokens.bincount(minlength=5) / len(tokens) - PROBABILITIES
        assert (error.abs() <= 4 * (PROBABILITIES * (1 - PROBABILITIES) / len(tokens)).sqrt()).all()


def sample_texts(engine, prompt, settings, max_tokens=12):
    requests = [Request(list(prompt), max_tokens, sampling) for sampling in settings]
    for request in requests:
        engine.scheduler.add(request)
    generate(engine, [])
    return requests


def follows_the_target(engine, requests):
    """If each token came from the target's distribution, its quantile in that distribution is uniform."""

    def attend(_, *inputs):
        by_head = (tensor.transpose(1, 2) for tensor in inputs)
        return scaled_dot_product_attention(*by_head, is_causal=True, enable_gqa=True).transpose(1, 2)

    sampling, start = requests[0].sampling, requests[0].prompt_tokens
    tokens = torch.tensor([done.tokens for done in requests], device=engine.runner.memory[0].device)
    hidden, _ = engine.target(tokens, torch.arange(tokens.shape[1], device=tokens.device), attend)
    logits = engine.target.logits(hidden[:, start - 1 : -1]).flatten(0, 1).double().cpu()
    ranked, order = (logits / sampling.temperature).softmax(1).sort(descending=True)
    ranked[:, sampling.top_k or logits.shape[1] :] = 0
    ranked[ranked.cumsum(1) - ranked >= sampling.top_p * ranked.sum(1, keepdim=True)] = 0
    ranked /= ranked.sum(1, keepdim=True)
    drawn = order == tokens[:, start:].reshape(-1, 1).cpu()
    quantiles = ranked.cumsum(1)[drawn] - torch.rand(len(ranked)) * ranked[drawn]
    return bool(ranked[drawn].all()) and stats.kstest(quantiles, "uniform").pvalue > SIGNIFICANCE


@pytest.mark.parametrize("limits", [{}, {"top_k": 20}, {"top_k": 200, "top_p": 0.9}])
def test_speculative_and_plain_sampling_both_follow_the_target(device, limits):
    (prompt,), _ = canary_prompts([24], [0])
    settings = [Sampling(4, seed=seed, **limits) for seed in range(400 if device == "cuda" else 48)]
    plain, speculative = (engine_with(device=device, draft_tokens=count) for count in (0, 3))
    expected, requests = (sample_texts(engine, prompt, settings) for engine in (plain, speculative))
    assert follows_the_target(speculative, requests)
    assert [done.output for done in requests] == [done.output for done in expected]
    assert len({tuple(done.output) for done in requests}) > len(requests) / 4
    totals = speculative.scheduler.totals
    assert 0.1 < sum(totals.accepted_by_position) / totals.draft_tokens < 0.9


def test_a_verifier_that_favours_drafts_would_be_noticed(device, monkeypatch):
    verify = Sampler.verify

    def lenient(self, chunks, logits):
        row = 0
        for chunk in chunks:
            for index, draft in enumerate(chunk.tokens[len(chunk.tokens) - chunk.num_drafts :]):
                logits[row + index, draft] += 8
            row += len(sampled_positions(chunk))
        return verify(self, chunks, logits)

    monkeypatch.setattr(Sampler, "verify", lenient)
    (prompt,), _ = canary_prompts([24], [0])
    engine = engine_with(device=device, draft_tokens=3)
    requests = sample_texts(engine, prompt, [Sampling(4, seed=seed) for seed in range(48)])
    assert not follows_the_target(engine, requests)


def test_a_seed_fixes_the_text_in_any_batch_and_through_preemption(device):
    (prompt,), _ = canary_prompts([30], [0])
    settings = [
        Sampling(6, seed=7),
        Sampling(0),
        Sampling(6, top_k=200, top_p=0.98, seed=7),
        Sampling(6, top_p=0.5, seed=-(2**70)),
        Sampling(6, seed=8),
    ]
    alone = engine_with(device=device, draft_tokens=0, max_num_seqs=1)
    cramped = engine_with(device=device, block_size=8, kv_blocks=20, max_num_batched_tokens=48)
    expected, texts = (
        [tuple(done.output) for done in sample_texts(engine, prompt, settings, 30)]
        for engine in (alone, cramped)
    )
    assert texts == expected and len(set(texts)) == len(settings)
    assert cramped.scheduler.totals.preemptions and cramped.scheduler.totals.accepted_by_position[0]
