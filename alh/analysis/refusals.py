"""A user's own prompts that the server would not take. The fault may be the file's, so they never alert."""

from alh.analysis.journal import Journal
from alh.analysis.ticks import Tick
from alh.batch import Bools
from alh.records import REFUSED

_MOST_REFUSED = 0.1  # beyond this share, a server that has begun to refuse good prompts could pass


class Refusals:
    def __init__(self, journal: Journal) -> None:
        self._journal = journal
        self._sent = self._refused = 0

    def add(self, tick: Tick) -> Bools:
        """Returns which of the tick's requests were refused."""
        refused = ~tick.ok
        refused[~tick.ok] = [error.startswith(REFUSED) for error in tick.requests.error[~tick.ok]]
        self._sent += len(refused)
        self._refused += int(refused.sum())
        if self._refused:
            self._journal.note(f"{self._count}, which is not counted against it.", "refusals")
        return refused

    def doubts(self) -> list[str]:
        """Why the run cannot pass, if it cannot."""
        if self._refused <= _MOST_REFUSED * self._sent:
            return []
        return [f"{self._count}. Its log says why; mend those rows, or the server's options."]

    @property
    def _count(self) -> str:
        return f"The server refused {self._refused:,} of the trace's {self._sent:,} prompts"
