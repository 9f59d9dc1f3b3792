"""Picks the target's token at each position, and verifies drafts against those picks.

The drafter is greedy, so accepting a draft exactly when the target's own pick equals it is the
rejection rule of Leviathan et al. (2023) for a one-point proposal: the output has the target's
distribution. A pick's random numbers depend on the seed and the position alone, so a seeded request
gives the same text in any batch, with or without drafts.
"""

import hashlib
from collections.abc import Sequence

import torch
from torch import Tensor

from alh.engine.attention import indices
from alh.engine.request import Chunk, Logprobs
from alh.engine.sampling import gumbel
from alh.engine.sampling.truncation import truncate


def sampled_positions(chunk: Chunk) -> range:
    """The positions whose logits the chunk needs: its last known token's and each draft's."""
    count = chunk.num_drafts + 1 if chunk.next_token is None else 0
    return range(chunk.end - count, chunk.end)


def random_key(seed: int, position: int) -> int:
    digest = hashlib.blake2s(b"%d %d" % (seed, position), digest_size=8).digest()
    return int.from_bytes(digest, signed=True)


def logprobs_of(chunks: Sequence[Chunk], logits: Tensor, sampled: list[list[int]]) -> list[list[Logprobs]]:
    """Of each chunk's `sampled` tokens; none where its request does not ask."""
    reports: list[list[Logprobs]] = []
    offset = 0
    for chunk, tokens in zip(chunks, sampled, strict=True):
        reports.append([])
        if tokens and (count := chunk.request.sampling.top_logprobs) is not None:
            rows = logits[offset : offset + len(tokens)].float().log_softmax(-1)
            own = rows.gather(1, indices(tokens, rows)[:, None]).flatten().tolist()
            values, ids = (part.tolist() for part in rows.topk(min(count, rows.shape[1])))
            for logprob, top_ids, top_values in zip(own, ids, values, strict=True):
                reports[-1].append(Logprobs(logprob, list(zip(top_ids, top_values, strict=True))))
        offset += len(sampled_positions(chunk))
    return reports


class Sampler:
    def verify(self, chunks: Sequence[Chunk], logits: Tensor) -> list[list[int]]:
        """Each chunk's accepted drafts and one token more. `logits` has a row for each sampled position."""
        picks = self._pick(chunks, logits).tolist()
        outputs, offset = [], 0
        for chunk in chunks:
            own = picks[offset : offset + len(sampled_positions(chunk))]
            offset += len(own)
            drafts = chunk.tokens[len(chunk.tokens) - chunk.num_drafts :]
            accepted = next((index for index, draft in enumerate(drafts) if draft != own[index]), len(drafts))
            outputs.append(own[: accepted + 1])
        return outputs

    def draw(self, logits: Tensor, temperature: Tensor, keys: Tensor) -> Tensor:
        if not logits.is_cuda:
            return gumbel.draw(logits, temperature, keys)
        from alh.plugin.sampler import kernel  # torch's CPU builds come without Triton

        return kernel.draw(logits, temperature, keys)

    def _pick(self, chunks: Sequence[Chunk], logits: Tensor) -> Tensor:
        rows = [(chunk.request.sampling, at) for chunk in chunks for at in sampled_positions(chunk)]
        settings = [sampling for sampling, _ in rows]
        if not any(each.temperature for each in settings):
            return logits.argmax(-1)
        temperature = logits.new_tensor([each.temperature for each in settings], dtype=torch.float32)
        keys = indices([random_key(sampling.seed, position) for sampling, position in rows], logits)
        return self.draw(truncate(logits, settings), temperature, keys)
