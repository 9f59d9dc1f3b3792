"""Seeded waves of overlapping cases, aimed at edges and steered toward pairs of traits that were tried least.

A wave depends only on the seed and on what the server takes, never on its answers.
"""

from collections import Counter, deque
from collections.abc import Collection, Iterator
from dataclasses import replace
from itertools import combinations
from random import Random

from alh.fuzz.cases import CONSTRAINED, Case, Feature, Subject
from alh.fuzz.oracles import HIT_BLOCKS
from alh.fuzz.player import DRAIN
from alh.fuzz.prompts import Prefix, Text

# How a wave's requests follow each other: its sizes, and the chunks that each waits for.
_MOODS = {
    "steady": ((16, 32), (0, 1, 2, 3, 5, 8)),
    "burst": ((6, 24), (0,)),
    "trickle": ((4, 8), (4, 8, 1000)),
    "flood": ((10, 16), (0,)),  # of new prompts that outgrow the cache together
}
_RELATIONS = {"shared": 12, "repeated": 3, "extended": 3, "new": 1}
_HOT_WORDS = (60, 220, 380, 540, 700)  # unequal, so that a row of the block table outlasts its next occupant
_EDGE_OFFSETS = (-3, -2, -1, 0, 1, 2)
_CANDIDATES = 3
_PLAIN_SHARE = 0.3
_RETRY_SHARE = 0.6
_RESET_SHARE = 0.08  # of waves. A reset also wipes out damage before it is read
_CHUNK_SHARE = 0.01  # a long prefill costs as much as dozens of other requests
_FLOOD_PROMPTS = 8
_ECHO_WAVES = 8
LONGEST_OUTPUT = 160
_WITH_A_SCHEMA = frozenset({Feature.CHAT, Feature.UNSTREAMED, Feature.SALT, Feature.CANCEL, Feature.LORA})


class Schedules:
    def __init__(self, subject: Subject, features: Collection[Feature], seed: int) -> None:
        self.tried: Counter[tuple[str, str]] = Counter()
        self._subject = subject
        self._features: list[Feature] = [
            feature for feature in Feature if feature in features and feature is not Feature.RESET
        ]
        self._resets = Feature.RESET in features
        self._rng = rng = Random(f"{seed}/fuzz")
        self._block = max(1, round(subject.block_tokens / subject.tokens_per_word))
        scale = max(1.0, (HIT_BLOCKS + 1) * self._block / _HOT_WORDS[1])
        self._hot = [self._prefix(int(scale * words) + rng.randrange(self._block)) for words in _HOT_WORDS]
        self._recent: deque[Case] = deque(maxlen=24)
        self._waves = 0

    def wave(self) -> list[Case]:
        rng, cache_tokens = self._rng, self._subject.cache_tokens
        self._waves += 1
        if self._waves % _ECHO_WAVES == 1:
            return self._echo()
        can_flood = cache_tokens and cache_tokens <= _FLOOD_PROMPTS * self._subject.longest_words
        [mood] = rng.choices(list(_MOODS), (5, 3, 2, 1 if can_flood else 0))
        sizes, waits = _MOODS[mood]
        cases = [
            replace(case, wait=rng.choice(waits))
            for _ in range(rng.randint(*sizes))
            for case in self._next(mood)
        ]
        if self._resets and rng.random() < _RESET_SHARE:
            at = rng.randrange(len(cases))
            cases.insert(
                at + 1, replace(cases[at], features=frozenset({Feature.RESET}), wait=rng.randint(0, 3))
            )
        return [replace(cases[0], wait=DRAIN), *cases[1:]]

    def _echo(self) -> list[Case]:
        """A prompt that shares nothing, twice. In other waves a hot prefix's hit would hide the second one's miss."""
        rng = self._rng
        prefix = self._prefix((HIT_BLOCKS + 1) * self._block + rng.randrange(self._block))
        text = prefix.write(rng, prefix.least_tail_words)
        return [Case(text, rng.randint(1, 16), dice=rng.getrandbits(32)) for _ in range(2)]

    def _next(self, mood: str) -> Iterator[Case]:
        rng = self._rng
        [relation] = rng.choices(list(_RELATIONS), list(_RELATIONS.values()))
        text, edge = self._text(relation := "flood" if mood == "flood" else relation)
        drafts = (self._dress(text, mood) for _ in range(1 if rng.random() < _PLAIN_SHARE else _CANDIDATES))
        # The least tried pair decides, so that piling up features earns nothing.
        case, pairs = min(
            ((case, _pairs(mood, relation, edge, output, *case.features)) for case, output in drafts),
            key=lambda draft: min(self.tried[pair] for pair in draft[1]),
        )
        self.tried.update(pairs)
        self._recent.append(case)
        yield case
        if Feature.CANCEL in case.features and rng.random() < _RETRY_SHARE:
            yield case.without(frozenset({Feature.CANCEL}))

    def _text(self, relation: str) -> tuple[Text, str]:
        rng, subject = self._rng, self._subject
        if relation in ("repeated", "extended") and self._recent:
            earlier = rng.choice(self._recent)
            text = earlier.text
            spare = min(len(text.answer) - LONGEST_OUTPUT, subject.longest_words - len(text.prompt))
            words = min(
                earlier.max_tokens if rng.random() < 0.5 else rng.randint(1, earlier.max_tokens), spare
            )
            return text.extended(max(words, 0)) if relation == "extended" else text, "anywhere"
        if relation == "flood":
            prefix = self._prefix((subject.cache_tokens or 0) // _FLOOD_PROMPTS)
        else:
            prefix = self._prefix(rng.randint(1, 300)) if relation == "new" else rng.choice(self._hot)
        shortest, edge = prefix.words + prefix.least_tail_words, "anywhere"
        length, offset = shortest + rng.randint(0, 60), rng.choice(_EDGE_OFFSETS)
        chunks = [
            words
            for tokens in subject.chunk_tokens
            if 64 < (words := round(tokens / subject.tokens_per_word)) < subject.longest_words - 2
        ]
        if chunks and rng.random() < _CHUNK_SHARE:
            length, edge = rng.choice(chunks) + offset, f"chunk{offset:+}"
            prefix = self._prefix(length - 20)  # new, since a hit would move the edge
        elif rng.random() < 0.6:
            length, edge = shortest + (offset - shortest) % self._block, f"block{offset:+}"
        return prefix.write(rng, min(length, subject.longest_words) - prefix.words), edge

    def _dress(self, text: Text, mood: str) -> tuple[Case, str]:
        rng = self._rng
        to_edge = (rng.choice((-1, 0, 1)) - len(text.prompt)) % self._block or self._block
        outputs = {
            "usual output": rng.randint(16, 48),
            "tiny output": rng.randint(1, 7),
            "output to an edge": min(to_edge, LONGEST_OUTPUT),
            "long output": rng.randint(80, LONGEST_OUTPUT),
        }
        [output] = rng.choices(list(outputs), (0, 0, 0, 1) if mood == "flood" else (14, 2, 3, 0.5))
        [count] = rng.choices(range(4), (4, 4, 2, 1))
        chosen = rng.sample(self._features, min(count, len(self._features)))
        if constraint := next((feature for feature in chosen if feature in CONSTRAINED), None):
            chosen = [constraint, *_WITH_A_SCHEMA.intersection(chosen)]
        if Feature.CHAT in chosen and Feature.TOKEN_IDS in chosen:
            chosen.remove(Feature.TOKEN_IDS)
        salt = f"{self._waves}.{rng.randrange(2)}"
        return Case(text, outputs[output], frozenset(chosen), rng.getrandbits(32), salt=salt), output

    def _prefix(self, words: int) -> Prefix:
        return self._subject.prefix(self._rng.getrandbits(32), min(words, self._subject.longest_words - 8))


def _pairs(*traits: str) -> list[tuple[str, str]]:
    return list(combinations(sorted(traits), 2))
