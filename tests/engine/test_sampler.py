import pytest
import torch

from alh.engine.request import Chunk, Request, Sampling
from alh.engine.sampler import sample, verify

PROBABILITIES = torch.tensor([0.1, 0.4, 0.0, 0.2, 0.3])
DRAWS = 2000


@pytest.mark.parametrize(
    ("temperature", "top_k", "top_p", "weights"),
    [
        (1.0, 0, 1.0, [1, 4, 0, 2, 3]),
        (0.5, 0, 1.0, [1, 16, 0, 4, 9]),
        (0.0, 0, 1.0, [0, 1, 0, 0, 0]),
        (1e-5, 0, 1.0, [0, 1, 0, 0, 0]),
        (1.0, 3, 1.0, [0, 4, 0, 2, 3]),
        (1.0, 99, 1.0, [1, 4, 0, 2, 3]),
        (1.0, 0, 0.75, [0, 4, 0, 2, 3]),
        (1.0, 3, 0.75, [0, 4, 0, 0, 3]),  # top-p sees what top-k has left
        (1.0, 0, 1e-9, [0, 1, 0, 0, 0]),
    ],
)
def test_an_even_grid_of_random_numbers_gives_the_distribution(temperature, top_k, top_p, weights):
    columns = (torch.full((DRAWS,), value) for value in (temperature, top_k, top_p))
    tokens = sample(PROBABILITIES.log().expand(DRAWS, -1), *columns, torch.arange(DRAWS) / DRAWS)
    counts = tokens.bincount(minlength=5).tolist()
    assert counts == pytest.approx([DRAWS * weight / sum(weights) for weight in weights], abs=1.5)
    assert [count > 0 for count in counts] == [weight > 0 for weight in weights]


@pytest.mark.parametrize("draft", [1, 2])
def test_verification_keeps_the_distribution_whatever_the_draft(draft):
    chunks = [
        Chunk(Request([0], 9, Sampling(temperature=1, seed=seed)), 0, [0, draft], 1, None, [], True)
        for seed in range(DRAWS)
    ]
    outputs = verify(chunks, PROBABILITIES.log().expand(2 * DRAWS, -1))
    assert all((len(output) == 2) == (output[0] == draft) for output in outputs)
    for position in range(2 if PROBABILITIES[draft] else 1):
        tokens = torch.tensor([output[position] for output in outputs if len(output) > position])
        error = tokens.bincount(minlength=5) / len(tokens) - PROBABILITIES
        assert (error.abs() <= 4 * (PROBABILITIES * (1 - PROBABILITIES) / len(tokens)).sqrt()).all()
