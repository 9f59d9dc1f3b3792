"""The request log on disk: JSON Lines, flushed row by row and rotated by size."""

import json
import logging
import sys
from collections.abc import Mapping
from logging.handlers import RotatingFileHandler
from pathlib import Path

from .hooks import logger

KEPT_FILES = 5  # besides the current one


class LogFile(RotatingFileHandler):
    """`requests.jsonl` ages into `requests.1.jsonl`; data-parallel rank 2 writes `requests-rank2.jsonl`."""

    def __init__(self, path: Path, size_mb: float, rank: int) -> None:
        self._path = path.with_stem(f"{path.stem}-rank{rank}") if rank else path
        self._path.parent.mkdir(parents=True, exist_ok=True)
        self._failing = False
        super().__init__(
            self._path, maxBytes=max(int(size_mb * 1e6), 1), backupCount=KEPT_FILES, encoding="utf-8"
        )

    def write(self, row: Mapping[str, object]) -> None:
        self.emit(logging.makeLogRecord({"msg": json.dumps(row)}))

    def format(self, record: logging.LogRecord) -> str:
        return str(record.msg)

    def rotation_filename(self, default_name: str) -> str:
        """The age goes before the suffix, which tells readers the format."""
        current, _, age = default_name.rpartition(".")
        return str(Path(current).with_stem(f"{self._path.stem}.{age}"))

    def handleError(self, record: logging.LogRecord) -> None:
        """A full disk costs rows until there is room again, and one warning."""
        if not self._failing:
            self._failing = True
            logger.warning("alh: rows of %s are being lost: %s", self._path, sys.exc_info()[1])
