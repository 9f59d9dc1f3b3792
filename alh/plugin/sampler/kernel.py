"""The engine's `gumbel.draw` as two Triton kernels: one reads the logits once, and the other runs the races."""

# Triton is absent beside torch for CPU, so its decorator has no type.
# mypy: allow-untyped-decorators

import math

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra import libdevice
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from . import constants

_TILES_PER_PROGRAM = 4  # a warp each; with fewer, starting the programs takes longer than their reading

_TILE = tl.constexpr(constants.TILE_TOKENS)
_STREAM_STEP = tl.constexpr(constants.STREAM_STEP % 2**64)
_FIRST_MULTIPLIER = tl.constexpr(constants.FIRST_MULTIPLIER % 2**64)
_SECOND_MULTIPLIER = tl.constexpr(constants.SECOND_MULTIPLIER % 2**64)
_INFINITY = tl.constexpr(math.inf)
_LOG2_E = tl.constexpr(math.log2(math.e))
_LARGEST_INT64 = tl.constexpr(2**63 - 1)


def draw(logits: Tensor, temperature: Tensor, keys: Tensor) -> Tensor:
    """As `gumbel.draw`. `logits` may have any strides."""
    rows, vocabulary = logits.shape
    tiles = triton.cdiv(vocabulary, constants.TILE_TOKENS)
    tile_logits = logits.new_empty(rows, tiles, dtype=torch.float64)
    tokens = logits.new_empty(rows, dtype=torch.int64)
    # From Hopper on, a kernel can start before the one that it depends on has ended.
    overlap = torch.cuda.get_device_capability(logits.device) >= (9, 0)
    shared = logits, *logits.stride(), vocabulary, temperature.contiguous(), tile_logits, tiles, overlap
    with torch.cuda.device(logits.device):
        _weigh_tiles[(rows * triton.cdiv(tiles, _TILES_PER_PROGRAM),)](
            *shared, _TILES_PER_PROGRAM, _warp_tokens(logits), num_warps=_TILES_PER_PROGRAM
        )
        _run_races[(rows,)](
            *shared, keys.contiguous(), tokens, triton.next_power_of_2(tiles), num_warps=8, launch_pdl=overlap
        )
    return tokens


def draw_for_requests(
    logits: Tensor, requests: Tensor, temperatures: Tensor, seeds: Tensor, positions: Tensor
) -> Tensor:
    """As vLLM's `gumbel_sample`, of logits that are already divided by the temperature.

    Each row has a position, and a request that indexes `temperatures` and `seeds`, or -1 if it is padding.
    """
    rows = len(logits)
    temperature, keys = logits.new_empty(rows, dtype=torch.float32), logits.new_empty(rows, dtype=torch.int64)
    _describe_rows[(rows,)](
        requests.contiguous(), temperatures, seeds, positions.contiguous(), temperature, keys, num_warps=1
    )
    return draw(logits, temperature, keys)


def _warp_tokens(logits: Tensor) -> int:
    """What a warp reads with one instruction: 16 bytes a thread, if Triton can prove that they are aligned."""
    aligned = not any(number % 16 for number in (logits.data_ptr(), logits.stride(0), logits.shape[1]))
    return 32 * (16 // logits.element_size() if aligned and logits.stride(1) == 1 else 1)


@triton.jit
def _describe_rows(
    requests: tl.tensor,
    temperatures: tl.tensor,
    seeds: tl.tensor,
    positions: tl.tensor,
    row_temperatures: tl.tensor,
    keys: tl.tensor,
) -> None:
    """A key depends on the seed and the position alone, so the batch does not change a seeded text."""
    row = tl.program_id(0)
    request = tl.load(requests + row).to(tl.int64)
    is_greedy = tl.load(temperatures + request, request >= 0, 0.0) == 0
    tl.store(row_temperatures + row, tl.where(is_greedy, 0.0, 1.0))
    seed, position = tl.load(seeds + request, request >= 0, 0), tl.load(positions + row)
    key = _mixed(_mixed(seed.to(tl.uint64)) + position.to(tl.uint64) * _STREAM_STEP)
    tl.store(keys + row, key.to(tl.int64, bitcast=True))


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
    tiles_per_program: tl.constexpr,
    warp_tokens: tl.constexpr,
) -> None:
    """For each tile, the logit of one token that is as likely as all of the tile's."""
    if overlap:
        gdc_launch_dependents()
    programs_per_row = tl.cdiv(tiles, tiles_per_program)
    row = (tl.program_id(0) // programs_per_row).to(tl.int64)
    tile = tl.program_id(0) % programs_per_row * tiles_per_program + tl.arange(0, tiles_per_program)
    # In this shape Triton leaves a tile to one warp, so that no reduction goes through shared memory.
    in_tile = tl.arange(0, _TILE // warp_tokens)[:, None] * warp_tokens + tl.arange(0, warp_tokens)[None, :]
    token = tile[:, None, None] * _TILE + in_tile[None, :, :]
    temperature = tl.load(temperatures + row)
    values = _load(logits + row * row_stride, token_stride, vocabulary, token)
    peak = tl.reduce(tl.reduce(values, 1, _max_or_nan), 1, _max_or_nan)
    total = tl.sum(tl.sum(tl.exp2((values - peak[:, None, None]) * (_LOG2_E / temperature)), 1), 1)
    # The total is NaN where the temperature is 0 or the peak is not finite. There the peak alone decides.
    excess = tl.where(total == total, temperature * libdevice.fast_logf(total), 0.0)
    tl.store(tile_logits + row * tiles + tile, peak.to(tl.float64) + excess, tile < tiles)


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
    each_tile, in_tile = tl.arange(0, padded_tiles), tl.arange(0, _TILE)
    tile_noise, token_noise = _noise(key, each_tile + _TILE), _noise(key, in_tile)
    if overlap:
        # No noise depends on the logits, so it is made while the last tiles are being weighed.
        tile_noise, token_noise = _computed_by_now(tile_noise), _computed_by_now(token_noise)
        gdc_wait()
    weighed = tl.load(tile_logits + row * tiles + each_tile, each_tile < tiles, -_INFINITY)
    first_token = _argmax(weighed + temperature * tile_noise) * _TILE
    # Wide loads would give threads other tokens than they have the noise of.
    token = tl.max_contiguous(first_token + in_tile, 1)
    values = _load(logits + row * row_stride, token_stride, vocabulary, token)
    tl.store(tokens + row, first_token + _argmax(values.to(tl.float64) + temperature * token_noise))


@triton.jit
def _load(row: tl.tensor, stride: tl.tensor, vocabulary: tl.tensor, token: tl.tensor) -> tl.tensor:
    pointers = row + token.to(tl.int64) * stride
    return tl.load(pointers, token < vocabulary, -_INFINITY, eviction_policy="evict_first").to(tl.float32)


@triton.jit
def _noise(key: tl.tensor, numbers: tl.tensor) -> tl.tensor:
    """Float32 is enough: the winners are the draws near 0, where it keeps their relative precision."""
    bits = _mixed(key.to(tl.uint64) + numbers.to(tl.uint64) * _STREAM_STEP) >> 1
    uniform = tl.minimum((bits.to(tl.float32) + 0.5) * 2.0**-63, 1 - 2.0**-24)
    # -log(1 - u), by its series where the subtraction would round u away.
    series = uniform * (1 + uniform * (1 / 2 + uniform * (1 / 3 + uniform / 4)))
    return -libdevice.fast_logf(tl.where(uniform < 1 / 32, series, -libdevice.fast_logf(1 - uniform)))


@triton.jit
def _mixed(bits: tl.tensor) -> tl.tensor:
    bits = (bits ^ (bits >> 30)) * _FIRST_MULTIPLIER
    bits = (bits ^ (bits >> 27)) * _SECOND_MULTIPLIER
    return bits ^ (bits >> 31)


@triton.jit
def _computed_by_now(noise: tl.tensor) -> tl.tensor:
    """Asserts that it is a number, which it always is. The assembler would else put it off until its use."""
    check: tl.constexpr = "{ .reg .pred nan; setp.nan.f32 nan, $1, $1; @nan trap; mov.f32 $0, $1; }"
    return tl.inline_asm_elementwise(check, "=f,f", [noise], tl.float32, is_pure=False, pack=1)


@triton.jit
def _argmax(scores: tl.tensor) -> tl.tensor:
    """The first NaN, or else the first of the largest, as in torch.

    It takes one reduction: float64 scores become integers of the same order, with the index in the last bits.
    """
    last: tl.constexpr = scores.shape[0] - 1
    bits = scores.to(tl.int64, bitcast=True)
    ordered = tl.where(scores != scores, _LARGEST_INT64, tl.where(bits < 0, -(bits & _LARGEST_INT64), bits))
    return ~tl.max((ordered | last) - tl.arange(0, last + 1)).to(tl.int32) & last


@triton.jit
def _max_or_nan(first: tl.tensor, second: tl.tensor) -> tl.tensor:
    return tl.maximum(first, second, propagate_nan=tl.PropagateNan.ALL)
