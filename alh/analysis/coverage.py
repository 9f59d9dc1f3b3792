"""The fold from findings and coverage to a verdict. A pass is earned: it is what is left when all was checked."""

import math
from collections.abc import Sequence
from functools import partial

from alh.analysis.stats.measures import Measure, Scale
from alh.model.verdict import Coverage, CoverageState, Finding, Outcome, Signal

# That a server is up and answers says nothing of how well it does, so these earn no pass by themselves.
_SIGNS_OF_LIFE = (Signal.AVAILABILITY, Signal.STALL)
_LARGEST_LOG_LOSS = math.log(10)  # nobody needs a bound to see a tenfold slowdown


def _entry(
    state: CoverageState,
    signal: Signal,
    detail: str,
    *,
    prompt_type: str | None = None,
    source: str | None = None,
    smallest_change: float | None = None,
) -> Coverage:
    return Coverage(
        signal=signal,
        prompt_type=prompt_type,
        source=source or None,
        state=state,
        detail=detail,
        smallest_change=smallest_change,
    )


checked = partial(_entry, CoverageState.CHECKED)
not_applicable = partial(_entry, CoverageState.NOT_APPLICABLE)
unchecked = partial(_entry, CoverageState.UNCHECKED)  # its `detail` ends with what to do about it


def as_change(measure: Measure, loss: float) -> float | None:
    """A loss in the unit of the policy's minimum effect. None where it is too large to mean anything."""
    if measure.scale is Scale.LOG:
        return math.expm1(loss) if loss < _LARGEST_LOG_LOSS else None
    return loss if loss < 1 else None


def gaps(coverage: Sequence[Coverage]) -> list[Coverage]:
    """The entries that forbid a pass."""
    return [entry for entry in coverage if entry.state is CoverageState.UNCHECKED and entry.gates]


def fold(findings: Sequence[Finding], coverage: Sequence[Coverage]) -> Outcome:
    if findings:
        return Outcome.REGRESSION
    judged = any(c.state is CoverageState.CHECKED and c.signal not in _SIGNS_OF_LIFE for c in coverage)
    return Outcome.PASS if judged and not gaps(coverage) else Outcome.INCONCLUSIVE
