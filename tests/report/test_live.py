from io import StringIO

import pytest
from rich.console import Console

from alh.model.verdict import Finding, Outcome, RequestCounts, Shape, Signal, TypeSummary, Verdict
from alh.report.live import LiveDisplay

NAME = "[bold]chat\x1b[2J"
FINDING = Finding(
    signal=Signal.ACCEPTANCE_LENGTH,
    prompt_type=NAME,
    shape=Shape.DRIFT,
    alerted_at_s=95,
    baseline=3.4,
    current=3.0,
    message=f"{NAME} fell",
)
VERDICT = Verdict(
    verdict=Outcome.REGRESSION,
    summary="",
    requests=RequestCounts(sent=600, ok=599, failed=1),
    types={NAME: TypeSummary(requests=600, acceptance_length=3.21, cache_hit_rate=0.85)},
    findings=[FINDING],
    notes=[],
)


def shown(terminal):
    screen, now = StringIO(), 0
    console = Console(
        file=screen, force_terminal=terminal, force_interactive=terminal, width=100, _environ={}
    )
    with LiveDisplay(console, lambda: now) as display:
        display.start_traffic(300)
        for now in range(61):  # noqa: B007
            display.update(lambda: VERDICT)
        display.alert(FINDING)
    return screen.getvalue()


def test_a_watch_shows_that_it_is_alive_ever_more_seldom():
    screen, now = StringIO(), 0
    display = LiveDisplay(Console(file=screen, _environ={}), lambda: now)
    display.start_watching()
    for now in range(0, 300, 15):  # noqa: B007
        display.update(lambda: VERDICT)
    assert [line.split()[0] for line in screen.getvalue().splitlines()] == ["30s", "1m00s", "2m00s", "4m00s"]


def test_a_log_gets_a_few_plain_lines():
    assert shown(terminal=False).splitlines()[2:] == [
        r"1m00s done, 4m00s left | 600 requests (10.0/s), 1 failed | [bold]chat\x1b[2J AL 3.21 | alerts: 1",
        r"ALERT at 1m35s (acceptance length, drift) [bold]chat\x1b[2J fell",
    ]


@pytest.mark.parametrize("text", ["hit rate", "85.0%", "4m59s left", "4m00s left", r"[bold]chat\x1b[2J"])
def test_a_terminal_gets_a_table_that_counts_down(text):
    assert text in shown(terminal=True)
