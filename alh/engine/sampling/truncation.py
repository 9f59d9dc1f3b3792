"""Top-k and then top-p, in vLLM's order. Tokens that tie with the last one kept are kept too."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from alh.engine.attention import indices
from alh.engine.request import Sampling


def truncate(logits: Tensor, settings: Sequence[Sampling]) -> Tensor:
    """`logits` with -inf for the tokens that a row's settings rule out."""
    vocabulary = logits.shape[1]
    if rows := [row for row, each in enumerate(settings) if each.temperature and 0 < each.top_k < vocabulary]:
        counts = [settings[row].top_k for row in rows]
        ranked = logits[indices(rows, logits)].topk(max(counts)).values
        logits = _keep(logits, rows, ranked, indices(counts, logits))
    if rows := [row for row, each in enumerate(settings) if each.temperature and each.top_p < 1]:
        columns = [(settings[row].temperature, settings[row].top_p) for row in rows]
        temperature, top_p = torch.tensor(columns, dtype=torch.float64, device=logits.device).chunk(2, 1)
        chosen = logits[indices(rows, logits)]
        # What top-k has ruled out need not be sorted.
        ranked = chosen.topk(max(1, int((chosen != -math.inf).sum(1).max()))).values
        # Float32 would stop adding up the rare tokens once the sum is near 1.
        cumulative = (ranked.double() / temperature).softmax(1).cumsum(1)
        logits = _keep(logits, rows, ranked, 1 + (cumulative[:, :-1] < top_p).sum(1))
    return logits


def _keep(logits: Tensor, rows: list[int], ranked: Tensor, counts: Tensor) -> Tensor:
    """In each of `rows`, rule out what is below the first `counts` of its `ranked` logits."""
    least = logits.new_full((len(logits), 1), -math.inf)
    least[indices(rows, logits)] = ranked.gather(1, counts[:, None] - 1)
    return logits.masked_fill(logits < least, -math.inf)
