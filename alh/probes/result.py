"""What the checks conclude. These types are the JSON that `probe --json` prints: add fields, never rename."""

from enum import StrEnum

from msgspec import Struct

from alh.model.verdict import Coverage, Evidence, Finding, Shape, Signal, Verdict


class CheckName(StrEnum):
    ANSWERS = "answers"
    CACHE_ROT = "cache-rot"
    DRAFTS = "drafts"
    PREFIX_HITS = "prefix-hits"
    PREEMPTION = "preemption"
    SAMPLING = "sampling"
    STEP_TIME = "step-time"

    @property
    def signal(self) -> Signal:
        match self:
            case CheckName.CACHE_ROT | CheckName.DRAFTS:
                return Signal.ACCEPTANCE_LENGTH
            case CheckName.PREFIX_HITS:
                return Signal.CACHE_HIT_RATE
            case CheckName.ANSWERS | CheckName.PREEMPTION | CheckName.SAMPLING:
                return Signal.OUTPUT
            case CheckName.STEP_TIME:
                return Signal.TIME_PER_OUTPUT_TOKEN


SAFE_IN_PRODUCTION = (
    CheckName.CACHE_ROT,
    CheckName.DRAFTS,
    CheckName.PREFIX_HITS,
    CheckName.ANSWERS,
    CheckName.SAMPLING,
)


class Status(StrEnum):
    PASS = "pass"
    FAIL = "fail"
    COULD_NOT_CHECK = "could_not_check"


class CheckResult(Struct, frozen=True, kw_only=True):
    status: Status
    message: str
    findings: list[Finding] = []
    notes: list[str] = []
    figures: dict[str, float] = {}
    coverage: list[Coverage] = []  # where a check gives none, the runner fills in one entry from its status


class ProbeVerdict(Verdict, frozen=True, kw_only=True):
    checks: dict[CheckName, CheckResult]
    model: str


class CannotCheckError(Exception):
    """The experiment could not be carried out. The message says why, and then what to do."""


class NotApplicableError(CannotCheckError):
    """There is evidence that this server has nothing for the check to look at."""


def fault(
    signal: Signal, message: str, expected: float | None, seen: float, prompt_type: str | None = None
) -> Finding:
    """A probe sees one moment, so its shape is always a level. The runner fills in the time."""
    return Finding(
        signal=signal,
        prompt_type=prompt_type,
        shape=Shape.LEVEL,
        alerted_at_s=0.0,
        baseline=expected,
        current=seen,
        message=message,
        evidence=Evidence.PROBE,
    )


def failed(finding: Finding) -> CheckResult:
    return CheckResult(status=Status.FAIL, message=finding.message, findings=[finding])
