"""The pool of KV blocks: reference counts, the prefix-cache index and LRU eviction.

A block is either held by requests or free. A free block keeps its contents, and can still be hit,
until it is handed out again.
"""

from collections import OrderedDict
from collections.abc import Iterable

NULL_BLOCK = 0  # stands in a block table where nothing is stored; never handed out

BlockKey = tuple[int, bytes]  # a KV group's index, and the hash of all tokens up to the block's end


class BlockPool:
    def __init__(self, num_blocks: int) -> None:
        self.capacity = num_blocks - 1
        self.holders = [0] * num_blocks
        self._free = OrderedDict.fromkeys(range(1, num_blocks))  # the next to be handed out comes first
        self._block_of: dict[BlockKey, int] = {}
        self._key_of: dict[int, BlockKey] = {}

    @property
    def num_free(self) -> int:
        return len(self._free)

    def find(self, key: BlockKey) -> int | None:
        return self._block_of.get(key)

    def is_cached(self, block: int) -> bool:
        return block in self._key_of

    def take(self) -> int:
        block, _ = self._free.popitem(last=False)
        if key := self._key_of.pop(block, None):
            del self._block_of[key]
        self.holders[block] = 1
        return block

    def hold(self, blocks: Iterable[int]) -> None:
        for block in blocks:
            if block != NULL_BLOCK:
                self._free.pop(block, None)
                self.holders[block] += 1

    def release(self, blocks: list[int]) -> None:
        # Tail first, so that a prefix outlives what depends on it.
        for block in reversed(blocks):
            if block == NULL_BLOCK:
                continue
            self.holders[block] -= 1
            if not self.holders[block]:
                self._free[block] = None
                self._free.move_to_end(block, last=self.is_cached(block))

    def publish(self, block: int, key: BlockKey) -> None:
        """Let later requests hit a full block. Of two blocks with one key the older stays."""
        older = self._block_of.get(key)
        if older is None:
            self._block_of[key], self._key_of[block] = block, key
        elif older in self._free:
            # EAGLE recomputes the last block of each hit without holding it, and that is a use too.
            self._free.move_to_end(older)

    def forget_all(self) -> None:
        self._block_of.clear()
        self._key_of.clear()
