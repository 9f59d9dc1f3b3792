"""A finding as an alert: what identifies it, and since when it has been open."""

from dataclasses import dataclass
from typing import NamedTuple, Self

from alh.alerts.labels import label_value
from alh.model.verdict import Finding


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
