"""What is announced: a finding as an alert, with the labels that identify it, and an engine's restart."""

import zlib
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple, Self

from alh.model.records import COLD_CACHE_EVENTS, Event
from alh.model.verdict import Finding

MAX_LABEL_CHARACTERS = 120


class Subject(NamedTuple):
    """The labels of an alert. They stay the same from firing to recovery."""

    signal: str
    prompt_type: str
    source: str
    evidence: str

    @classmethod
    def of(cls, finding: Finding) -> Self:
        prompt_type, source = label_value(finding.prompt_type), label_value(finding.source)
        return cls(finding.signal.value, prompt_type, source, finding.evidence.value)


@dataclass(frozen=True)
class Alert:
    finding: Finding
    fired_at: float
    resolved_at: float | None = None

    @property
    def subject(self) -> Subject:
        return Subject.of(self.finding)

    @property
    def is_open(self) -> bool:
        return self.resolved_at is None


def label_value(text: str | None) -> str:
    """Users' text as label values: short, valid UTF-8, and still distinct."""
    if not text or (len(text) <= MAX_LABEL_CHARACTERS and text.isprintable()):
        return text or ""
    return with_checksum(text)


def with_checksum(text: str) -> str:
    suffix = f"~{zlib.crc32(text.encode(errors='surrogatepass')):08x}"
    start = text[: MAX_LABEL_CHARACTERS - len(suffix)]
    return "".join(character if character.isprintable() else "?" for character in start) + suffix


@dataclass(frozen=True)
class RestartMark:
    """The moments worth a mark on a dashboard: an engine restarted or exited, or its cache was reset."""

    at: float
    text: str


def restarts_among(events: Iterable[Event]) -> list[RestartMark]:
    return [
        RestartMark(event.observed_at, event.message or COLD_CACHE_EVENTS[event.kind])
        for event in events
        if event.kind in COLD_CACHE_EVENTS
    ]
