"""The draw's distribution and edge cases: the torch path on a CPU, and the kernel on a GPU."""

import math

import pytest
import torch
from scipy import stats

from alh.engine.sampling import gumbel
from alh.engine.sampling.gumbel import TILE_TOKENS
from alh.engine.sampling.sampler import Sampler
from tests.engine.offline import needs_gpu

SIGNIFICANCE = 1e-4
DTYPES = [torch.float32, torch.bfloat16, torch.float16]
draw = Sampler().draw


def random_keys(rows, device):
    return torch.empty(rows, dtype=torch.int64, device=device).random_(-(2**63), None)


def draw_at(temperature, logits, keys=None, draw=draw):
    keys = random_keys(len(logits), logits.device) if keys is None else keys
    return draw(logits, torch.full((len(logits),), float(temperature), device=logits.device), keys)


def count_draws(logits, temperature, draws, draw=draw):
    rows = min(draws, 500_000 if logits.is_cuda else 100)
    batches = (draw_at(temperature, logits.expand(rows, -1), draw=draw) for _ in range(draws // rows))
    return sum(tokens.bincount(minlength=len(logits)) for tokens in batches).cpu()


def fits(counts, probabilities):
    """Chi-square, with rare neighbours pooled so that a bin expects 20 draws or more."""
    expected = probabilities.cpu() * counts.sum()
    _, bins = (expected.clamp_max(20).cumsum(0) // 40).unique(return_inverse=True)
    bins = bins.clamp_max(bins.max() - 1)
    observed, expected = bins.bincount(counts.double()), bins.bincount(expected)
    return stats.chisquare(observed, expected).pvalue > SIGNIFICANCE


def keys_whose_stream_has(uniforms, number):
    """SplitMix64 run backwards: keys whose random number at place `number` is each of `uniforms`."""
    keys = []
    for uniform in uniforms:
        bits = min(int(uniform * 2**64), 2**64 - 1)
        for shift, multiplier in ((31, gumbel.SECOND_MULTIPLIER), (27, gumbel.FIRST_MULTIPLIER), (30, 1)):
            bits = (bits ^ bits >> shift ^ bits >> 2 * shift) * pow(multiplier, -1, 2**64) % 2**64
        keys.append((bits - number * gumbel.STREAM_STEP + 2**63) % 2**64 - 2**63)
    return torch.tensor(keys)


def test_the_stream_is_splitmix64():
    bits = gumbel.random_bits(torch.tensor([0]), torch.arange(1, 3))
    assert bits.tolist() == [[0xE220A8397B1DCDAF >> 1, 0x6E789E6AA1B965F4 >> 1]]


def uneven_tiles(device):
    """Two tiles with peaks, a flat one, a masked one and a stump."""
    logits = torch.randn(4 * TILE_TOKENS + 9, device=device) * 2
    logits[TILE_TOKENS : 2 * TILE_TOKENS] = 1.5
    logits[2 * TILE_TOKENS : 3 * TILE_TOKENS] = -math.inf
    logits[-1] = 6
    return logits


@pytest.mark.parametrize(("temperature", "dtype"), [*zip([1, 0.6, 1.7], DTYPES, strict=True)])
def test_draws_follow_the_softmax(device, temperature, dtype):
    logits = uneven_tiles(device).to(dtype)
    counts = count_draws(logits, temperature, 20_000_000 if logits.is_cuda else 6000)
    assert fits(counts, (logits.double() / temperature).softmax(0))
    assert not counts[logits.cpu() == -math.inf].any()


def test_tiles_weighed_by_their_peaks_would_be_noticed(monkeypatch):
    torch.manual_seed(0)
    monkeypatch.setattr(gumbel, "_tile_logits", lambda tiles, _: tiles.amax(2).double())
    logits = uneven_tiles("cpu")
    assert not fits(count_draws(logits, 1, 2000), logits.double().softmax(0))


def test_a_temperature_that_is_a_tenth_off_would_be_noticed(device):
    logits = uneven_tiles(device)
    assert not fits(count_draws(logits, 0.9, 6000), logits.double().softmax(0))


def tail_is_right(device, vocabulary, draws, draw=draw):
    """Every token but one has probability 1e-6."""
    probabilities = torch.full((vocabulary,), 1e-6, dtype=torch.float64)
    tail_mass = 1e-6 * (vocabulary - 1)
    probabilities[0] = 1 - tail_mass
    counts = count_draws(probabilities.log().float().to(device), 1, draws, draw)
    mass_fits = stats.binomtest(int(counts[1:].sum()), draws, tail_mass).pvalue > SIGNIFICANCE
    return mass_fits and fits(counts[1:], probabilities[1:] / tail_mass)


def test_a_tail_of_one_in_a_million_tokens_has_its_mass(device):
    assert tail_is_right(device, 151_936, 10_000_000 if device == "cuda" else 2000)


def test_a_lost_tail_would_be_noticed(device):
    def without_tail(logits, *rest):
        return draw(logits.masked_fill(logits < math.log(1e-5), -math.inf), *rest)

    assert not tail_is_right(device, 151_936, 200, without_tail)


@needs_gpu
def test_each_one_in_a_million_token_has_its_share():
    torch.manual_seed(0)
    assert tail_is_right("cuda", 3000, 200_000_000)


def rare_token_has_its_share(device, probability, in_own_tile):
    """A rare token wins only when its own uniform is about as small, so only such keys need be tried."""
    draws, reach = 4000, 12
    token, number = (TILE_TOKENS, TILE_TOKENS + 1) if in_own_tile else (1, 1)
    logits = torch.full((token + 1,), -math.inf, device=device)
    logits[0], logits[token] = 0, math.log(probability)
    keys = keys_whose_stream_has((torch.rand(draws).double() * reach * probability).tolist(), number)
    wins = int((draw_at(1, logits.expand(draws, -1), keys.to(device)) == token).sum())
    return stats.binomtest(wins, draws, 1 / reach).pvalue > SIGNIFICANCE


@pytest.mark.parametrize("in_own_tile", [False, True])
@pytest.mark.parametrize("probability", [1e-6, 1e-9, 1e-12])
def test_a_rare_token_has_its_share(device, probability, in_own_tile):
    assert rare_token_has_its_share(device, probability, in_own_tile)


@pytest.mark.parametrize(("bits", "probability"), [(16, 1e-6), (24, 1e-9), (32, 1e-12)])
def test_coarse_uniforms_would_be_noticed(monkeypatch, bits, probability):
    torch.manual_seed(0)
    fine = gumbel.random_bits
    monkeypatch.setattr(gumbel, "random_bits", lambda *stream: fine(*stream) | 2 ** (63 - bits) - 1)
    assert not rare_token_has_its_share("cpu", probability, in_own_tile=False)


@pytest.mark.parametrize("number", [5, 6, TILE_TOKENS, TILE_TOKENS + 1])
def test_the_extremes_of_the_noise_never_lift_a_masked_token(device, number):
    logits = torch.full((2, 2 * TILE_TOKENS), -math.inf, device=device)
    logits[:, TILE_TOKENS + 5] = 0
    keys = keys_whose_stream_has([0, 1], number).to(device)
    assert draw_at(1, logits, keys).tolist() == [TILE_TOKENS + 5] * 2


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("vocabulary", [1, 7, 1024, 1025, 50_257])
def test_greedy_and_broken_rows_get_torchs_argmax_in_a_mixed_batch(device, vocabulary, dtype):
    logits = torch.randint(-3, 3, (13, vocabulary), device=device).to(dtype)  # full of ties
    middle = vocabulary // 2
    logits[0:2] = -math.inf
    logits[2:4, middle:] = math.nan
    logits[4:6, middle:] = math.inf
    logits[6:8, 0], logits[6:8, -1] = math.inf, math.nan
    logits[8:10, :-1] = -math.inf
    logits[10, :middle] -= 9
    logits[11] = logits[11].sign() * 0  # -0 equals 0
    temperature = torch.tensor([0, 1] * 5 + [0, 0, 0.0], device=device)
    tokens = draw(logits, temperature, random_keys(13, device))
    assert tokens.tolist() == logits.cpu().argmax(1).tolist()


def test_equal_logits_are_equally_likely_however_cold_and_large(device):
    logits = torch.zeros(TILE_TOKENS + 1, device=device)
    logits[[3, 4, TILE_TOKENS]] = 3000
    counts = count_draws(logits, 1e-5, 2000)[[3, 4, TILE_TOKENS]]
    assert counts.sum() == 2000 and stats.chisquare(counts).pvalue > SIGNIFICANCE


def test_a_row_depends_neither_on_its_batch_nor_on_its_layout(device):
    wide = torch.randn(16, 6001, device=device)
    temperature, keys = torch.rand(16, device=device), random_keys(16, device)
    for logits in (wide[:, 1:3000], wide[:, ::2], wide.T.contiguous().T):
        together = draw(logits, temperature, keys)
        alone = [draw(logits[[row]].contiguous(), temperature[[row]], keys[[row]]) for row in range(16)]
        assert together.tolist() == torch.cat(alone).tolist()
    assert draw(wide[:0], temperature[:0], keys[:0]).tolist() == []


def test_rounding_errors_in_the_logits_rarely_change_a_token(device):
    logits, keys = torch.randn(200, 50_000, device=device), random_keys(200, device)
    logits[:, [0, -1]] = 10
    rounded = logits + 3e-4 * torch.randn_like(logits)
    assert (draw_at(1, logits, keys) != draw_at(1, rounded, keys)).sum() <= 1

    def inverted(values):
        return torch.searchsorted(values.double().softmax(1).cumsum(1), keys[:, None] / 2.0**64 + 0.5)

    assert (inverted(logits) != inverted(rounded)).sum() > 20


@needs_gpu
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("vocabulary", [1000, 50_257, 151_936, 1_100_000])
def test_the_kernel_draws_what_torch_does(vocabulary, dtype):
    torch.manual_seed(0)
    logits = (3 * torch.randn(500, vocabulary, device="cuda")).to(dtype)
    settings = torch.randint(0, 4, (500,), device="cuda") / 2, random_keys(500, "cuda")
    assert torch.equal(draw(logits, *settings), gumbel.draw(logits, *settings))


@needs_gpu
@pytest.mark.parametrize("transposed", [False, True])
def test_offsets_past_32_bits(transposed):
    rows, vocabulary = 29_000, 151_936
    assert rows * vocabulary > 2**32
    logits = torch.zeros(rows * vocabulary, dtype=torch.bfloat16, device="cuda")
    logits = logits.view(vocabulary, rows).T if transposed else logits.view(rows, vocabulary)
    winners = torch.randint(vocabulary, (rows,), device="cuda")
    logits[torch.arange(rows), winners] = 100
    assert torch.equal(draw_at(1, logits), winners)
