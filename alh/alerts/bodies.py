"""The messages of a plain webhook, of Slack and of Grafana's annotations. Users' text is never markup in them."""

import html
import re
import uuid
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from alh.alerts.alert import Alert, RestartMark
from alh.analysis.wording import some_of
from alh.report.wording import next_step, signal_name

_FINDINGS_SHOWN = 10
_SLACK_SECTION_CHARACTERS = 3000
_SLACK_MESSAGE_CHARACTERS = 12_000  # at about 13,000 it answers `msg_blocks_too_long`


@dataclass(frozen=True)
class Annotation:
    at: float
    tags: list[str]
    html: str


def webhook_body(run: str, labels: Mapping[str, str], alerts: Sequence[Alert]) -> dict[str, object]:
    return {
        "id": str(uuid.uuid4()),  # the same in every retry
        "status": "firing" if alerts[0].is_open else "resolved",
        "run": run,
        "labels": labels,
        "at": _moment(alerts),
        "summary": headline(run, alerts),
        "findings": [alert.finding for alert in alerts],
    }


def slack_body(run: str, alerts: Sequence[Alert]) -> dict[str, object]:
    texts = [headline(run, alerts), *_details(alerts)]
    room = min(_SLACK_SECTION_CHARACTERS, _SLACK_MESSAGE_CHARACTERS // len(texts))
    lines = [_for_slack(text, room) for text in texts]
    return {
        "text": lines[0],  # for the notification
        "mrkdwn": False,
        "blocks": [
            {"type": "section", "text": {"type": "plain_text", "text": line, "emoji": False}}
            for line in lines
        ],
    }


def alert_annotation(run: str, alerts: Sequence[Alert]) -> Annotation:
    kind = "alert" if alerts[0].is_open else "resolved"
    return _annotation(run, kind, _moment(alerts), [headline(run, alerts), *_details(alerts)])


def restart_annotation(run: str, restart: RestartMark) -> Annotation:
    return _annotation(run, "restart", restart.at, [restart.text])


def _for_slack(text: str, room: int) -> str:
    # Slack asks for these three entities, and no others.
    return re.sub(r"&\w*$", "", html.escape(text, quote=False)[:room])  # and not half of one


def _annotation(run: str, kind: str, at: float, lines: Sequence[str]) -> Annotation:
    return Annotation(at, ["alh", kind, f"run:{run}"], "<br>".join(map(html.escape, lines)))


def _moment(alerts: Sequence[Alert]) -> float:
    return alerts[0].resolved_at or alerts[0].fired_at


def _details(alerts: Sequence[Alert]) -> list[str]:
    if not alerts[0].is_open:
        return []
    shown = [alert.finding for alert in alerts[:_FINDINGS_SHOWN]]
    more = [f"And {len(alerts) - len(shown)} more."] if len(alerts) > len(shown) else []
    messages = [finding.message for finding in shown if finding.message]
    return [*messages, *more, *dict.fromkeys(map(next_step, shown))]


def headline(run: str, alerts: Sequence[Alert]) -> str:
    subjects = [alert.subject for alert in alerts]
    signals = _some(signal_name(alert.finding.signal) for alert in alerts)
    types = _some(subject.prompt_type for subject in subjects)
    sources = _some(subject.source for subject in subjects)
    what = f"regression in {signals}" if alerts[0].is_open else f"{signals} recovered"
    return f"{run}: {what}" + (f" on {types}" if types else "") + (f" at {sources}" if sources else "")


def _some(names: Iterable[str]) -> str:
    return some_of(sorted(set(names) - {""}))
