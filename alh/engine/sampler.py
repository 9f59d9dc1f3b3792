"""Picks the target's token at each position, and verifies drafts against those picks.

The drafter is greedy, so accepting a draft exactly when the target's own pick equals it is the
rejection rule of Leviathan et al. (2023) for a one-point proposal: the output has the target's
distribution. A pick's random number depends on the seed and the position alone, so a seeded request
gives the same text in any batch, with or without drafts.
"""

import hashlib
from collections.abc import Sequence

import torch
from torch import Tensor

from alh.engine.request import Chunk


def sample(logits: Tensor, temperature: Tensor, top_k: Tensor, top_p: Tensor, uniform: Tensor) -> Tensor:
    """A token for each row of `logits` [rows, vocabulary], by inverting the distribution at `uniform`.

    The other arguments are [rows]. Temperature 0 is greedy; `top_k` 0 and `top_p` 1 keep every token.
    """
    greedy = temperature == 0
    logits = logits.float()
    scaled = (logits - logits.amax(-1, keepdim=True)) / temperature.masked_fill(greedy, 1)[:, None]
    weights = scaled.exp()
    if bool(((top_k > 0) | (top_p < 1)).any()):
        weights = weights.masked_fill(weights < _least_kept(weights, top_k, top_p), 0)
    cumulative = weights.cumsum(-1)
    # The first token whose cumulative weight reaches a threshold in (0, total] has a weight above 0.
    drawn = torch.searchsorted(cumulative, (1 - uniform[:, None]) * cumulative[:, -1:])[:, 0]
    return torch.where(greedy, logits.argmax(-1), drawn.clamp_max(logits.shape[-1] - 1))


def _least_kept(weights: Tensor, top_k: Tensor, top_p: Tensor) -> Tensor:
    """The smallest weight in each row that survives top-k and then top-p. Ties survive together."""
    ranked = weights.sort(-1, descending=True).values
    ranks = torch.arange(ranked.shape[-1], device=ranked.device)
    in_top_k = (ranks < top_k[:, None]) | (top_k[:, None] == 0)
    cumulative = (ranked * in_top_k).cumsum(-1)
    in_top_p = (cumulative - ranked < top_p[:, None] * cumulative[:, -1:]) | (top_p[:, None] == 1)
    kept = (in_top_k & in_top_p).sum(-1, keepdim=True)
    return ranked.gather(-1, (kept - 1).clamp_min(0))


def sampled_positions(chunk: Chunk) -> range:
    """The positions whose logits the chunk needs: its last known token's and each draft's."""
    count = chunk.num_drafts + 1 if chunk.next_token is None else 0
    return range(chunk.end - count, chunk.end)


def verify(chunks: Sequence[Chunk], logits: Tensor) -> list[list[int]]:
    """Each chunk's accepted drafts and one token more. `logits` has a row for each sampled position."""
    picks = _pick(chunks, logits)
    outputs, offset = [], 0
    for chunk in chunks:
        own = picks[offset : offset + len(sampled_positions(chunk))]
        offset += len(own)
        drafts = chunk.tokens[len(chunk.tokens) - chunk.num_drafts :]
        accepted = next((index for index, draft in enumerate(drafts) if draft != own[index]), len(drafts))
        outputs.append(own[: accepted + 1])
    return outputs


def _pick(chunks: Sequence[Chunk], logits: Tensor) -> list[int]:
    rows = [(chunk.request.sampling, position) for chunk in chunks for position in sampled_positions(chunk)]
    if not any(sampling.temperature for sampling, _ in rows):
        return logits.argmax(-1).tolist()
    columns = torch.tensor(
        [
            (each.temperature, each.top_k, each.top_p, _uniform(each.seed, position))
            for each, position in rows
        ],
        dtype=torch.float32,
        device=logits.device,
    )
    temperature, top_k, top_p, uniform = columns.unbind(-1)
    return sample(logits, temperature, top_k.long(), top_p, uniform).tolist()


def _uniform(seed: int, position: int) -> float:
    """In [0, 1), with the 24 bits that float32 holds exactly."""
    return int.from_bytes(hashlib.blake2s(b"%d %d" % (seed, position), digest_size=3).digest()) / 2**24
