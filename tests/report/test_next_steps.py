"""A finding of any signal can be shown and paged on, even one with no levels."""

from itertools import product

import pytest

from alh.alerts.alert import Alert
from alh.alerts.bodies import slack_body
from alh.model.verdict import Evidence, Signal
from alh.report.wording import next_step
from tests.alerts.harness import finding


@pytest.mark.parametrize("signal", Signal)
def test_a_page_names_the_replica_and_says_what_to_do(signal):
    for evidence, current in product(Evidence, (None, 2.0)):
        found = finding(
            None, signal=signal, evidence=evidence, baseline=None, current=current, source="gpu-1"
        )
        headline, *_, last = (
            block["text"]["text"] for block in slack_body("prod", [Alert(found, 1)])["blocks"]
        )
        assert headline.lower() == f"prod: regression in {signal.replace('_', ' ')} at gpu-1"
        assert last == next_step(found) != ""


def test_speculation_that_gains_nothing_is_not_blamed_on_the_cache():
    assert "cache" in next_step(finding(current=2.0))
    assert "cache" not in next_step(finding(current=1.0))
