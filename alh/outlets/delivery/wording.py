"""What an alert says, in plain text."""

from collections.abc import Iterable, Sequence

from alh.outlets.alerts import Alert

_NAMES_SHOWN = 5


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
