"""A run's own copy of its baseline."""

import shutil
from pathlib import Path

from alh.errors import UsageError
from alh.files.whole_file import whole_file
from alh.run.inputs import open_input
from alh.store.run import FILE_NAME, StoredRun

# Not plain `baseline`, which may be a run of the user's own.
_KEPT_RUN = Path("baseline-copy")
_KEPT_LOG = Path("baseline-copy.log")


def keep_baseline(folder: Path, path: Path) -> Path:
    """Copies a baseline into a run's folder, so that the run replays the same wherever it is moved."""
    source = open_input(path)
    if isinstance(source, StoredRun):
        (folder / _KEPT_LOG).unlink(missing_ok=True)
        source.copy_to(folder / _KEPT_RUN)
        return folder / _KEPT_RUN
    (folder / _KEPT_RUN / FILE_NAME).unlink(missing_ok=True)
    with whole_file(folder / _KEPT_LOG) as copy:
        try:
            original = path.open("rb")
        except OSError as error:
            raise UsageError(f"cannot read {path}: {error.strerror}") from None
        with original:
            shutil.copyfileobj(original, copy)
    return folder / _KEPT_LOG


def kept_baseline(folder: Path) -> Path | None:
    return next((p for p in (folder / _KEPT_RUN / FILE_NAME, folder / _KEPT_LOG) if p.is_file()), None)
