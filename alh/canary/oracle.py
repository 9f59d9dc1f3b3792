"""What a canary's answer says of its drafts: the drafter proposes every token right, except the rare words."""

import zlib
from collections.abc import Sequence

from alh.canary.vocabulary import RARE_WORDS, STOP

# The share of answers on which a sound engine may miss, in its text or its steps. docs/measurements.md has the counts.
OWN_MISS_RATE = 1e-3
# And the share on which it is so near a tie that it misses on one path, such as from the cache, and not on another.
OWN_TIE_RATE = 2e-5
_RARE = frozenset(RARE_WORDS)
_LEAST_RECORD_WORDS = 4  # fewer do not tell one record from another


def words_of(text: str) -> list[str]:
    """Each is one token."""
    return [f" {word}" for word in text.split()]


def allowed_steps(answer: Sequence[str], draft_tokens: int) -> int:
    """The verify steps that the answer takes. Its first token comes from the prefill."""
    steps = accepted = 0
    for word in answer[1:]:
        steps += accepted == 0
        accepted = 0 if word in _RARE or accepted == draft_tokens else accepted + 1
    return steps


def recited_records(answer: str) -> str:
    """A hash of each record's opening. Answers that share none cannot have stumbled on the same record."""
    openings = (record.split()[:_LEAST_RECORD_WORDS] for record in answer.split(STOP))
    whole = (" ".join(words) for words in openings if len(words) == _LEAST_RECORD_WORDS)
    return " ".join(f"r{zlib.crc32(opening.encode()):08x}" for opening in dict.fromkeys(whole))
