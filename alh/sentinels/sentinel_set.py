"""A set is one type's sentinels on one engine. To the detector, each set is a prompt type."""

from collections import Counter, defaultdict
from dataclasses import dataclass

from alh.workload.prompt import Prompt


@dataclass(frozen=True)
class SentinelSet:
    name: str
    prompts: list[Prompt]
    rank: int | None = None  # of a data-parallel engine; each has a cache of its own
    # Guessed, for a budget that has to know them ahead:
    prefix_tokens: int = 0
    reading_tokens: int = 0  # with the prefix cached

    def cold_tokens(self, readings: int = 1) -> int:
        """About the most that so many readings in a row make the engine compute."""
        return self.prefix_tokens + readings * self.reading_tokens


class Baselines:
    """Which sentinels have a baseline.

    The detector takes round 0's answers as they come, and a repeated prompt begins its next reading. A later
    reading counts once it has every prompt of the first. So the first is filled before any prompt is repeated,
    and gets no further prompt once it has been compared with.
    """

    def __init__(self) -> None:
        self.answers: defaultdict[str, Counter[int | None]] = defaultdict(Counter)  # by set and prompt
        self.compared: set[str] = set()

    def add(self, name: str, prompt_id: int | None, round_number: int) -> None:
        """A sentinel that was answered."""
        if round_number:
            self.compared.add(name)
        else:
            self.answers[name][prompt_id] += 1

    def forget(self, name: str) -> None:
        self.answers.pop(name, None)
        self.compared.discard(name)

    def answered(self, sentinels: SentinelSet) -> list[Prompt]:
        return [prompt for prompt in sentinels.prompts if self.answers[sentinels.name][prompt.prompt_id]]

    def missing(self, sentinels: SentinelSet, readings: int) -> list[Prompt]:
        """The prompts that are next in line for the last of so many readings."""
        if readings == 1 and sentinels.name in self.compared:
            return []
        answers = self.answers[sentinels.name]
        return [prompt for prompt in sentinels.prompts if answers[prompt.prompt_id] == readings - 1]
