"""A user's own prompts: each file is one type's prefix, sent exactly as it is written."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from random import Random

from alh.text_file import read_text

MAX_BYTES = 16 * 1024 * 1024

_TASKS = (
    "Summarise",
    "Explain",
    "Quote and discuss",
    "Restate in plain words",
    "Point out a weakness of",
    "Give an example of",
)
_SUBJECTS = (
    "the first thing said above",
    "the last thing said above",
    "the most important point above",
    "the purpose of the text above",
    "a detail above that is easy to miss",
    "the hardest part of the text above",
    "a term that is used above",
    "what the text above leaves out",
)


@dataclass(frozen=True)
class Document:
    questions: Sequence[str]
    tail: str = ""

    def ask(self, rng: Random, output_tokens: int) -> tuple[str, None]:
        return rng.choice(self.questions), None

    def sequel(self, rng: Random, words: int) -> str:
        return ""


class Corpus:
    def __init__(self, files: Sequence[str], questions: Sequence[str], separator: str) -> None:
        """`separator` stands before each question."""
        self.texts = [read_text(Path(file), MAX_BYTES, "prompt file") for file in files]
        questions = questions or [f"{task} {what}." for task, what in product(_TASKS, _SUBJECTS)]
        self._document = Document([separator + question for question in questions])

    def prefix(self, type_index: int) -> str:
        return self.texts[type_index]

    def document(self, type_index: int, rng: Random, fresh_words: int) -> Document:
        return self._document
