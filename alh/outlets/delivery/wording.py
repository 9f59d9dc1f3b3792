"""What an alert says, in plain text."""

from collections.abc import Iterable, Sequence

from alh.analysis.verdict import Finding, Signal
from alh.outlets.alerts import Alert

_NAMES_SHOWN = 5
_DAMAGED_CACHE = (
    "Fresh twins are well, so the cached prefix is damaged. Reset the replica's prefix cache or restart it, "
    "and check that acceptance length comes back."
)
_NEXT_STEPS = {
    Signal.ACCEPTANCE_LENGTH: (
        "Run `alh probe` on the replica to tell a damaged cache from a change of prompts or of the drafter."
    ),
    Signal.CACHE_HIT_RATE: (
        "Look for evictions, a change of routing or a new release. `alh probe` tests the cache."
    ),
    Signal.TIME_TO_FIRST_TOKEN: "Look at the queue and the hit rate first, then at what was deployed last.",
    Signal.TIME_PER_OUTPUT_TOKEN: "Look at acceptance length and batch size, then at the GPU's clocks.",
    Signal.ERRORS: "Read the engine's log from the time of the alert.",
    Signal.STALL: "The engine makes no tokens, whatever /health says. Take a stack dump, then restart it.",
    Signal.OUTPUT: "The text has changed. Take the replica out of service and compare it with a fresh one.",
    Signal.MEMORY: "Memory grows at equal load. Plan a restart before it reaches the limit.",
    Signal.PREEMPTIONS: "The KV cache is too small for the load. Lower the concurrency or add capacity.",
}


def next_step(finding: Finding) -> str:
    return _DAMAGED_CACHE if finding.cache_damaged else _NEXT_STEPS[finding.signal]


def headline(run: str, alerts: Sequence[Alert]) -> str:
    subjects = [alert.subject for alert in alerts]
    signals = _some(subject.signal.replace("_", " ") for subject in subjects)
    types = _some(subject.prompt_type for subject in subjects)
    sources = _some(subject.source for subject in subjects)
    what = f"regression in {signals}" if alerts[0].is_open else f"{signals} recovered"
    return f"{run}: {what}" + (f" on {types}" if types else "") + (f" at {sources}" if sources else "")


def _some(names: Iterable[str]) -> str:
    distinct = sorted(set(names) - {""})
    more = len(distinct) - _NAMES_SHOWN
    return ", ".join(distinct[:_NAMES_SHOWN]) + (f" and {more} more" if more > 0 else "")
