"""Sentinels on a server whose batches round differently."""

import json
from collections import defaultdict
from pathlib import Path
from random import Random

import pytest
from msgspec.structs import replace

from alh.analysis.detector import Detector
from alh.analysis.sentinels.readings import Answer, Reading, compare
from alh.model.batch import Batch
from alh.model.policy import Policy
from alh.model.records import Event, EventKind, RequestRecord, Role, Scrape
from alh.model.token_trace import Token, TokenTrace
from benchmarks.gpu_noise import EPOCH, NAMES, ROUND_S, Damage, Gpu, Soak

RECORDED = Path(__file__).parents[3] / "shared/gpu/noise.jsonl"


def found(verdict):
    return {(finding.signal, finding.prompt_type, finding.cache_damaged) for finding in verdict.findings}


@pytest.mark.parametrize("gpu", [Gpu(13), Gpu(1, scale=5), Gpu(2, gives_logprobs=False)], ids=str)
def test_rounding_passes_with_a_sharp_bound_and_the_text_checked(gpu):
    verdict = Soak(gpu.answer).run()
    [output] = [entry for entry in verdict.coverage if entry.signal == "output"]
    assert (verdict.verdict, output.state) == ("pass", "checked")
    assert ("no logprobs" in output.detail) != gpu.gives_logprobs
    assert verdict.ruled_out_loss <= 0.03


@pytest.mark.parametrize(
    ("damage", "signal"),
    [
        (Damage(types=1, swapped_share=0.03), "output"),
        (Damage(types=1, logprob_nats=0.2), "output"),
        (Damage(types=1, draft_share=0.03), "acceptance_length"),
    ],
    ids=str,
)
def test_damage_shows_through_it_and_is_put_down_to_the_cache(damage, signal):
    assert found(Soak(Gpu(0, damage=damage).answer).run()) == {(signal, "type-0", True)}


def test_damage_to_every_type_is_not_learned_as_noise():
    findings = Soak(Gpu(0, damage=Damage(swapped_share=0.03)).answer).run().findings
    assert {(finding.signal, finding.prompt_type) for finding in findings} == {
        ("output", f"type-{kind}") for kind in range(5)
    }


def test_acceptance_length_up_to_the_fork_shows_a_loss_at_its_true_size():
    def reading(gpu, is_loaded):
        records = (RequestRecord(timestamp=0, **gpu.answer(0, at, is_loaded, is_loaded)) for at in range(400))
        return [Reading(0, 0, 1, dict(enumerate(map(Answer.of, records))))]

    def loss(swapped_share, draft_share):
        gpu = Gpu(0, scale=0, damage=Damage(swapped_share=swapped_share, draft_share=draft_share))
        return compare(reading(gpu, False), reading(gpu, True)).loss

    assert loss(0.03, 0) == 0
    assert loss(0.03, 0.05) == pytest.approx(loss(0, 0.05), rel=0.15)


def watch(gpu, rounds, is_day, is_damaged=lambda number: False, change=lambda record: record):
    """With sentinels of two types, a round a minute."""
    records = [Event(observed_at=EPOCH, kind=EventKind.TRAFFIC_STARTED)]
    for turn, number in enumerate([0, 0, 0, *range(1, rounds)]):
        now = EPOCH + 60 * turn + 1
        records.append(Scrape(observed_at=now, running=20 if is_day(number) else 1))
        for at in range(24):
            kind, prompt = divmod(at, 12)
            fields = gpu.answer(kind, prompt, is_day(number), is_damaged(number))
            ids = {"role": Role.SENTINEL, "prompt_type": f"type-{kind}", "prompt_id": prompt, "sweep": number}
            records.append(change(RequestRecord(timestamp=now + 1 + at, **ids, **fields)))
    detector = Detector(Policy(resolve_alerts=True))
    detector.feed(Batch.of(records))
    return detector.verdict()


@pytest.mark.parametrize("gives_logprobs", [True, False])
def test_a_watch_that_starts_at_night_does_not_page_at_dawn(gives_logprobs):
    assert not watch(Gpu(0, scale=8, gives_logprobs=gives_logprobs), 40, lambda number: number > 25).findings


def test_a_watch_pages_on_wrong_text_by_day_and_resolves_when_it_is_over():
    gpu = Gpu(0, damage=Damage(types=1, swapped_share=0.03))
    [finding] = watch(gpu, 20, lambda number: number > 5, lambda number: 10 < number < 16).findings
    assert (finding.signal, finding.prompt_type, finding.resolved_at_s is None) == ("output", "type-0", False)


def test_a_baseline_that_was_taken_without_logprobs_gains_them():
    def as_before(record):
        return record if record.sweep else replace(record, token_trace=None)

    gpu = Gpu(0, damage=Damage(types=1, swapped_share=0.03))
    [finding] = watch(gpu, 16, lambda _: False, lambda number: number > 10, as_before).findings
    assert "wide margin" in finding.message


@pytest.mark.skipif(not RECORDED.exists(), reason="needs the answers that were recorded on a GPU")
@pytest.mark.parametrize("seed", range(2))
def test_answers_that_were_recorded_on_a_gpu_pass(seed):
    rng, recorded = Random(seed), defaultdict(list)
    for row in map(json.loads, RECORDED.read_text().splitlines()):
        tokens = list(map(Token, map(str, row["tokens"]), row["logprobs"], row["margins"]))
        trace = TokenTrace.of("", tokens, [1, *(accepted + 1 for accepted in row["accepted"])])
        recorded[row["type"], row["prompt"], bool(row["others"])].append(
            {
                "text_crc": hash(tuple(row["tokens"])) % 2**32,
                "token_trace": trace.pack(),
                "spec_steps": len(row["accepted"]),
                "accepted_tokens": sum(row["accepted"]),
            }
        )
    verdict = Soak(lambda kind, prompt, is_loaded, _: rng.choice(recorded[kind, prompt, is_loaded]), 4).run()
    assert (verdict.verdict, verdict.ruled_out_loss <= 0.03) == ("pass", True)


@pytest.mark.parametrize(("times", "is_hot"), [(1.2, False), (3, True)])
def test_a_soaks_hot_types_are_its_workloads_and_any_that_is_far_busier(times, is_hot):
    class WithColdTraffic(Soak):
        def _traffic(self):
            super()._traffic()
            for _ in range(round(times * ROUND_S)):
                self._add("cold", spec_steps=11, accepted_tokens=28)

    coverage = WithColdTraffic(Gpu(13).answer).run().coverage
    covered = {entry.prompt_type for entry in coverage if entry.signal == "acceptance_length"}
    assert covered == {*NAMES, *["cold"] * is_hot}


@pytest.mark.parametrize("is_new_text", [False, True])
def test_a_loop_is_new_only_if_its_text_is_though_the_baseline_has_no_flag(is_new_text):
    def looping(record):
        is_later = record.sweep > 2
        crc = record.prompt_id + 100 * (is_later and is_new_text)
        return replace(record, text_crc=crc, token_trace=None, is_degenerate=is_later or None)

    verdict = watch(Gpu(0, scale=0), 8, lambda _: False, change=looping)
    assert any("into a loop" in finding.message for finding in verdict.findings) == is_new_text
