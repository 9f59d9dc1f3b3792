from random import Random

import pytest
from msgspec.structs import replace

from alh.model.policy import Policy
from alh.model.records import Pulse, RequestRecord
from tests.analysis.replicas import alerts, replica
from tests.analysis.soaks import START, verdict_of

PINNED, MIXED = (0, 0, 0, 8), (3, 2, 2, 4)


def traffic(fields, requests=1500, policy=None):
    """`fields` takes the share of the run that is done, and a random number."""
    rng = Random(0)
    usual = {"prompt_type": "a", "output_tokens": 40, "is_degenerate": False}
    records = [
        RequestRecord(timestamp=START + at / 10, **usual | fields(at / requests, rng.random()))
        for at in range(requests)
    ]
    return verdict_of([Pulse(observed_at=START, in_flight=1, silent_s=0), *records], policy)


def said(verdict):
    return " ".join(finding.message for finding in verdict.findings if finding.signal == "output")


@pytest.mark.parametrize(("early", "late"), [(0, 0.1), (0.3, 0.8)])
def test_loops_that_become_more_common_alert(early, late):
    verdict = traffic(lambda done, luck: {"is_degenerate": luck < (late if done > 0.6 else early)})
    assert "ended in a loop" in said(verdict)


def test_a_small_model_that_loops_by_nature_passes():
    assert traffic(lambda _, luck: {"is_degenerate": luck < 0.7}).verdict == "pass"


def test_a_type_that_loops_more_and_takes_over_the_mix_is_no_rise():
    rng = Random(1)

    def fields(done, luck):
        is_loopy = rng.random() < done
        return {"prompt_type": "ab"[is_loopy], "is_degenerate": luck < (0.8 if is_loopy else 0.02)}

    assert traffic(fields).verdict == "pass"


def test_real_prompts_may_come_to_loop_more_but_not_to_one_token():
    def fields(crc):
        return lambda done, luck: (
            {"is_degenerate": True, "repeated_crc": crc} if done > 0.5 > luck + 0.3 else {}
        )

    assert not said(traffic(fields(None), policy=Policy(sentinels_only=True)))
    assert "one token repeated" in said(traffic(fields(7), policy=Policy(sentinels_only=True)))


def test_a_rise_that_is_over_resolves():
    verdict = traffic(
        lambda done, _: {"is_degenerate": 0.3 < done < 0.5}, requests=3000, policy=Policy(resolve_alerts=True)
    )
    assert alerts(verdict) == [("output", None, True)]


def test_the_same_token_for_every_prompt_alerts_from_the_start_and_different_ones_do_not():
    assert "the same token" in said(traffic(lambda *_: {"is_degenerate": True, "repeated_crc": 7}))
    assert not said(traffic(lambda _, luck: {"is_degenerate": True, "repeated_crc": int(9 * luck)}))


def test_acceptance_at_its_maximum_is_a_note_from_the_start_and_an_alert_when_it_begins_later():
    def fields(since):
        def counts(done, _):
            steps = PINNED if done >= since else MIXED
            accepted = sum(count * at for at, count in enumerate(steps))
            return {"spec_steps": sum(steps), "accepted_tokens": accepted, "acceptance_histogram": steps}

        return counts

    from_the_start = traffic(fields(0))
    assert not from_the_start.findings and any("every draft" in note for note in from_the_start.notes)
    assert "every draft accepted" in said(traffic(fields(0.5)))


@pytest.mark.parametrize(("since", "expected"), [(0, []), (40, [("output", "a", False)])])
def test_an_engine_whose_counters_come_to_accept_every_draft_alerts(since, expected):
    scrapes = replica(20)
    refused = scrapes[since].draft_tokens - scrapes[since].accepted_tokens
    scrapes[since:] = [replace(s, draft_tokens=s.accepted_tokens + refused) for s in scrapes[since:]]
    assert alerts(verdict_of(scrapes)) == expected
