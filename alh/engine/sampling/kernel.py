"""`gumbel.draw` as two Triton kernels: one reads the logits once, and the other runs a row's two races."""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra import libdevice
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from alh.engine.sampling import gumbel

_TILE = tl.constexpr(gumbel.TILE_TOKENS)
_STREAM_STEP = tl.constexpr(gumbel.STREAM_STEP % 2**64)
_FIRST_MULTIPLIER = tl.constexpr(gumbel.FIRST_MULTIPLIER % 2**64)
_SECOND_MULTIPLIER = tl.constexpr(gumbel.SECOND_MULTIPLIER % 2**64)
_INFINITY = tl.constexpr(math.inf)
_LOG2_E = tl.constexpr(math.log2(math.e))


def draw(logits: Tensor, temperature: Tensor, keys: Tensor) -> Tensor:
    """As `gumbel.draw`. `logits` may have any strides."""
    rows, vocabulary = logits.shape
    tiles = triton.cdiv(vocabulary, gumbel.TILE_TOKENS)
    tile_logits = logits.new_empty(rows, tiles, dtype=torch.float64)
    tokens = logits.new_empty(rows, dtype=torch.int64)
    # From Hopper on a kernel can start before the one that it depends on has ended.
    overlap = torch.version.hip is None and torch.cuda.get_device_capability(logits.device) >= (9, 0)
    shared = logits, *logits.stride(), vocabulary, temperature.contiguous(), tile_logits, tiles, overlap
    with torch.cuda.device(logits.device):
        _weigh_tiles[(rows * tiles,)](*shared, num_warps=1)
        _run_races[(rows,)](
            *shared, keys.contiguous(), tokens, triton.next_power_of_2(tiles), num_warps=8, launch_pdl=overlap
        )
    return tokens


@triton.jit
def _weigh_tiles(
    logits: tl.tensor,
    row_stride: tl.tensor,
    token_stride: tl.tensor,
    vocabulary: tl.tensor,
    temperatures: tl.tensor,
    tile_logits: tl.tensor,
    tiles: tl.constexpr,
    overlap: tl.constexpr,
) -> None:
    """For each tile, the logit of one token that is as likely as all of the tile's."""
    if overlap:
        gdc_launch_dependents()
    row, tile = tl.program_id(0) // tiles, tl.program_id(0) % tiles
    values = _load_tile(logits, row_stride, token_stride, vocabulary, row, tile)
    temperature = tl.load(temperatures + row)
    peak = tl.reduce(values, 0, _max_or_nan)
    total = tl.sum(tl.exp2((values - peak) * (_LOG2_E / temperature)))
    # The total is NaN where the temperature is 0 or the peak is not finite. There the peak alone decides.
    excess = tl.where(total == total, temperature * tl.log(total), 0.0)
    tl.store(tile_logits + tl.program_id(0), peak.to(tl.float64) + excess)


@triton.jit
def _run_races(
    logits: tl.tensor,
    row_stride: tl.tensor,
    token_stride: tl.tensor,
    vocabulary: tl.tensor,
    temperatures: tl.tensor,
    tile_logits: tl.tensor,
    tiles: tl.constexpr,
    overlap: tl.constexpr,
    keys: tl.tensor,
    tokens: tl.tensor,
    padded_tiles: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    temperature, key = tl.load(temperatures + row), tl.load(keys + row)
    each_tile = tl.arange(0, padded_tiles)
    # No noise depends on the logits, so it is made while the last tiles are being weighed.
    tile_noise = temperature * _noise(key, _TILE + each_tile)
    token_noise = temperature * _noise(key, tl.arange(0, _TILE))
    if overlap:
        gdc_wait()
    weighed = tl.load(tile_logits + row * tiles + each_tile, each_tile < tiles, -_INFINITY)
    tile = _argmax(weighed + tile_noise)
    values = _load_tile(logits, row_stride, token_stride, vocabulary, row, tile)
    tl.store(tokens + row, tile * _TILE + _argmax(values.to(tl.float64) + token_noise))


@triton.jit
def _load_tile(
    logits: tl.tensor,
    row_stride: tl.tensor,
    token_stride: tl.tensor,
    vocabulary: tl.tensor,
    row: tl.tensor,
    tile: tl.tensor,
) -> tl.tensor:
    token = tile * _TILE + tl.arange(0, _TILE)
    pointers = logits + row.to(tl.int64) * row_stride + token.to(tl.int64) * token_stride
    return tl.load(pointers, token < vocabulary, -_INFINITY).to(tl.float32)


@triton.jit
def _noise(key: tl.tensor, numbers: tl.tensor) -> tl.tensor:
    """Float32 is enough: the winners are the draws near 0, where it keeps their relative precision."""
    bits = key.to(tl.uint64) + numbers.to(tl.uint64) * _STREAM_STEP
    bits = (bits ^ (bits >> 30)) * _FIRST_MULTIPLIER
    bits = (bits ^ (bits >> 27)) * _SECOND_MULTIPLIER
    bits = (bits ^ (bits >> 31)) >> 1
    uniform = tl.minimum((bits.to(tl.float32) + 0.5) * 2.0**-63, 1 - 2.0**-24)
    return -tl.log(-libdevice.log1p(-uniform))


@triton.jit
def _argmax(scores: tl.tensor) -> tl.tensor:
    """As torch has it: the first NaN, or else the first of the largest."""
    best = (scores == tl.reduce(scores, 0, _max_or_nan)) | (scores != scores)
    return tl.min(tl.where(best, tl.arange(0, scores.shape[0]), scores.shape[0]))


@triton.jit
def _max_or_nan(first: tl.tensor, second: tl.tensor) -> tl.tensor:
    return tl.maximum(first, second, propagate_nan=tl.PropagateNan.ALL)
