"""One NaN lands in a cached draft slot, some way into the run (the state reported in vLLM issue 56734).

Every draft that attends to the slot is then worthless, so prompts with that prefix fall to an acceptance
length of 1 until the block is evicted or the cache is reset. The NaN is planted: the way it arose in
vLLM is not modelled.
"""

import math
from collections import Counter
from collections.abc import Sequence

from torch import Tensor

from alh.engine.cache.groups import DRAFT_GROUP
from alh.engine.drafter import Drafter, DraftTables
from alh.engine.models import EagleHead
from alh.engine.options import Limits
from alh.engine.request import Chunk

STRIKES_AFTER_REQUESTS = 1000


class NanDrafter(Drafter):
    def __init__(self, head: EagleHead, limits: Limits, tables: DraftTables) -> None:
        super().__init__(head, limits, tables)
        self._block_size = limits.block_size
        self._requests = 0
        self._hits: Counter[int] = Counter()
        self._struck = False

    def propose(self, chunks: Sequence[Chunk], sampled: Sequence[list[int]], aux: Tensor) -> list[list[int]]:
        for chunk in chunks:
            if not self._struck and chunk.start == chunk.request.cached_tokens:
                self._on_new_request(chunk.block_tables[DRAFT_GROUP][: chunk.start // self._block_size])
        return super().propose(chunks, sampled, aux)

    def _on_new_request(self, hit: list[int]) -> None:
        self._requests += 1
        if not hit:
            return
        # The middle of a hit is past a header that all prompts share, and before one prompt's own tail.
        block = hit[len(hit) * 2 // 3]
        self._hits[block] += 1
        # Wait for a prefix that is in demand: damage to one that is never read again shows nothing.
        if self._requests > STRIKES_AFTER_REQUESTS and 2 * self._hits[block] >= max(self._hits.values()):
            self.memory[block, 0, -1, 0] = math.nan
            self._struck = True
