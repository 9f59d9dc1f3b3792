"""What an alert says, in plain text."""

from collections.abc import Iterable, Sequence

from alh.alerts.alert import Alert
from alh.analysis.wording import some_of
from alh.report.wording import signal_name


def headline(run: str, alerts: Sequence[Alert]) -> str:
    subjects = [alert.subject for alert in alerts]
    signals = _some(signal_name(alert.finding.signal) for alert in alerts)
    types = _some(subject.prompt_type for subject in subjects)
    sources = _some(subject.source for subject in subjects)
    what = f"regression in {signals}" if alerts[0].is_open else f"{signals} recovered"
    return f"{run}: {what}" + (f" on {types}" if types else "") + (f" at {sources}" if sources else "")


def _some(names: Iterable[str]) -> str:
    return some_of(sorted(set(names) - {""}))
