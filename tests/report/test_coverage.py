"""Coverage as people read it."""

import pytest
from msgspec.structs import replace

from alh import api
from alh.analysis.coverage import checked, not_applicable, unchecked
from alh.model.verdict import Outcome, Signal
from alh.report.coverage import coverage_lines
from alh.report.html import render_html
from alh.report.junit import render_junit
from alh.report.markdown import render_markdown
from alh.report.terminal import print_summary
from tests.report.sample_verdicts import timeline_of, verdict_on

AL, HITS = Signal.ACCEPTANCE_LENGTH, Signal.CACHE_HIT_RATE
PODS = [f"pod-{index:x}" for index in range(1000)]


def covering(*coverage, summary="Something.", notes=()):
    verdict = verdict_on([], outcome=Outcome.INCONCLUSIVE)
    return replace(verdict, summary=summary, coverage=list(coverage), notes=list(notes))


def lines(*coverage):
    return list(map(str, coverage_lines(covering(*coverage))))


def test_gaps_come_first_and_the_rest_is_a_line_for_each_state():
    assert lines(
        checked(AL, "By traffic.", prompt_type="a", smallest_change=0.02),
        checked(AL, "By traffic.", prompt_type="b", smallest_change=0.031),
        checked(Signal.ERRORS, "None failed.", smallest_change=0.01),
        checked(Signal.STALL, "None.", smallest_change=60),
        not_applicable(Signal.MEMORY, "No such figure."),
        replace(unchecked(Signal.OUTPUT, "Send sentinels."), gates=False),
        unchecked(HITS, "Restore the column.", prompt_type="a"),
        unchecked(Signal.AVAILABILITY, "Run it again."),
    ) == [
        "unchecked: cache hit rate on a. Restore the column.",
        "unchecked: the whole run. Run it again.",
        "unchecked: output (only warns). Send sentinels.",
        "checked: acceptance length (2 types, to 3.1%), errors (to 1%), stall.",
        "not applicable: memory.",
    ]


def test_no_bound_is_claimed_unless_every_type_has_one():
    bounded = checked(AL, "By traffic.", prompt_type="a", smallest_change=0.02)
    assert lines(bounded, checked(AL, "Briefly.", prompt_type="b")) == [
        "checked: acceptance length (2 types)."
    ]


def test_a_fleet_whose_details_differ_only_in_names_and_figures_is_one_line():
    gaps = [
        unchecked(HITS, f"{pod} had no hit in {i}s; look.", source=pod) for i, pod in enumerate(PODS[:-1])
    ]
    assert lines(*gaps, checked(HITS, "Fine.", source=PODS[-1])) == [
        "unchecked: cache hit rate at pod-0, pod-1, pod-2, pod-3, pod-4 and 994 more. "
        "The first: pod-0 had no hit in 0s; look.",
        "checked: cache hit rate (1 replica).",
    ]


def test_signals_share_a_line_only_where_they_share_their_replicas():
    pairs = (AL, "a"), (HITS, "a"), (Signal.MEMORY, "b")
    assert lines(*(unchecked(signal, "It stopped.", source=source) for signal, source in pairs)) == [
        "unchecked: acceptance length, cache hit rate at a. It stopped.",
        "unchecked: memory at b. It stopped.",
    ]


def test_many_reasons_are_cut_short_and_every_signal_is_still_named():
    gaps = [unchecked(HITS, "Why" + "?" * index, source=pod) for index, pod in enumerate(PODS)]
    *_, last = shown = lines(*gaps, unchecked(Signal.MEMORY, "Scan."))
    assert len(shown) == 6
    assert last.startswith("unchecked: cache hit rate, memory at pod-5")


def test_a_gap_that_an_open_alert_explains_is_not_said_again():
    gaps = [unchecked(AL, "It stopped.", prompt_type=name) for name in "ab"]
    verdict = replace(verdict_on(["a", "b"], ["a"]), coverage=gaps)
    assert list(map(str, coverage_lines(verdict))) == ["unchecked: acceptance length on b. It stopped."]


def test_a_run_that_is_too_short_for_every_signal_does_not_list_them():
    assert lines(*(unchecked(signal, "Run for longer.") for signal in Signal)) == [
        "unchecked: the whole run. Run for longer."
    ]


@pytest.fixture(params=["terminal", "markdown", "html", "junit", "assert_passed"])
def render(request, capsys):
    def render(verdict):
        match request.param:
            case "terminal":
                print_summary(verdict)
                return capsys.readouterr().out
            case "markdown":
                return render_markdown(verdict)
            case "html":
                return render_html(verdict, timeline_of([]), [], {})
            case "junit":
                return render_junit(verdict).partition("<system-out>")[2].partition("</system-out>")[0]
        with pytest.raises(AssertionError) as failure:
            api.assert_passed(verdict)
        return str(failure.value)

    return render


def test_every_form_says_once_what_to_do_about_each_gap(render):
    first, second = "Restore the column", "Send some sentinels"
    gaps = [unchecked(AL, first, prompt_type="chat"), *(unchecked(HITS, second, source=pod) for pod in PODS)]
    text = render(covering(*gaps, summary=f"chat: {first}", notes=[second]))
    assert (text.count(first), text.count(second)) == (1, 1)
    assert ("acceptance length" in text, text.count("chat:"), "on chat" in text) == (True, 1, False)
