"""Finds vLLM's messages, and their times and replicas, in lines as Docker, Kubernetes and journald pass them on."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from typing import NamedTuple

from msgspec import Struct

from alh.logs.vllm_log.messages import OPENING, Answers, Message, parse_message
from alh.model.counters import MAX_ENGINES

# Quicker than any pattern, and so asked first.
_HINTS = ("Avg prompt", " metrics: ", "V1 LLM engine", "a fatal error")
_COLOUR = re.compile(r"(?:\x1b|#033|\^\[|␛)?\[\d{1,2}(?:;\d{1,3})*m")
_HEADER = re.compile(r"\b(?:DEBUG|INFO|WARNING|ERROR) +(\d\d-\d\d \d\d:\d\d:\d\d)[.,\d]* \[?\S+:\d+\] ")
_ISO_TIME = re.compile(r"\d{4}-\d\d-\d\d[T ]\d\d:\d\d:\d\d(?:[.,]\d+)?(?:Z|[+-]\d\d:?\d\d)?")
_NO_YEAR = re.compile(r"(\d\d)-(\d\d) (\d\d):(\d\d):(\d\d)")
_ACCESS = re.compile(
    r'"POST \S*/(?:completions|responses|messages|generate|invocations|embeddings)(?:\?\S*)? HTTP/[\d.]+" (\d)\d\d'
)
_REPLICA = re.compile(
    r"\[pod/([^/\]]+)/[^\]]*\] "  # kubectl logs --prefix
    r"|([\w.-]+) +\| "  # docker compose logs
    r"|(?:\w{3} [ \d]\d [\d:.]+|\d{4}-\S+) ([\w.-]+ [\w.@-]+)\[\d+\]: "  # journalctl
    r"|([a-z][a-z\d.]*-[a-z\d.-]+) [a-z][a-z\d-]* (?=\(|INFO|ERROR|\d{4}-)"  # stern
)
_TEXT_KEYS = ("log", "message", "MESSAGE", "textPayload", "line")
_WRAPPER = re.compile(r'\s*\{"(?:log|asctime)":')
_TIME_KEYS = ("time", "timestamp", "@timestamp", "asctime")
_LONGEST_PREFIX = 300
_DAY_S, _HOUR_S = 86_400, 3600


class Entry(Struct, frozen=True, array_like=True):
    at: float
    source: str
    message: Message


class _Line(NamedTuple):
    text: str
    time: str = ""  # from a JSON wrapper


def is_vllm_log(start: str) -> bool:
    """From some of its lines. Its start may hold none of those that are read."""
    for line in _plainly_spaced(start).splitlines():
        text = _unwrapped(line).text[: 2 * _LONGEST_PREFIX]
        if _HEADER.search(text) or OPENING.search(text) or ("INFO:  " in text and _ACCESS.search(text)):
            return True
    return False


class LineReader(Struct):
    """Reads the lines of one log in order. A watch stores it."""

    lines_taken: int = 0
    has_guessed_year: bool = False
    last_at: dict[str, float] = {}  # by replica
    summer_time_s: dict[str, float] = {}
    answers: dict[str, tuple[int, int]] = {}  # since the replica's last dated line

    def read(self, lines: list[str], written_at: float, unreadable: list[int]) -> Iterator[Entry]:
        """No line is later than `written_at`. The places of those that cannot be read go into `unreadable`."""
        for place, line in enumerate(map(_plainly_spaced, lines)):
            if "POST /" in line and " HTTP/" in line:
                self._count_answer(_unwrapped(line).text)
            if not (_HINTS[0] in line or _HINTS[1] in line or _HINTS[2] in line or _HINTS[3] in line):
                continue
            text, time = _unwrapped(line)
            if (start := _start_of_message(text)) is None:
                continue
            source = self._source(text)
            message = parse_message(text[start:].rstrip(' \r\n\t",'))
            if message is None or (at := self._time(time + " " + text[:start], source, written_at)) is None:
                unreadable.append(place)
                continue
            self.lines_taken += 1
            self.last_at[source] = at
            if source in self.answers:
                yield Entry(at, source, Answers(*self.answers.pop(source)))
            yield Entry(at, source, message)

    def last_answers(self) -> Iterator[Entry]:
        for source in sorted(self.answers.keys() & self.last_at.keys()):
            yield Entry(self.last_at[source], source, Answers(*self.answers.pop(source)))

    def _count_answer(self, text: str) -> None:
        if (found := _ACCESS.search(text, 0, 2 * _LONGEST_PREFIX)) and not _HEADER.search(
            text, 0, found.start()
        ):
            count, errors = self.answers.get(source := self._source(text), (0, 0))
            self.answers[source] = count + 1, errors + (found[1] == "5")

    def _source(self, text: str) -> str:
        found = _REPLICA.match(text, 0, _LONGEST_PREFIX)
        name = found[found.lastindex or 0] if found else ""
        is_full = max(len(self.last_at), len(self.answers)) > MAX_ENGINES
        return "" if is_full and name not in self.last_at else name

    def _time(self, prefix: str, source: str, written_at: float) -> float | None:
        """A time that the log's keeper added is better than vLLM's, which has neither a year nor a zone."""
        try:
            if whole := _ISO_TIME.search(prefix):
                moment = datetime.fromisoformat(whole[0])
                if moment.tzinfo:
                    return moment.timestamp()
                at = moment.replace(tzinfo=UTC).timestamp()
            elif parts := _NO_YEAR.search(prefix):
                at = _latest_by(written_at + _DAY_S, *map(int, parts.groups()))
                self.has_guessed_year = True
            else:
                return None
        except ValueError:
            return None
        shift_s = self.summer_time_s.get(source, 0.0)
        if 0 <= at + shift_s + _HOUR_S - self.last_at.get(source, at) < 120:  # the clocks went back
            shift_s = self.summer_time_s[source] = shift_s + _HOUR_S
        return at + shift_s


def _latest_by(limit: float, month: int, day: int, hour: int, minute: int, second: int) -> float:
    year = datetime.fromtimestamp(limit, UTC).year
    # Counted from the first, so that 29 February is a date in whatever year a copy of the log suggests.
    times = (
        (datetime(each, month, 1, hour, minute, second, tzinfo=UTC) + timedelta(day - 1)).timestamp()
        for each in (year, year - 1)
    )
    return next(at for at in times if at <= limit)


def _plainly_spaced(text: str) -> str:
    """A log that was copied from a web page has no-break spaces."""
    return text if text.isascii() else text.replace("\xa0", " ")


def _unwrapped(line: str) -> _Line:
    """Without colours, and without the JSON of Docker's own files or of a log shipper."""
    time = ""
    if line.lstrip().startswith("{"):
        fields = {}
        with suppress(ValueError, RecursionError):
            fields = json.loads(line)
        texts = (fields[key] for key in _TEXT_KEYS if isinstance(fields.get(key), str))
        # A line that was cut short keeps its text, so that it is found to be unreadable.
        line = next(texts, "") if fields else line if _WRAPPER.match(line) else ""
        time = next((str(fields[key]) for key in _TIME_KEYS if key in fields), "")
    return _Line(_COLOUR.sub("", line) if "m" in line else line, time)


def _start_of_message(text: str) -> int | None:
    """Only at the start of what vLLM logged, since it can be set to log prompts, which may quote a log."""
    if header := _HEADER.search(text, 0, _LONGEST_PREFIX):
        return header.end() if OPENING.match(text, header.end()) else None
    found = OPENING.search(text, 0, _LONGEST_PREFIX)
    return found.start() if found and "prompt" not in text[: found.start()].lower() else None
