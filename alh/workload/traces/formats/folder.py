"""A folder of text files. Each is one prompt, and the subfolder that holds it is its type."""

from collections.abc import Iterator
from pathlib import Path

from alh.errors import UsageError
from alh.files.text import read_text
from alh.workload.prompt_files import MAX_BYTES, is_visible
from alh.workload.traces.rows import RealPrompt


def prompt_paths(folder: Path, above: frozenset[Path] = frozenset()) -> Iterator[Path]:
    """The visible files at any depth, by name."""
    try:
        entries = sorted(folder.iterdir())
    except OSError as error:
        raise UsageError(f"cannot read {folder}: {error.strerror}") from None
    above |= {folder.resolve()}
    for path in filter(is_visible, entries):
        if path.is_file():
            yield path
        elif path.is_dir() and path.resolve() not in above:  # a link may lead back up
            yield from prompt_paths(path, above)


def read_folder(folder: Path) -> Iterator[RealPrompt]:
    for path in prompt_paths(folder):
        yield RealPrompt(
            messages=[{"role": "user", "content": read_text(path, MAX_BYTES, "prompt file")}],
            label=None if path.parent == folder else path.relative_to(folder).parts[0],
        )
