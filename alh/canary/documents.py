"""The canary's grammar: documents, questions about them, and the one right answer to each.

A document is shuffled records, ` KEY : word word word word see OTHER .`, and ` find KEY ?` is answered by that
record, then the one it points to, without end. A document has a shared part, a type's part and a fresh part.
Each part's records form one chain, which ends in an earlier part or, with none, closes on itself. So any
prefix of parts is a whole document. Lengths are exact, and every token is a space and a word.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from random import Random

from alh.canary.vocabulary import ASK, COMMON_WORDS, FIND, IS, KEYS, RARE_WORDS, SEE, STOP
from alh.errors import UsageError

_FRAME_TOKENS = 5  # of a record: its key, its pointer and three markers
_SHORTEST_RECORD, _MEAN_RECORD, _LONGEST_RECORD = 9, 12, 15
_POINTER = -2  # its place in a record
_QUESTION_TOKENS = 3
_ANSWER_TOKENS = 12, 60

MIN_PREFIX_TOKENS = 2 * _SHORTEST_RECORD - 1  # however it is split in two, one part holds a record
MAX_DOCUMENT_TOKENS = len(KEYS) * _MEAN_RECORD
RARE_SHARE = 0.42  # of words that the draft cannot propose; gives an acceptance length near 3


@dataclass(frozen=True)
class Document:
    tail: str  # the text of its last part
    records: Mapping[str, Sequence[str]]  # of all its parts, by key

    def ask(self, rng: Random, output_tokens: int) -> tuple[str, str]:
        """A question, and the first `output_tokens` of its answer."""
        key = rng.choice(list(self.records))
        question = FIND + key + ASK
        answer: list[str] = []
        while len(answer) < output_tokens:
            answer += self.records[key]
            key = answer[_POINTER]
        return question, "".join(answer[:output_tokens])

    def sequel(self, rng: Random, tokens: int) -> str:
        """What a later turn adds: questions with their answers, as in training, where no record follows one.

        Up to three tokens short, where the rest would hold a question but no answer.
        """
        rounds = []
        while tokens > _QUESTION_TOKENS:
            answer_tokens = min(rng.randint(*_ANSWER_TOKENS), tokens - _QUESTION_TOKENS)
            rounds.append("".join(self.ask(rng, answer_tokens)))
            tokens -= _QUESTION_TOKENS + answer_tokens
        return "".join(rounds)


class Corpus:
    def __init__(self, seed: int, shared_tokens: int, type_tokens: Sequence[int], rare_share: float) -> None:
        """`type_tokens` counts each type's whole prefix, the shared part included."""
        for tokens in type_tokens:
            _check_fits(tokens)
            if tokens < max(MIN_PREFIX_TOKENS, shared_tokens):
                raise UsageError(
                    f"a canary prompt needs at least {max(MIN_PREFIX_TOKENS, shared_tokens)} tokens in its "
                    f"shared and per-type parts together, not {tokens}"
                )
        self._rare_share = rare_share
        self._type_tokens = type_tokens
        shared = self._extend({}, Random(f"{seed}/canary"), shared_tokens)
        self._types = [
            self._extend(shared.records, Random(f"{seed}/canary/{index}"), tokens - shared_tokens)
            for index, tokens in enumerate(type_tokens)
        ]
        self._prefixes = [shared.tail + document.tail for document in self._types]

    def prefix(self, type_index: int) -> str:
        return self._prefixes[type_index]

    def document(self, type_index: int, rng: Random, fresh_tokens: int) -> Document:
        """The type's prefix with a fresh part. A prompt is the prefix, this tail and a question."""
        _check_fits(self._type_tokens[type_index] + fresh_tokens)
        return self._extend(self._types[type_index].records, rng, fresh_tokens)

    def _extend(self, earlier: Mapping[str, Sequence[str]], rng: Random, tokens: int) -> Document:
        free_keys = [key for key in KEYS if key not in earlier]
        lengths = _record_lengths(rng, tokens, len(free_keys))
        keys = rng.sample(free_keys, len(lengths))
        pointers = [*keys[1:], rng.choice(list(earlier) or keys[:1])] if keys else []
        records = [
            (key, IS, *self._words(rng, length - _FRAME_TOKENS), SEE, pointer, STOP)
            for key, pointer, length in zip(keys, pointers, lengths, strict=True)
        ]
        rng.shuffle(records)
        padding = self._words(rng, tokens - sum(lengths))  # for the few lengths that records cannot add up to
        text = "".join(padding) + "".join(map("".join, records))
        return Document(text, {**earlier, **{record[0]: record for record in records}})

    def _words(self, rng: Random, count: int) -> list[str]:
        return [
            rng.choice(RARE_WORDS if rng.random() < self._rare_share else COMMON_WORDS) for _ in range(count)
        ]


def _record_lengths(rng: Random, tokens: int, max_records: int) -> list[int]:
    """Random lengths that add up to `tokens`, or to as much of it as records can fill."""
    enough = -(-tokens // _LONGEST_RECORD)
    count = min(max(tokens // _MEAN_RECORD, enough), tokens // _SHORTEST_RECORD, max_records)
    lengths = [rng.randint(_SHORTEST_RECORD, _LONGEST_RECORD) for _ in range(count)]
    missing = min(tokens, count * _LONGEST_RECORD) - sum(lengths)
    while missing:
        index, change = rng.randrange(count), 1 if missing > 0 else -1
        if _SHORTEST_RECORD <= lengths[index] + change <= _LONGEST_RECORD:
            lengths[index] += change
            missing -= change
    return lengths


def _check_fits(tokens: int) -> None:
    if tokens > MAX_DOCUMENT_TOKENS:
        raise UsageError(
            f"a canary document holds at most {MAX_DOCUMENT_TOKENS:,} tokens ({len(KEYS)} keys), not "
            f"{tokens:,}; lower the workload's `tokens`, or use `content: prose`"
        )
