"""A running engine: its guard, its log and its memory."""

import json
import os
import subprocess
from contextlib import suppress
from pathlib import Path
from typing import Self

import psutil

from alh.launch.command import PYTHON_MODULE, EngineCommand

_TAIL_LINES = 25
_TAIL_BYTES = 16 * 1024


class EngineProcess:
    """Starts the engine. Leaving the `with` block ends it and everything that it started."""

    def __init__(self, command: EngineCommand, log_path: Path) -> None:
        self.command = command
        self.log_path = log_path
        guards_end, own_end = os.pipe()
        self._whole_log = os.fdopen(own_end, "wb")  # the guard copies whole lines while this is open
        orders = {
            "argv": command.argv,
            "environment": dict(command.environment),
            "secrets": command.secrets,
            "whole_log": guards_end,
        }
        # A restart keeps the last words of the engine before it.
        with os.fdopen(guards_end, "rb"), log_path.open("ab") as log:
            self._log_start = log.tell()
            # A session of its own, so that Ctrl-C reaches alh alone and the run can end in order.
            self._guard = subprocess.Popen(
                [*PYTHON_MODULE, "alh.launch.guard"],
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                start_new_session=True,
                pass_fds=[guards_end],
            )
        assert self._guard.stdin
        self._lifeline = self._guard.stdin
        self._lifeline.write(json.dumps(orders).encode() + b"\n")
        self._lifeline.flush()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._lifeline.close()
        self._guard.wait()
        self._whole_log.close()

    def withhold_messages(self) -> None:
        """From now on the log keeps only what cannot quote a prompt."""
        self._whole_log.close()

    @property
    def exit_status(self) -> int | None:
        return self._guard.poll()

    def memory_bytes(self) -> int | None:
        """Resident memory of the whole tree; unknown if a process came or went while it was counted."""
        with suppress(psutil.Error):
            tree = psutil.Process(self._guard.pid).children(recursive=True)
            return sum(process.memory_info().rss for process in tree) or None
        return None

    def log_tail(self) -> list[str]:
        with self.log_path.open("rb") as log:
            log.seek(max(self._log_start, self.log_path.stat().st_size - _TAIL_BYTES))
            lines = log.read().decode(errors="replace").splitlines()
        return [line for line in lines if line.strip()][-_TAIL_LINES:]
