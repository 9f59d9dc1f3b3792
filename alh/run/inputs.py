"""Run folders and request logs as one kind of input: merged by time, or kept by a run as its baseline."""

import heapq
import shutil
from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise
from operator import attrgetter
from pathlib import Path
from typing import TYPE_CHECKING, Protocol, TypeVar

import numpy as np

from alh.errors import UsageError
from alh.files.text import opened
from alh.files.whole_file import whole_file
from alh.model.batch import Batch, Requests
from alh.model.records import Event, Pulse, Scrape
from alh.store.run import FILE_NAME, StoredRun, is_run

if TYPE_CHECKING:
    from alh.logs.columns import Remark
    from alh.logs.sorted_parts import SortedParts
    from alh.logs.vllm_log.files import VllmLogs

_TIME = attrgetter("observed_at")
_Small = TypeVar("_Small", Scrape, Pulse, Event)
# Not plain `baseline`, which may be a run of the user's own.
_KEPT_RUN = Path("baseline-copy")
_KEPT_LOG = Path("baseline-copy.log")


class RequestLog:
    """Or another tool's results. Its modules are imported late, since a soak starts sooner without Arrow."""

    info = None

    def __init__(self, path: Path, columns: Sequence[str] = ()) -> None:
        self.path = path
        self._columns = columns
        self._parts: SortedParts | None = None
        self._remarks: list[Remark] = []

    def read(self, vllm_logs: "VllmLogs | None" = None) -> bool:
        """Returns False if the file is vLLM's own log, which goes to `vllm_logs`. A pipe can be opened only once."""
        from alh.logs.columns import Remark
        from alh.logs.names import Names
        from alh.logs.request_log import read_requests
        from alh.logs.sorted_parts import SortedParts
        from alh.logs.vllm_log.files import holds_vllm_log

        names = Names.of_options(self._columns)
        with opened(self.path) as stream:
            if holds_vllm_log(stream):
                if vllm_logs is None:
                    raise UsageError(f"{self.path} is vLLM's own log, which lists no requests")
                vllm_logs.add(self.path, stream)
                return False
            self._parts = SortedParts()
            for part in read_requests(self.path, stream, names):
                if isinstance(part, Remark):
                    self._remarks.append(part)
                else:
                    self._parts.add(part)
        return True

    def batches(self) -> Iterator[Batch]:
        if self._parts is None:
            self.read()
        assert self._parts
        remarks = self._remarks
        for batch in merged(self._parts.by_time):
            events = [remark.as_event(float(batch.requests[:1].observed_at[0])) for remark in remarks]
            yield Batch(batch.requests, events=events)
            remarks = []

    def as_written(self) -> Iterator[Batch]:
        """Once it has been read: dated by the file's order, where its times go back. Otherwise nothing."""
        return merged(self._parts.as_written if self._parts else [])


Input = StoredRun | RequestLog


class Batches(Protocol):
    def batches(self) -> Iterator[Batch]: ...


def open_input(path: Path, columns: Sequence[str] = ()) -> Input:
    """`columns` are as `--column` takes them."""
    if not path.exists():
        raise UsageError(f"{path} does not exist")
    return StoredRun(path) if path.is_dir() or is_run(path) else RequestLog(path, columns)


def with_vllm_logs_joined(inputs: Sequence[Input]) -> Sequence[Batches]:
    """Reads the logs. Those that are vLLM's own become one input."""
    if not any(isinstance(source, RequestLog) for source in inputs):
        return inputs
    from alh.logs.vllm_log.files import VllmLogs

    vllm_logs = VllmLogs()
    others = [source for source in inputs if isinstance(source, StoredRun) or source.read(vllm_logs)]
    return others if len(others) == len(inputs) else [*others, vllm_logs]


def refuse_overwriting(output: Path, inputs: Iterable[Path]) -> None:
    for path in inputs:
        if _identity(output) == _identity(path):
            raise UsageError(f"writing {output} would destroy the input {path}; choose another name")


def refuse_repeats(paths: Sequence[Path]) -> None:
    seen = set()
    for path in paths:
        if (identity := _identity(path)) in seen:
            raise UsageError(f"{path} is given twice")
        seen.add(identity)


def refuse_unlike(runs: Sequence[StoredRun]) -> None:
    """Where one type's name stands for other prompts or another model, the difference would pass for drift."""
    soaks = [run for run in runs if run.info.prompts_digest]
    for one, other in pairwise(soaks):
        if (one.info.model, one.info.prompts_digest) != (other.info.model, other.info.prompts_digest):
            raise UsageError(
                f"{one.folder} and {other.folder} cannot be merged: {one.info.differs_from(other.info)}. "
                "Analyze each alone, or give one as --baseline"
            )


def _identity(path: Path) -> object:
    try:
        status = (path / FILE_NAME if path.is_dir() else path).stat()
    except OSError:
        return path.absolute()
    return status.st_dev, status.st_ino


def merged(inputs: Sequence[Batches]) -> Iterator[Batch]:
    if len(inputs) == 1:
        return inputs[0].batches()
    return (interleaved(list(parts.values())) for parts in aligned(inputs))


def aligned(inputs: Sequence[Batches]) -> Iterator[dict[int, Batch]]:
    """Holds one batch of each input, and hands on all that no later batch can precede, by the input's place."""
    streams = [source.batches() for source in inputs]
    heads = {place: batch for place, stream in enumerate(streams) if (batch := next(stream, None))}
    while heads:
        horizon = min(batch.last_moment for batch in heads.values())
        ready = {}
        for place, batch in list(heads.items()):
            ready[place], heads[place] = _split(batch, horizon)
            if batch.last_moment <= horizon:
                if following := next(streams[place], None):
                    heads[place] = following
                else:
                    del heads[place]
        yield ready


def _split(batch: Batch, time: float) -> tuple[Batch, Batch]:
    def cut(records: Sequence[_Small]) -> tuple[Sequence[_Small], Sequence[_Small]]:
        at = bisect_right(records, time, key=_TIME)
        return records[:at], records[at:]

    row = int(np.searchsorted(batch.requests.observed_at, time, side="right"))
    scrapes, pulses, events = cut(batch.scrapes), cut(batch.pulses), cut(batch.events)
    return (
        Batch(batch.requests[:row], scrapes[0], pulses[0], events[0]),
        Batch(batch.requests[row:], scrapes[1], pulses[1], events[1]),
    )


def interleaved(batches: Sequence[Batch]) -> Batch:
    requests = Requests.joined([batch.requests for batch in batches])
    return Batch(
        requests[np.lexsort((requests.timestamp, requests.observed_at))],
        list(heapq.merge(*(batch.scrapes for batch in batches), key=_TIME)),
        list(heapq.merge(*(batch.pulses for batch in batches), key=_TIME)),
        list(heapq.merge(*(batch.events for batch in batches), key=_TIME)),
    )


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
