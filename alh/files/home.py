"""A path that may begin with `~`, from a place where no shell has expanded it."""

from pathlib import Path


def expand_home(name: str) -> Path:
    try:
        return Path(name).expanduser()
    except RuntimeError:  # `~draft.txt` is nobody's home
        return Path(name)
