"""Finds the folders that stand beside the package in a clone, and inside it in the wheel."""

from pathlib import Path


def shipped_folder(name: str) -> Path:
    package = Path(__file__).parents[1]
    return package / name if (package / name).is_dir() else package.parent / name
