"""The sampler makes float64 noise for every logit (vLLM 0.20, reported in its issue 40755).

The distribution stays right. A step that samples takes longer, in proportion to rows times vocabulary.
"""

from torch import Tensor

from alh.engine.sampling import gumbel
from alh.engine.sampling.sampler import Sampler

LEAST_VOCABULARY = 32_000  # with a small one, the healthy sampler makes about as much noise


class Fp64Sampler(Sampler):
    def draw(self, logits: Tensor, temperature: Tensor, keys: Tensor) -> Tensor:
        return gumbel.race(logits, temperature, keys)
