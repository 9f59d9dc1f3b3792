"""Which of a soak's sentinels have a baseline.

The detector takes sweep 0's answers as they come, and a repeated prompt begins its next reading. A later
reading counts once it has every prompt of the first. So the first is filled before any prompt is repeated, and
gets no further prompt once it has been compared with.
"""

from collections import Counter, defaultdict


class Baselines:
    def __init__(self) -> None:
        self.answers: defaultdict[str, Counter[int | None]] = defaultdict(Counter)  # by type and prompt
        self._compared: set[str] = set()

    def add(self, prompt_type: str, prompt_id: int | None, sweep: int) -> None:
        """A sentinel that was answered."""
        if sweep:
            self._compared.add(prompt_type)
        else:
            self.answers[prompt_type][prompt_id] += 1

    def lacks(self, prompt_type: str, prompt_id: int | None, readings: int) -> bool:
        """Whether the prompt is next in line for the last of so many readings."""
        return prompt_type not in self._compared and self.answers[prompt_type][prompt_id] == readings - 1
