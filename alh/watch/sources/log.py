"""`--log`: follows a request log, or vLLM's own. Its rows carry their own times, and the verdict goes by those."""

import asyncio
import time
from collections.abc import Iterable, Sequence
from pathlib import Path

import msgspec

from alh.errors import UsageError
from alh.logs.columns import Remark
from alh.logs.follow import Block, Position, UnreadableError, has_unended_line, next_block
from alh.logs.log_lines import read_rows
from alh.logs.names import Names
from alh.logs.unread import Unread
from alh.model.records import EventKind, Record
from alh.model.verdict import Signal
from alh.run.recorder import Recorder
from alh.server.clock import Clock
from alh.watch.sources.log_clocks import LogClocks
from alh.watch.sources.log_silence import LogSilence
from alh.watch.sources.source import Pace
from alh.watch.sources.vllm_log import VllmLines

_POSITION = "log position"
_LINES = "log lines"
_DOUBTS = "log doubts"
_MOST_LEFT_OUT = 0.05  # of all the lines
_MOST_IN_A_ROW = 100  # a change of format must show even after a month of good lines


class LogSource:
    def __init__(self, path: Path, pace: Pace, columns: Sequence[str] = ()) -> None:
        """The file itself may be missing: its writer may not have started, or may be rotating it."""
        if not path.parent.is_dir():
            raise UsageError(f"cannot follow {path}: the folder {path.parent} does not exist")
        if path.exists() and not path.is_file():
            raise UsageError(f"cannot follow {path}: it is not a regular file")
        self.subject = str(path)
        self._path = path
        self._pace = pace
        self._names = Names.of_options(columns)

    async def run(self, sink: Recorder) -> None:
        reader = LogReader(self._path, sink, self._pace.clock, self._pace.stall_s, self._names)
        await self._pace.poll(reader.read, sink)
        reader.finish()


class LogReader:
    def __init__(
        self, path: Path, recorder: Recorder, clock: Clock, stall_s: float, names: Names | None = None
    ) -> None:
        self._path = path
        self._recorder = recorder
        self._position = recorder.state.recall(_POSITION, Position) or Position(modified_ns=time.time_ns())
        self._names = names or Names()
        self._unread = Unread(path, self._names)
        self._vllm = VllmLines(path, recorder)
        self._doubts = recorder.state.recall(_DOUBTS, dict[Signal, str]) or {}
        self._clocks = LogClocks(recorder)
        self._silence = LogSilence(path, recorder, clock, stall_s)
        self._bad_lines = BadLines(recorder)
        self._has_looked = self._is_failing = False
        recorder.state.remember(_POSITION, self._position)
        if not path.exists():
            recorder.display.notice(f"{path} does not exist yet; waiting for it.")

    async def read(self) -> bool:
        """Takes the next block, and returns whether more may be waiting."""
        block, problem = self._look()
        if block:
            await self._take(block)
            if block.has_more:
                return True
        engines = self._vllm.engines
        self._silence.nothing_came(problem, is_due=engines.is_busy if engines else None)
        self._recorder.go_live()
        return False

    def finish(self) -> None:
        if has_unended_line(self._path, self._position):
            self._recorder.note("The last line of the log has no line end yet, so it was not counted.")

    def _look(self) -> tuple[Block | None, str | None]:
        """The next block, or what is wrong with the file."""
        try:
            block = next_block(self._path, self._position, self._names)
        except UsageError as error:
            # A rotation can leave it with the wrong owner for a moment, but not make it another kind of file.
            if not (self._has_looked or isinstance(error, UnreadableError)):
                raise
            if not self._is_failing:
                self._recorder.note(f"{error}; alh keeps trying.")
            self._is_failing = True
            return None, str(error)
        self._has_looked, self._is_failing = True, False
        return block, None if block or self._path.exists() else f"{self._path} does not exist"

    async def _take(self, block: Block) -> None:
        is_first = not self._bad_lines.taken
        records: Sequence[Record]
        if self._vllm.claims(block, is_first):
            records, problems = self._vllm.read(block)
        else:
            # Each bad line takes milliseconds, and the exporter must answer during a block full of them.
            rows = await asyncio.to_thread(read_rows, self._path, block, is_first, self._names, self._unread)
            records, strays = self._clocks.retimed(rows.records)
            problems = [*rows.problems, *(f"{self._path}: {stray}" for stray in strays)]
        for record in records:
            self._recorder.add(record)
        self._position = block.after
        self._recorder.state.remember(_POSITION, block.after)
        self._bad_lines.add(len(records), problems)
        if not records:
            return
        self._silence.rows_came(times := [record.observed_at for record in records])
        engines = self._vllm.engines
        self._doubt([engines.doubt()] if engines else self._unread.doubts(), max(times))
        for warning in self._unread.warnings() if is_first and not engines else ():
            self._recorder.note(warning)

    def _doubt(self, remarks: Iterable[Remark], at: float) -> None:
        """Tells the detector what has changed, so that a restart with `--column` ends a doubt."""
        doubts = {remark.signal: remark.message for remark in remarks if remark.signal and remark.message}
        for signal in Signal:
            if (message := doubts.get(signal, "")) != self._doubts.get(signal, ""):
                self._recorder.add(Remark(message, signal).as_event(at))
                if message:
                    self._recorder.display.notice(message)
        self._doubts = doubts
        self._recorder.state.remember(_DOUBTS, doubts)


class _LineCounts(msgspec.Struct):
    taken: int = 0
    left_out: int = 0
    in_a_row: int = 0

    @property
    def doubt(self) -> str | None:
        if self.in_a_row >= _MOST_IN_A_ROW:
            return f"The last {_MOST_IN_A_ROW} lines of the log were all left out"
        if self.left_out > _MOST_LEFT_OUT * (self.taken + self.left_out):
            return f"Over {_MOST_LEFT_OUT:.0%} of the log's lines were left out"
        return None


class BadLines:
    """Counts the lines of a followed log that were left out. They may be just the failures, so many forbid a pass."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._counts = recorder.state.recall(_LINES, _LineCounts) or _LineCounts()

    @property
    def taken(self) -> int:
        return self._counts.taken

    def add(self, taken: int, problems: Sequence[str]) -> None:
        """Of one block, whose records the recorder has already."""
        recorder, before = self._recorder, self._counts
        in_a_row = 0 if taken else before.in_a_row + len(problems)
        now = self._counts = _LineCounts(before.taken + taken, before.left_out + len(problems), in_a_row)
        recorder.state.remember(_LINES, now)
        # At the first, the second, the fourth and so on.
        if now.left_out.bit_length() > before.left_out.bit_length():
            recorder.note(f"Lines of the log left out so far: {now.left_out:,}. {problems[-1]}.")
        # Until a line is taken there is no time to date an event by, and no pass to prevent.
        if now.taken and now.doubt != (before.doubt if before.taken else None):
            if now.doubt:
                recorder.note(f"{now.doubt}; mend what writes them.", kind=EventKind.LOG_UNREADABLE)
            else:
                recorder.note("Enough of the log's lines can be read again.", kind=EventKind.LOG_READABLE)
