from msgspec.structs import replace

from alh.model.verdict import Finding, Outcome, RequestCounts, Shape, Signal, Verdict
from alh.report.terminal import print_summary

STALL = Finding(
    signal=Signal.STALL,
    prompt_type=None,
    shape=Shape.STEP,
    alerted_at_s=70,
    baseline=None,
    current=None,
    message="[red]b\x1b stalled",
)


def summary_of(finding, capsys):
    requests = RequestCounts(sent=0, ok=0, failed=0)
    print_summary(
        Verdict(
            verdict=Outcome.REGRESSION, summary="", requests=requests, types={}, findings=[finding], notes=[]
        )
    )
    return capsys.readouterr().out


def test_an_open_alert_is_text_and_gets_a_next_step(capsys):
    shown = summary_of(STALL, capsys)
    assert shown.startswith("ALERT at 1m10s (stall, step) [red]b\\x1b stalled\n")
    assert "Next: The engine makes no tokens" in shown


def test_a_resolved_alert_says_so_and_asks_for_nothing(capsys):
    shown = summary_of(replace(STALL, resolved_at_s=130), capsys)
    assert "(stall, step, resolved at 2m10s)" in shown
    assert "Next:" not in shown
