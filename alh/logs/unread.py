"""Finds the columns of a log that look like evidence and were not read. They keep their signal from a pass."""

import difflib
import re
from collections.abc import Collection, Iterator, Mapping
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

from alh.errors import UsageError
from alh.logs.columns import COLUMNS, OWN_PREFIX, CellBlock, Remark, squash
from alh.logs.names import Names
from alh.model.verdict import Signal

_MOST_HEADINGS = 2000
_SHOWN = 3


class _Evidence(NamedTuple):
    words: str  # a pattern for a heading's last two parts, in lower case and with `_` between words
    enough: tuple[tuple[str, ...], ...]  # the sets of columns that let the signal be judged
    advice: str
    columns: tuple[str, ...]  # for `--column NAME=` to say that the log has none; the first is advised


_EVIDENCE: Mapping[Signal, _Evidence] = {
    Signal.ACCEPTANCE_LENGTH: _Evidence(
        r"accept(ed|ance|_len|_rate|s)|speculat|spec_(dec|step|tok|verif|accept)|drafts?_|drafted|drafts$|^al$",
        (("spec_steps", "accepted_tokens"),),
        "`spec_steps` and `accepted_tokens`, or `acceptance_length` and `output_tokens`",
        ("spec_steps", "accepted_tokens", "acceptance_length"),
    ),
    Signal.CACHE_HIT_RATE: _Evidence(
        r"cached|cache_(hit|read|tok|n$)|prefix_(hit|cache)|hit_(rate|ratio|tok)|^usage$",
        (("cached_tokens", "prompt_tokens"), ("cached_tokens", "cacheable_tokens")),
        "`cached_tokens` and `prompt_tokens`",
        ("cached_tokens",),
    ),
    Signal.TIME_TO_FIRST_TOKEN: _Evidence(
        r"ttft|ttfb|first_(token|chunk|byte)",
        (("ttft_s",),),
        "`ttft_s`, `ttft_ms` or `first_token_at`",
        ("ttft_s", "ttft_ms", "first_token_at"),
    ),
    Signal.TIME_PER_OUTPUT_TOKEN: _Evidence(
        r"latenc|duration|elapsed|e2e|(response|request|total)_(time|ms)(?!stamp|out)|tpot|(^|_)itl(_|$)|^took",
        (("latency_s",),),
        "`latency_s`, `latency_ms` or `ended_at`",
        ("latency_s", "latency_ms", "ended_at"),
    ),
    Signal.ERRORS: _Evidence(
        r"status|(^|_)err(or)?s?(_|$)|exception|fail(ed|ure)|success|outcome|(^|http_|result_)code$",
        (("error",), ("status",), ("status_code",), ("success",), ("failed",)),
        "`error`, `status`, `success` or `failed`",
        ("status", "status_code", "error", "success", "failed"),
    ),
}
_NO_EVIDENCE = re.compile(r"cost|price|prediction|(^|_)max_|limit|header")
_WORD_BREAK = re.compile(r"[\W_]+|(?<=[a-z])(?=[A-Z])")


class Unread:
    """Follows the headings of one log."""

    def __init__(self, path: Path, names: Names) -> None:
        self._path = path
        self._given = names.given
        self._others: set[str] = set()
        self._known: dict[str, str] = {}  # the columns that have a heading, be they empty
        self._filled: set[str] = set()
        self._unclear_status: str | None = None

    def add(self, chunk: CellBlock, columns: Collection[str], unclear_status: str | None) -> None:
        """`columns` are those that were read from the chunk."""
        if len(self._others) < _MOST_HEADINGS:
            self._others.update(chunk.other_headings)
        else:
            self._others.update(_some_evidence(chunk.other_headings) - self._others)
        self._known |= chunk.headings
        self._filled.update(columns, (n for n, cells in chunk.cells.items() if cells.null_count < len(cells)))
        self._unclear_status = self._unclear_status or unclear_status

    def missing_paths(self) -> Iterator[str]:
        """A log that has the column under another name is let be, since one option serves several logs."""
        for name, path in self._given.items():
            if path and name not in self._known and name not in self._filled:
                guesses = difflib.get_close_matches(path, self._others, n=1)
                guess = f"; is it {guesses[0][:80]!r}?" if guesses else ""
                yield f"--column {name}={path}: {self._path} has no such column{guess}"

    def refuse_averages(self) -> None:
        if self._filled == {"timestamp", "acceptance_length"}:
            raise UsageError(
                f"{self._path} has acceptance lengths and no counts to weigh them by, as a chart's export does. "
                "Judge the metrics behind it: `alh watch --prometheus URL --since 7d --duration 1s`"
            )

    def doubts(self) -> Iterator[Remark]:
        for signal, evidence in _EVIDENCE.items():
            if any(self._given.get(name) == "" for name in evidence.columns):
                continue
            if signal is Signal.ERRORS and self._unclear_status:
                problem = f"`{self._unclear_status}` has values that are neither a success nor a failure"
            elif headings := self._unread(signal, evidence):
                shown = ", ".join(f"`{heading[:80]}`" for heading in headings[:_SHOWN])
                problem = f"{shown} could not be used for {signal.replace('_', ' ')}"
            else:
                continue
            yield Remark(
                f"In {self._path}, {problem}. It takes {evidence.advice}: name them with --column NAME=PATH, "
                f"or give `--column {evidence.columns[0]}=` if the log has none.",
                signal,
            )

    def _unread(self, signal: Signal, evidence: _Evidence) -> list[str]:
        # An empty `error` says that nothing failed. Any other empty column says nothing.
        found = self._filled - {"error"} | self._known.keys() if signal is Signal.ERRORS else self._filled
        if any(found.issuperset(columns) for columns in evidence.enough):
            return []
        halves = [self._known.get(name, name) for name in evidence.columns if name in found]
        return [*sorted(heading for heading in self._others if signal in _signals_of(heading)), *halves]

    def warnings(self) -> Iterator[str]:
        """Of the other misspelt columns."""
        yield from self.missing_paths()
        absent = {squash(n): n for n in COLUMNS if n not in self._filled and not n.startswith(OWN_PREFIX)}
        for heading in sorted(self._others)[:_MOST_HEADINGS]:
            if not _signals_of(heading):
                for guess in difflib.get_close_matches(squash(heading), absent, n=1, cutoff=0.85):
                    yield f"{self._path}: column {heading!r} is not read; is it `{absent[guess]}`? Mind the unit."


def _some_evidence(headings: Collection[str]) -> set[str]:
    """One heading for each signal, for a log whose keys never repeat."""
    return set({_signals_of(heading): heading for heading in headings if _signals_of(heading)}.values())


@lru_cache(maxsize=4096)
def _signals_of(heading: str) -> tuple[Signal, ...]:
    words = _WORD_BREAK.sub("_", "_".join(heading[-200:].split(".")[-2:])).strip("_").lower()
    if _NO_EVIDENCE.search(words):
        return ()
    return tuple(
        signal
        for signal, evidence in _EVIDENCE.items()
        if re.search(evidence.words, words)
        or difflib.get_close_matches(squash(words), map(squash, evidence.columns), n=1, cutoff=0.85)
    )
