"""Which block boundaries stay resumable in sliding-window and recurrent groups.

Full attention caches every block. The other groups need only the blocks just before a boundary, and
caching those for every boundary would crowd the pool. Boundaries are counted in blocks.
"""

from dataclasses import dataclass


@dataclass(frozen=True)
class Boundaries:
    every: int  # each multiple of this; 0 for none
    chosen: frozenset[int]

    def first_after(self, boundary: int) -> int | None:
        later = [chosen for chosen in self.chosen if chosen > boundary]
        if self.every:
            later.append((boundary // self.every + 1) * self.every)
        return min(later, default=None)


class Retention:
    def __init__(self, interval_tokens: int | None, block_size: int, eagle: bool) -> None:
        self._every = 1 if interval_tokens is None else interval_tokens // block_size
        self._block_size = block_size
        self._eagle = eagle

    def boundaries(self, prompt_tokens: int, junction: int) -> Boundaries:
        # The last token is always recomputed, for its logits.
        last_replayable = (prompt_tokens - 1) // self._block_size
        return Boundaries(self._every, frozenset({junction, *self._for_replay(last_replayable)}))

    def _for_replay(self, last_replayable: int) -> set[int]:
        """What the same prompt, sent again, resumes from."""
        return {last_replayable, last_replayable - 1} if self._eagle else {last_replayable}
