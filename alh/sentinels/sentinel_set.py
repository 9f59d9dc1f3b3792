"""A line is a hot type's sentinels on one engine. To the detector, each line is a prompt type."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from alh.probes.context import guess_tokens
from alh.run.fitting import Fit
from alh.workload.prompt import Prompt

BASELINE_READINGS = 3  # as many as the detector keeps, so that a new baseline replaces all of an old one
_USUAL_BLOCK_TOKENS = 16
_MISSED_BLOCKS = 3  # rounding and EAGLE can each cost a block of a hit, and the question is new


@dataclass(frozen=True)
class SentinelSet:
    name: str
    prompts: list[Prompt]
    rank: int | None  # of a data-parallel engine; each has a cache of its own
    prefix_tokens: int
    reading_tokens: int  # with the prefix cached

    def cold_tokens(self, readings: int = 1) -> int:
        """About the most that so many readings in a row make the engine compute."""
        return self.prefix_tokens + readings * self.reading_tokens


def lines_of(fit: Fit, sentinels: Sequence[Sequence[Prompt]], suffix: str) -> Iterator[SentinelSet]:
    """`sentinels` has the prompts of each hot type, and `suffix` tells one replica's lines from another's."""
    ranks = [int(scrape.engine) for scrape in fit.survey.metrics.scrapes if scrape.engine.isdecimal()]
    missed_tokens = _MISSED_BLOCKS * (fit.survey.block_tokens or _USUAL_BLOCK_TOKENS)
    for rank in ranks if len(ranks) > 1 else [None]:
        for prompts in sentinels:
            name = prompts[0].prompt_type + suffix + ("" if rank is None else f" engine {rank}")
            yield SentinelSet(
                name,
                [replace(prompt, prompt_type=name) for prompt in prompts],
                rank,
                guess_tokens(prompts[0], fit),
                sum(prompt.max_tokens + missed_tokens for prompt in prompts),
            )
