"""Draws tokens by Gumbel-max in two levels, in plain torch. The plugin's kernel makes the same draws on a GPU.

One race among tiles of the vocabulary, each weighing what its tokens do together, and one among the tokens
of the tile that won, give the softmax exactly. That takes noise for a tile's worth of logits, not for all.

Inverting the cumulative distribution would take less still. But there a rounding error in one likely token
shifts every rare token after it, so the batch, which decides the rounding, would change a seeded text.
"""

import math

import torch
from torch import Tensor
from torch.nn import functional

from alh.plugin.sampler.constants import FIRST_MULTIPLIER, SECOND_MULTIPLIER, STREAM_STEP, TILE_TOKENS


def draw(logits: Tensor, temperature: Tensor, keys: Tensor) -> Tensor:
    """A token for each row of `logits` [rows, vocabulary], given a temperature and a random int64 for each.

    A row gets its argmax at temperature 0, and also if it has a NaN, +inf or nothing but -inf.
    """
    if logits.shape[1] <= TILE_TOKENS:
        return race(logits, temperature, keys)
    padded = functional.pad(logits.float(), (0, -logits.shape[1] % TILE_TOKENS), value=-math.inf)
    tiles = torch.unflatten(padded, 1, (-1, TILE_TOKENS))
    tile = race(_tile_logits(tiles, temperature), temperature, keys, first_number=TILE_TOKENS)
    return tile * TILE_TOKENS + race(tiles[torch.arange(len(tiles)), tile], temperature, keys)


def race(logits: Tensor, temperature: Tensor, keys: Tensor, first_number: int = 0) -> Tensor:
    """Gumbel-max in float64, with noise for every logit from its row's random stream."""
    numbers = torch.arange(first_number, first_number + logits.shape[1], device=logits.device)
    # The winners are the draws near 0, where a float keeps all of their 63 bits.
    uniform = random_bits(keys, numbers).double().add_(0.5).mul_(2.0**-63).clamp_max_(1 - 2.0**-53)
    negative_noise = uniform.neg_().log1p_().neg_().log_()
    return (logits - negative_noise.mul_(temperature[:, None])).argmax(1)


def random_bits(keys: Tensor, numbers: Tensor) -> Tensor:
    """[keys, numbers]: the top 63 bits of those numbers of each key's stream."""
    bits = keys[:, None] + numbers * STREAM_STEP
    for shift, multiplier in ((30, FIRST_MULTIPLIER), (27, SECOND_MULTIPLIER)):
        bits.bitwise_xor_(_shifted(bits, shift)).mul_(multiplier)
    return _shifted(bits.bitwise_xor_(_shifted(bits, 31)), 1)


def _shifted(bits: Tensor, places: int) -> Tensor:
    """Torch shifts only signed integers, so the copies of the sign have to be cleared."""
    return (bits >> places).bitwise_and_(2 ** (64 - places) - 1)


def _tile_logits(tiles: Tensor, temperature: Tensor) -> Tensor:
    """For each tile, the logit of one token that is as likely as all of the tile's."""
    peak = tiles.amax(2)
    total = (tiles - peak[..., None]).div_(temperature[:, None, None]).exp_().sum(2)
    # The total is NaN where the temperature is 0 or the peak is not finite. There the peak alone decides.
    return peak.double() + (temperature[:, None] * total.log()).nan_to_num(0)
