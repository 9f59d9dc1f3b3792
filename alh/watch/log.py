"""`--log`: follows a request log. Its rows carry their own times, so the wall clock plays no part in the verdict."""

import time
from pathlib import Path

from alh.errors import UsageError
from alh.store.follow import Position, next_block
from alh.store.log_lines import read_rows
from alh.watch.recorder import Recorder

_POSITION = "log position"


def check_log(path: Path) -> None:
    """The file itself may be missing: its writer may not have started, or may be rotating it."""
    if not path.parent.is_dir():
        raise UsageError(f"cannot follow {path}: the folder {path.parent} does not exist")
    if path.exists() and not path.is_file():
        raise UsageError(f"cannot follow {path}: it is not a regular file")


class LogSource:
    def __init__(self, path: Path, recorder: Recorder) -> None:
        self._path = path
        self._recorder = recorder
        self._position = recorder.store.recall(_POSITION, Position) or Position(modified_ns=time.time_ns())
        self._bad_lines = 0
        recorder.store.remember(_POSITION, self._position)
        if not path.exists():
            recorder.display.notice(f"{path} does not exist yet; waiting for it.")

    async def read(self) -> bool:
        """Takes the next block, and returns whether more may be waiting."""
        block = next_block(self._path, self._position)
        if block is None:
            return False
        rows = read_rows(self._path, block, time.time(), is_first=not self._recorder.newest_at)
        for record in rows.records:
            self._recorder.add(record)
        self._position = block.after
        self._recorder.store.remember(_POSITION, block.after)
        earlier, self._bad_lines = self._bad_lines, self._bad_lines + len(rows.problems)
        # At the first, the second, the fourth and so on.
        if self._bad_lines.bit_length() > earlier.bit_length():
            self._recorder.note(
                f"Lines of the log left out so far: {self._bad_lines:,}. {rows.problems[-1]}."
            )
        return block.has_more
