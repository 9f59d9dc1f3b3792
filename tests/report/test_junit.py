from xml.etree import ElementTree

import pytest

from alh.analysis.verdict import Outcome
from alh.report.junit import render_junit
from alh.report.wording import printable
from tests.report.sample_verdicts import verdict_on
from tests.store.sample_runs import AWKWARD_NAMES


def suite_of(verdict):
    return ElementTree.fromstring(render_junit(verdict).encode()).find("testsuite")


@pytest.mark.parametrize(
    ("alerted", "outcome", "counts"),
    [
        ([], None, ["3", "0", "0", "0"]),
        (["a"], None, ["3", "2", "0", "0"]),
        ([None], None, ["3", "1", "0", "0"]),
        ([], Outcome.INCONCLUSIVE, ["3", "0", "1", "2"]),
    ],
)
def test_only_a_pass_is_green(alerted, outcome, counts):
    suite = suite_of(verdict_on(["a", "b"], alerted, outcome))
    assert [suite.get(name) for name in ("tests", "failures", "errors", "skipped")] == counts


def test_names_stay_text():
    names = [*AWKWARD_NAMES, "\0\ufffe\ud83d"]
    _, *cases = suite_of(verdict_on(names, names))
    assert [case.get("name") for case in cases] == [printable(name) for name in names]
    assert cases[0].find("failure").get("message") == f"AL of {names[0]} fell from 3.00 to 2.70."
