from collections import Counter
from xml.etree import ElementTree

import pytest
from msgspec.structs import replace

from alh.analysis.coverage import fold, not_applicable, unchecked
from alh.model.verdict import Signal
from alh.report.junit import render_junit
from alh.report.wording import printable
from tests.report.sample_verdicts import verdict_on
from tests.store.sample_runs import AWKWARD_NAMES

AL = Signal.ACCEPTANCE_LENGTH


def suite_of(verdict):
    return ElementTree.fromstring(render_junit(verdict).encode()).find("testsuite")


def results(verdict):
    suite = suite_of(verdict)
    cases = {case.get("name"): next((c.tag for c in case if c.tag != "system-out"), "pass") for case in suite}
    counts = Counter(cases.values())
    totals = [int(suite.get(name)) for name in ("tests", "failures", "errors", "skipped")]
    assert totals == [len(cases), counts["failure"], counts["error"], counts["skipped"]]
    return cases


@pytest.mark.parametrize(
    ("alerted", "gap", "expected"),
    [
        ([], None, "pass pass pass pass"),
        (["a"], None, "failure failure failure pass"),
        ([None], None, "failure failure skipped skipped"),
        ([], unchecked(AL, "Why.", prompt_type="a"), "error error error skipped"),
        (["b"], unchecked(AL, "Why.", prompt_type="a"), "failure failure skipped failure"),
        (["b"], unchecked(AL, "Why."), "failure failure skipped failure"),
        ([], replace(unchecked(AL, "Why.", prompt_type="a"), gates=False), "pass skipped skipped pass"),
        ([], unchecked(Signal.AVAILABILITY, "Cut short."), "error skipped error skipped skipped"),
    ],
)
def test_only_what_was_checked_is_green_and_the_totals_agree_with_the_verdict(alerted, gap, expected):
    verdict = verdict_on(["a", "b"], alerted)
    coverage = [*verdict.coverage, *filter(None, [gap])]
    verdict = replace(verdict, verdict=fold(verdict.findings, coverage), coverage=coverage)
    assert list(results(verdict).values()) == expected.split()


def test_a_cold_type_and_a_signal_that_does_not_apply_are_skipped():
    verdict = verdict_on(["hot", "cold"])
    coverage = [verdict.coverage[0], not_applicable(Signal.MEMORY, "None.")]
    cases = results(replace(verdict, coverage=coverage))
    assert [name for name, result in cases.items() if result == "skipped"] == ["memory", "cold"]


def test_names_stay_text():
    names = [*AWKWARD_NAMES, "\0\ufffe\ud83d"]
    _, _, *cases = suite_of(verdict_on(names, names))
    assert [case.get("name") for case in cases] == [printable(name) for name in names]
    assert cases[0].find("failure").get("message") == f"AL of {names[0]} fell from 3.00 to 2.70."
