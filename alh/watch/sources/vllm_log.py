"""Takes the lines of a followed log that is vLLM's own, and keeps its sums across restarts."""

from pathlib import Path

import msgspec

from alh.logs.follow import Block
from alh.logs.vllm_log.engines import Engines
from alh.logs.vllm_log.files import not_before
from alh.logs.vllm_log.lines import LineReader, is_vllm_log
from alh.model.records import Record
from alh.run.recorder import Recorder

_KEY = "vllm log"
_LINES_LOOKED_AT = 2000
_STEP_BACK_S = 600.0  # between the clocks of replicas that share a log


class _State(msgspec.Struct):
    lines: LineReader
    engines: Engines
    shift_s: float = 0.0  # makes up for a clock that was set back


class VllmLines:
    def __init__(self, path: Path, recorder: Recorder) -> None:
        self._path = path
        self._recorder = recorder
        self._state = recorder.state.recall(_KEY, _State)

    @property
    def engines(self) -> Engines | None:
        return self._state.engines if self._state else None

    def claims(self, block: Block, is_first: bool) -> bool:
        """Whether the log is vLLM's, which is open only until a request has been read from it."""
        if (
            is_first
            and not (self._state or block.header)
            and is_vllm_log("".join(_texts(block)[:_LINES_LOOKED_AT]))
        ):
            self._state = _State(LineReader(), Engines())
        return self._state is not None

    def read(self, block: Block) -> tuple[list[Record], list[str]]:
        """Its records, and a problem for each line that was left out."""
        state = self._state
        assert state
        floor = self._recorder.newest_at or 0.0
        places: list[int] = []
        entries = state.lines.read(_texts(block), block.after.modified_ns / 1e9, places)
        records: list[Record] = []
        for entry in sorted(entries, key=lambda entry: entry.at):
            if entry.at + state.shift_s < floor - _STEP_BACK_S:
                state.shift_s = floor - entry.at
            records += state.engines.add(msgspec.structs.replace(entry, at=entry.at + state.shift_s))
        records += state.engines.flush()
        self._recorder.state.remember(_KEY, state)
        lines = (block.lines_before + place + 1 for place in places)
        return not_before(floor, records), [
            f"{self._path}, line {line}: not in vLLM's form" for line in lines
        ]


def _texts(block: Block) -> list[str]:
    return [line.decode(errors="replace").lstrip("\ufeff") for line in block.lines]
