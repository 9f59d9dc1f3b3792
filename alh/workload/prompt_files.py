"""A user's own prompts: each file is one type's prefix, sent exactly as it is written."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product
from os.path import expanduser
from pathlib import Path
from random import Random

from alh.errors import UsageError
from alh.files.text import read_text
from alh.workload.lengths import MAX_TYPES

MAX_BYTES = 16 * 1024 * 1024
_BYTES_PER_TOKEN = 3
_WINDOWS_LITTER = ("thumbs.db", "desktop.ini")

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


def own_text_tokens(text: str) -> int:
    """A guess that is seldom too low, for code and for languages with no spaces too."""
    return len(text.encode()) // _BYTES_PER_TOKEN


@dataclass(frozen=True)
class FileDocument:
    questions: Sequence[str]
    tail: str = ""

    def ask(self, rng: Random, output_tokens: int) -> tuple[str, None]:
        return rng.choice(self.questions), None

    def sequel(self, rng: Random, words: int) -> str:
        return ""


class FileCorpus:
    def __init__(self, files: Sequence[str], questions: Sequence[str], separator: str) -> None:
        """`separator` stands before each question."""
        self.texts = [read_text(Path(file), MAX_BYTES, "prompt file") for file in files]
        questions = questions or [f"{task} {what}." for task, what in product(_TASKS, _SUBJECTS)]
        self._document = FileDocument([separator + question for question in questions])

    def prefix(self, type_index: int) -> str:
        return self.texts[type_index]

    def document(self, type_index: int, rng: Random, fresh_words: int) -> FileDocument:
        return self._document


def find_files(workload: Path, names: Sequence[str]) -> tuple[str, ...]:
    """Names count from the workload file's folder. A folder stands for its visible files."""
    files: dict[str, Path] = {}
    for name in names:
        path = locate(workload.parent, name)
        found = (
            sorted(p for p in path.iterdir() if p.is_file() and is_visible(p)) if path.is_dir() else [path]
        )
        if not found:
            raise UsageError(f"{workload}: the folder {path} has no prompt files")
        for file in found:
            if files.setdefault(file.stem, file) != file:
                raise UsageError(
                    f"{workload}: {files[file.stem]} and {file} would both be type `{file.stem}`"
                )
    if len(files) > MAX_TYPES:
        raise UsageError(f"{workload} names {len(files):,} prompt files; the limit is {MAX_TYPES:,}")
    return tuple(map(str, files.values()))


def locate(folder: Path, name: str) -> Path:
    """A path as a workload file in `folder` gives it."""
    if "\0" in name:
        raise UsageError(f"{name!r} cannot name a file; put a path that has backslashes in single quotes")
    return folder / expanduser(name)


def is_visible(path: Path) -> bool:
    return not path.name.startswith(".") and path.name.lower() not in _WINDOWS_LITTER
