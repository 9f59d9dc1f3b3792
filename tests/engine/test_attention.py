import math
from random import Random

import pytest
import torch

from alh.engine import padded_attention
from alh.engine.attention import PagedAttention, Span
from alh.engine.padded_attention import PaddedAttention

HEADS, KV_HEADS, WIDTH, BLOCK = 6, 2, 8, 4


def dense(queries, keys, values, lookback):
    keys, values = (tensor.repeat_interleave(HEADS // KV_HEADS, 1) for tensor in (keys, values))
    age = torch.arange(len(keys))[:, None] - torch.arange(len(keys))
    hidden = (age < 0) | (age > (len(keys) if lookback is None else lookback))
    scores = torch.einsum("qhd,khd->hqk", queries, keys).masked_fill(hidden, -math.inf) / math.sqrt(WIDTH)
    return torch.einsum("hqk,khd->qhd", scores.softmax(-1), values)


@pytest.mark.parametrize("lookback", [None, 0, 5, 150])
@pytest.mark.parametrize("last_only", [False, True])
@pytest.mark.parametrize("attention", [PagedAttention, PaddedAttention])
def test_equals_dense_attention_in_memory_full_of_nan(attention, lookback, last_only, device, monkeypatch):
    if attention is PagedAttention and device == "cuda":
        pytest.skip("a GPU runs the padded one")
    monkeypatch.setattr(padded_attention, "_BATCH_SLOTS", 700)
    memory = torch.full((200, BLOCK, 2 * KV_HEADS, WIDTH), math.nan, device=device)
    blocks = Random(0).sample(range(200), 200)
    tables = blocks[:100], blocks[100:]
    sequences = [[torch.randn(320, heads, WIDTH) for heads in (HEADS, KV_HEADS, KV_HEADS)] for _ in tables]
    expected = [dense(*sequence, lookback) for sequence in sequences]
    for step in ([(0, 7), (0, 1)], [(7, 301), (1, 30)], [(301, 302), (30, 36)], [(302, 303), (36, 37)]):
        spans = [Span(*bounds, table) for bounds, table in zip(step, tables, strict=True)]
        inputs = [
            torch.cat([tensor[start:end] for tensor, (start, end) in zip(pair, step, strict=True)]).to(device)
            for pair in zip(*sequences, strict=True)
        ]
        output = attention(spans, memory, lookback, last_only)(memory, *inputs).cpu()
        parts = output.split([end - start for start, end in step])
        for part, whole, (start, end) in zip(parts, expected, step, strict=True):
            count = 1 if last_only else end - start
            torch.testing.assert_close(part[-count:], whole[end - count : end])
