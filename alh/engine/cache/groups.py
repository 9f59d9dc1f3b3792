"""KV groups: layers that need the same part of the past share a block table."""

from dataclasses import dataclass

DRAFT_GROUP = 0  # the first group is always full attention, and the draft layer lives in it


@dataclass(frozen=True)
class Group:
    """`lookback` is how many earlier tokens a position reads; None for all of them.

    A recurrent block stores one state, the one after the last token computed in it. So such a group
    looks back one token, and a full block is a checkpoint.
    """

    lookback: int | None = None
    recurrent: bool = False

    def first_block_needed(self, position: int, block_size: int) -> int:
        """Computing from `position` on reads no block before this one."""
        return 0 if self.lookback is None else max(0, position - self.lookback) // block_size

    def most_blocks(self, context_tokens: int, step_tokens: int, draft_tokens: int, block_size: int) -> int:
        """An upper bound on the blocks that one request holds at once."""
        whole_context = blocks_for(context_tokens, block_size)
        if self.lookback is None:
            return whole_context
        if self.recurrent:  # the state it starts from, and each that verification can end on
            return min(whole_context, 2 + blocks_for(draft_tokens, block_size))
        return min(whole_context, 1 + blocks_for(self.lookback + step_tokens, block_size))


FULL_ATTENTION = Group()
RECURRENT = Group(lookback=1, recurrent=True)


def sliding_window(tokens: int) -> Group:
    return Group(lookback=tokens - 1)  # the window includes the token itself


def blocks_for(tokens: int, block_size: int) -> int:
    return -(-tokens // block_size)
