"""The step oracle, on made-up records of a canary soak."""

from random import Random

import pytest
from msgspec.structs import replace

from alh.analysis.detector import Detector
from alh.canary.oracle import allowed_steps, recited_records
from alh.canary.vocabulary import COMMON_WORDS, RARE_WORDS
from alh.load.answer_text import figures_of
from alh.model.batch import Batch
from alh.model.policy import Policy
from alh.model.records import RequestRecord, Role, Scrape
from alh.server.completion import Completion
from alh.server.request import Request
from alh.workload.prompt import Prompt
from tests.analysis.soaks import START

COMMON, RARE = COMMON_WORDS[0], RARE_WORDS[0]


def request(number, steps=12, **changes):
    usual = {"prompt_tokens": 900, "output_tokens": 40, "answer_correct": True, "allowed_steps": 12}
    return RequestRecord(
        timestamp=START + number / 10,
        latency_s=0.01,
        prompt_type=f"type-{number % 2}",
        prompt_id=number,
        spec_steps=steps,
        accepted_tokens=39 - steps,
        **usual | {"recited_records": f"r{number}" if steps > 12 else None} | changes,
    )


def traffic(misses, count=600, fresh_steps=None, **changes):
    for number in range(count):
        yield (record := request(number, 13, **changes) if number in misses else request(number))
        if number in misses and fresh_steps:
            yield replace(record, role=Role.RECHECK, way="cached", latency_s=0.02)
            yield replace(record, role=Role.RECHECK, way="cold", latency_s=0.03, spec_steps=fresh_steps)


def judged(records, piece=10**6):
    records, detector = list(records), Detector(Policy(), is_soak=True)
    for start in range(0, len(records), piece):
        detector.feed(Batch.of(records[start : start + piece]))
    return detector.verdict()


def details(verdict):
    return " ".join(entry.detail for entry in verdict.coverage if entry.signal == "acceptance_length")


def test_a_step_ends_at_a_rare_word_or_after_a_whole_draft():
    assert allowed_steps([RARE], 3) == 0
    assert allowed_steps([COMMON] * 9, 3) == 2
    assert allowed_steps([COMMON] * 10, 3) == 3
    assert allowed_steps([COMMON, RARE, RARE, COMMON, RARE, COMMON], 3) == 4


def test_answers_share_a_hash_only_where_they_share_a_record():
    first, second = " BAB : balo bami see DAB .", " DAB : bana baru see BAB ."
    assert recited_records(first + second).split() == [recited_records(first), recited_records(second)]
    assert recited_records(first) != recited_records(second)


@pytest.mark.parametrize(
    ("cached", "drafted", "allowed"), [(32, 9, 2), (64, 9, 3), (None, 9, 3), (32, 8, None), (32, None, None)]
)
def test_a_padded_prefill_is_allowed_for_and_a_short_draft_is_not_judged(cached, drafted, allowed):
    completion = Completion()
    completion.feed(b'data: {"choices": [{"text": "%s"}]}\n\n' % (COMMON * 9).encode())
    completion.prompt_tokens, completion.cached_tokens = 65, cached
    completion.add_counts(3, 6, (1, 0, 0, 2), drafted=drafted)
    asked = Request("canary", "completions", Prompt("a", 0, "", 9, answer=COMMON * 9))
    assert figures_of(asked, completion).get("allowed_steps") == allowed


def test_a_few_misses_that_a_fresh_cache_cures_name_their_type_however_small_the_loss():
    records = list(traffic({200, 240, 290}, fresh_steps=12))
    [finding] = judged(records).findings
    assert (finding.signal, finding.prompt_type, finding.cache_damaged) == (
        "acceptance_length",
        "type-0",
        True,
    )
    assert (finding.baseline, finding.current) == (39 / 12, 39 / 13)
    assert judged(records, piece=7) == judged(records)


def test_two_such_misses_suffice_only_early_in_a_soak():
    assert len(judged(traffic({200, 460}, fresh_steps=12)).findings) == 1
    assert judged(traffic({1200, 1460}, count=1500, fresh_steps=12)).findings == []
    assert judged(traffic({200}, fresh_steps=12)).findings == []


def test_a_sentinels_miss_counts_too_among_all_the_sentinels():
    def sentinels(misses):
        for record in traffic(misses, count=200, fresh_steps=12):
            role = Role.SENTINEL if record.role is Role.TRAFFIC else record.role
            yield replace(
                record,
                role=role,
                prompt_type=f"type-{record.prompt_id // 4}",
                prompt_id=record.prompt_id % 4,
                sweep=0,
            )

    assert judged(sentinels({100})).findings == []
    assert [finding.prompt_type for finding in judged(sentinels({100, 160})).findings] == [
        "type-25",
        "type-40",
    ]


def test_rare_misses_that_repeat_on_a_fresh_cache_are_the_models_own():
    verdict = judged(traffic({200, 240, 290}, fresh_steps=13))
    assert verdict.findings == []
    assert "judged 600 requests, and 3 missed" in details(verdict)


def test_misses_above_the_models_rate_are_a_finding_even_so():
    [finding] = judged(traffic(range(201, 600, 30), fresh_steps=13)).findings
    assert (finding.prompt_type, finding.cache_damaged) == ("type-1", None)


def test_one_hard_record_is_one_miss_however_often_it_is_recited():
    assert judged(traffic(range(201, 600, 30), fresh_steps=12, recited_records="r1")).findings == []


def test_one_step_is_excused_where_requests_were_preempted():
    scrapes = [Scrape(observed_at=START - 2 + count, preemptions=count) for count in range(2)]
    verdict = judged([*scrapes, *traffic(range(201, 600, 30))])
    assert verdict.findings == []
    assert "one step excused" in details(verdict)


def test_coverage_says_where_it_did_not_apply():
    rng = Random(0)
    other = judged(request(number, rng.randint(11, 15)) for number in range(600))
    assert other.findings == []
    assert "did not apply: the drafter is not the canary's" in details(other)
    estimated = judged(request(number, allowed_steps=None, counts_estimated=True) for number in range(600))
    assert "did not apply: the counts are estimated" in details(estimated)
