"""Turns block ids into text that a drafter can predict. Equal ids give equal text, and lengths are exact."""

import re
from collections.abc import Sequence
from itertools import accumulate
from random import Random

from alh.canary.documents import RARE_SHARE
from alh.canary.vocabulary import ASK, COMMON_WORDS, FIND, IS, KEYS, RARE_WORDS, SEE, STOP
from alh.workload import prose

Blocks = Sequence[tuple[int, int]]  # an id, and a length in words

_POOL_WORDS = 40_000
_LONGEST_RUN = 1000
_SUBJECT = re.compile(r"The (\w+(?: \w+)? at \w+ \w+) was built")
_SUBJECT_CHARS = 6000
_RECORD_WORDS, _FREE_WORDS = 12, 7
_KEY_STRIDE = 37  # has no factor in common with the number of keys


class ProseBlocks:
    unit_words = 1
    least_words = 10  # of a block, so that two different ones differ
    question_words = 16

    def __init__(self, seed: int) -> None:
        self._pool = prose.Pool(seed)
        self._text = self._pool.cut(Random(seed), _POOL_WORDS + 2 * _LONGEST_RUN)
        words = re.findall(r"\s+\S+", self._text)
        self._text = "".join(words)
        self._offsets = [0, *accumulate(map(len, words))]
        self._sentences = [n + 1 for n, word in enumerate(words[:_POOL_WORDS]) if word.endswith(".")]

    def document(self, blocks: Blocks) -> str:
        return "".join([run for block_id, words in blocks for run in self._runs(block_id, words)])

    def question(self, document: str, rng: Random) -> str:
        subjects = _SUBJECT.findall(document[-_SUBJECT_CHARS:]) or ["first site", "last site"]
        return prose.ProseDocument("", subjects, self._pool).ask(rng, 0)[0]

    def _runs(self, block_id: int, words: int) -> list[str]:
        """One sentence, then text from another place: the pool alone has too few places to start from."""
        runs: list[str] = []
        while words > 0:
            place = hash((block_id, len(runs))) % (len(self._sentences) - 1)
            start = self._sentences[place]
            length = min(words, _LONGEST_RUN if runs else self._sentences[place + 1] - start)
            runs.append(self._text[self._offsets[start] : self._offsets[start + length]])
            words -= length
        return runs


class CanaryBlocks:
    """Each record points to the one before it, so that any prefix is a whole document."""

    unit_words = least_words = _RECORD_WORDS
    question_words = 3

    def __init__(self, seed: int) -> None:
        rng = Random(f"{seed}/trace/canary")
        self._words = [
            rng.choice(RARE_WORDS if rng.random() < RARE_SHARE else COMMON_WORDS) for _ in range(_POOL_WORDS)
        ]

    def document(self, blocks: Blocks) -> str:
        records: list[str] = []
        key = ""
        for block_id, words in blocks:
            for index in range(words // _RECORD_WORDS):
                pointer, key = key, KEYS[(blocks[0][0] + _KEY_STRIDE * len(records)) % len(KEYS)]
                start = hash((block_id, index)) % (_POOL_WORDS - _FREE_WORDS)
                free = self._words[start : start + _FREE_WORDS]
                records.append("".join((key, IS, *free, SEE, pointer or key, STOP)))
        return "".join(records)

    def question(self, document: str, rng: Random) -> str:
        return f"{FIND} {rng.choice(document.split()[::_RECORD_WORDS])}{ASK}"
