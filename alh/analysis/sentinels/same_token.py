"""A server that answers every prompt with one token, or with nothing. It needs no earlier rate to be wrong."""

from dataclasses import dataclass, field

from alh.analysis.finding_log import FindingLog
from alh.analysis.sentinels.loads import replica_of
from alh.analysis.windows.table import MAX_KEYS
from alh.model.records import RequestRecord, Role
from alh.model.verdict import Evidence, Shape, Signal

_LEAST_ANSWERS = 12
ONE_TYPE_ANSWERS = 64  # one document may lead a weak model to one token, whatever the question


@dataclass
class _Opening:
    """A replica's first answers, for as long as they are all alike."""

    repeated_crc: int | None
    answers: int = 0
    types: set[str] = field(default_factory=set)


class SameToken:
    def __init__(self, finding_log: FindingLog, evidence: Evidence) -> None:
        self.answers = 0  # that were long enough to tell
        self._finding_log = finding_log
        self._evidence = evidence
        self._openings: dict[str, _Opening] = {}

    def add(self, record: RequestRecord, now_s: float) -> None:
        replica = replica_of(record.prompt_type) if record.role is not Role.TRAFFIC else ""
        if record.is_degenerate is None or len(self._openings) > MAX_KEYS:
            return
        self.answers += 1
        opening = self._openings.setdefault(replica, _Opening(record.repeated_crc))
        if record.repeated_crc is None or record.repeated_crc != opening.repeated_crc:
            opening.repeated_crc = None
            finding = self._finding_log.get(key := (Signal.OUTPUT, None, replica or None, None))
            if finding and finding.shape is Shape.LEVEL and not record.is_degenerate:
                self._finding_log.resolve(key, now_s)
            return
        opening.answers += 1
        opening.types.add(record.prompt_type)
        is_varied = len(opening.types) > 1 or record.role is Role.KNOWN_ANSWER
        if opening.answers >= (_LEAST_ANSWERS if is_varied else ONE_TYPE_ANSWERS):
            answer = "the same token, over and over" if opening.repeated_crc else "blank text"
            message = (
                f"{replica or 'The server'} answered its first {opening.answers} requests with {answer}."
            )
            self._finding_log.alert(
                Signal.OUTPUT,
                now_s,
                message,
                self._evidence,
                shape=Shape.LEVEL,
                source=replica,
                current=1.0,
                onset_s=0.0,
            )
