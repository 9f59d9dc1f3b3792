"""Training data, fresh at every step and a pure function of the seed."""

from collections.abc import Iterator, Sequence
from itertools import count
from random import Random
from typing import NamedTuple

import torch
from torch import Tensor
from torch.utils.data import IterableDataset, get_worker_info

from alh.canary.documents import MAX_DOCUMENT_TOKENS, MIN_PREFIX_TOKENS, Corpus, Document
from alh.canary.vocabulary import COMMON_WORDS, QUOTE, RARE_WORDS, TOKEN_IDS, VOCAB_SIZE

_FEW_WORDS_SHARE = 0.6
_QUOTE_CUE_TOKENS = 3  # enough to tell where a quote comes from

Row = tuple[list[int], list[bool]]


class Batch(NamedTuple):
    token_ids: Tensor  # [rows, tokens]
    is_answer: Tensor  # the tokens that follow from those before them, and so are scored

    @classmethod
    def of(cls, rows: Sequence[Row]) -> "Batch":
        return cls(torch.tensor([row[0] for row in rows]), torch.tensor([row[1] for row in rows]))

    def to(self, device: torch.device) -> "Batch":
        return Batch(self.token_ids.to(device), self.is_answer.to(device))


class Batches(IterableDataset[Batch]):
    """Endless. The rows of a batch have one of `row_lengths`."""

    def __init__(
        self, seed: str, row_lengths: Sequence[int], batch_tokens: int, quote_share: float = 0
    ) -> None:
        self._seed, self._row_lengths, self._batch_tokens = seed, row_lengths, batch_tokens
        self._quote_share = quote_share

    def __iter__(self) -> Iterator[Batch]:
        worker = get_worker_info()
        for step in count(worker.id, worker.num_workers) if worker else count():
            rng = Random(f"{self._seed}/{step}")
            length = rng.choice(self._row_lengths)
            yield Batch.of(
                [_row(rng, length, self._quote_share) for _ in range(max(1, self._batch_tokens // length))]
            )


def encode(text: str) -> list[int]:
    return [TOKEN_IDS[" " + word] for word in text.split()]


def random_document(rng: Random, tokens: int, rare_share: float) -> tuple[str, Document]:
    """A document split at random into its three parts, and its whole text."""
    prefix_tokens = rng.randint(max(MIN_PREFIX_TOKENS, tokens // 2), tokens)
    corpus = Corpus(rng.getrandbits(64), rng.randint(0, prefix_tokens // 2), [prefix_tokens], rare_share)
    document = corpus.document(0, rng, tokens - prefix_tokens)
    return corpus.prefix(0) + document.tail, document


def add_round(row: Row, question: Sequence[int], answer: Sequence[int]) -> None:
    row[0].extend((*question, *answer))
    row[1].extend([False] * len(question) + [True] * len(answer))


def _row(rng: Random, length: int, quote_share: float) -> Row:
    token_ids, is_answer = (_quotes if rng.random() < quote_share else _questions)(rng, length)
    return token_ids[:length], is_answer[:length]


def _questions(rng: Random, length: int) -> Row:
    share = rng.uniform(0.3, 0.9) if rng.random() < 0.95 else rng.uniform(0, 0.3)
    tokens = min(max(int(share * length), MIN_PREFIX_TOKENS), MAX_DOCUMENT_TOKENS)
    text, document = random_document(rng, tokens, rare_share=rng.uniform(0.05, 0.75))
    row: Row = encode(text), [False] * tokens
    while len(row[0]) < length:
        # Now and then an answer fills the row, so that long outputs stay right too.
        question, answer = document.ask(rng, rng.randint(12, 60) if rng.random() < 0.99 else length)
        add_round(row, encode(question), encode(answer))
    return (_with_fewer_words(rng, row[0]), row[1]) if rng.random() < _FEW_WORDS_SHARE else row


def _with_fewer_words(rng: Random, token_ids: list[int]) -> list[int]:
    """Phrases then repeat, as they do by chance in long documents, and only the key tells records apart."""
    kept = round(2 ** rng.uniform(3, 6))
    replacements: dict[int, int] = {}
    for words in (RARE_WORDS, COMMON_WORDS):
        word_ids = [TOKEN_IDS[word] for word in words]
        replacements.update(zip(word_ids, rng.choices(rng.sample(word_ids, kept), k=len(words)), strict=True))
    return [replacements.get(token_id, token_id) for token_id in token_ids]


def _quotes(rng: Random, length: int) -> Row:
    """Plain copying, which teaches the look-up that reciting needs far sooner than documents alone do."""
    source = rng.choices(range(VOCAB_SIZE), k=int(rng.uniform(0.3, 0.7) * length))
    row: Row = list(source), [False] * len(source)
    while len(row[0]) < length:
        span = rng.randint(8, min(32, len(source)))
        quote = source[rng.randint(0, len(source) - span) :][:span]
        add_round(row, [TOKEN_IDS[QUOTE], *quote[:_QUOTE_CUE_TOKENS]], quote[_QUOTE_CUE_TOKENS:])
    return row
