"""Prompts of any length whose answers are known: the canary's documents, or for other models a list that repeats."""

from dataclasses import dataclass, replace
from random import Random

from alh.canary import documents
from alh.canary.oracle import words_of
from alh.workload.prose import random_words

ANSWER_WORDS = 240  # room for the longest output, and for a prompt that takes over some of it
_QUESTION_WORDS = 3
_LIST_WORDS = 12
_LEAST_REPEATS = 3


@dataclass(frozen=True)
class Text:
    """Words carry their leading space. On the canary each is a token."""

    prompt: tuple[str, ...]
    answer: tuple[str, ...]
    prefix: int  # names the start that it shares with others
    prefix_words: int

    def extended(self, words: int) -> "Text":
        return replace(self, prompt=self.prompt + self.answer[:words], answer=self.answer[words:])


class CanaryPrefix:
    least_tail_words = _QUESTION_WORDS

    def __init__(self, seed: int, words: int) -> None:
        self.words = max(words, documents.MIN_PREFIX_TOKENS)
        self._seed = seed
        self._corpus = documents.Corpus(seed, 0, [self.words], documents.RARE_SHARE)
        self._start = tuple(words_of(self._corpus.prefix(0)))

    def write(self, rng: Random, tail_words: int) -> Text:
        document = self._corpus.document(0, rng, max(tail_words - _QUESTION_WORDS, 0))
        question, answer = document.ask(rng, ANSWER_WORDS)
        prompt = (*self._start, *words_of(document.tail + question))
        return Text(prompt, tuple(words_of(answer)), self._seed, self.words)


class ListPrefix:
    """Any language model carries on a list that has repeated. A tail is the same list, cut off elsewhere."""

    least_tail_words = 1

    def __init__(self, seed: int, words: int) -> None:
        self.words = max(words, _LEAST_REPEATS * _LIST_WORDS)
        self._seed = seed
        self._list = [f" {word}" for word in random_words(Random(seed), _LIST_WORDS)]

    def write(self, rng: Random, tail_words: int) -> Text:
        length = self.words + tail_words
        words = tuple(self._list[at % _LIST_WORDS] for at in range(length + ANSWER_WORDS))
        return Text(words[:length], words[length:], self._seed, self.words)


Prefix = CanaryPrefix | ListPrefix
