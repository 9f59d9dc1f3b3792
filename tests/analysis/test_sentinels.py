import pytest
from msgspec.structs import replace

from alh.model.policy import Policy
from alh.model.records import REFUSED, Role
from tests.analysis.soaks import DamagedCache, Server, Soak, found, verdict_of

AL = "acceptance_length"
DAMAGED = {(AL, f"type-0{kind}", "drift") for kind in range(3)}


class Gpu(Server):
    """Exact when quiet. Under load the text often takes another path, and a draft flips now and then."""

    def steps(self, kind, prompt, role):
        self.diverged = self.loaded and self.rng.random() < 0.3
        flip = self.rng.choice((-1, 0, 0, 1)) * self.loaded
        return self.rng.randint(8, 17) if self.diverged else super().steps(kind, prompt, role) + flip

    def text(self, kind, prompt):
        return str(self.rng.random()) if self.diverged else super().text(kind, prompt)


def test_a_healthy_soak_passes_and_says_what_it_ruled_out():
    soak = Soak(Server())
    assert soak.verdict.verdict == "pass"
    assert 0.02 <= soak.verdict.ruled_out_loss < 0.04
    assert f"{soak.verdict.ruled_out_loss:.1%} loss" in soak.verdict.summary
    assert soak.verdict.requests.sent == 900
    assert not any(getattr(r, "role", None) is Role.TWIN and r.sweep for r in soak.records)


def test_a_damaged_cache_is_named_type_by_type_and_confirmed_by_twins():
    soak = Soak(DamagedCache(), seconds=180)
    assert found(soak.verdict) == DAMAGED
    assert soak.alerts == soak.verdict.findings
    for f in soak.alerts:
        assert f.cache_damaged and f.fresh_twin == pytest.approx(f.baseline)
        assert (
            f"{f.baseline:.2f} to {f.current:.2f}; a fresh cache gives {f.baseline:.2f}, so the cached"
            in f.message
        )
    assert soak.detector.wants_twins() == []
    summary = soak.verdict.types["type-00"]
    assert summary.sentinel_current < 0.93 * summary.sentinel_baseline


def test_a_fall_alerts_even_if_no_twin_ever_comes():
    soak = Soak(DamagedCache(), seconds=180, sends_twins=False)
    assert found(soak.verdict) == DAMAGED
    assert {f.cache_damaged for f in soak.verdict.findings} == {None}
    assert soak.detector.wants_twins() == ["type-00", "type-01", "type-02"]


def test_damage_that_only_the_closing_sweep_sees_counts():
    class Late(Server):
        def steps(self, kind, prompt, role):
            return super().steps(kind, prompt, role) + (
                self.progress == 1 and kind == 2 and role is Role.SENTINEL
            )

    assert {f.prompt_type for f in Soak(Late()).verdict.findings} == {"type-02"}


def test_a_loss_that_twins_share_is_not_blamed_on_the_cache():
    class Worn(Server):
        def steps(self, kind, prompt, role):
            return super().steps(kind, prompt, role) + round(2 * self.progress)

    findings = Soak(Worn()).verdict.findings
    assert len(findings) == 5
    assert {f.cache_damaged for f in findings} == {False}


@pytest.mark.parametrize("sends_twins", [True, False])
def test_sentinels_that_dip_only_under_load_raise_nothing(sends_twins):
    class Crowded(Server):
        def steps(self, kind, prompt, role):
            return super().steps(kind, prompt, role) + self.loaded

    assert Soak(Crowded(), sends_twins=sends_twins).verdict.verdict == "pass"


@pytest.mark.parametrize("seed", range(4))
def test_a_server_that_does_not_repeat_itself_passes_with_a_wider_bound(seed):
    verdict = Soak(Gpu(seed)).verdict
    assert verdict.verdict == "pass"
    assert verdict.ruled_out_loss > Soak(Server()).verdict.ruled_out_loss + 0.01
    assert any("does not repeat" in note for note in verdict.notes)


def test_damage_shows_through_the_noise_of_a_gpu():
    class DamagedGpu(Gpu):
        def steps(self, kind, prompt, role):
            return super().steps(kind, prompt, role) + round(3 * self.progress) * (
                kind == 1 and role is Role.SENTINEL
            )

    assert found(Soak(DamagedGpu()).verdict) == {(AL, "type-01", "drift")}


def test_sentinels_that_lost_their_counts_are_left_out_of_both_figures():
    class Uncounted(Server):
        def steps(self, kind, prompt, role):
            return 0 if self.progress == 1 and prompt < 3 else super().steps(kind, prompt, role)

    summary = Soak(Uncounted(), seconds=15).verdict.types["type-00"]
    assert summary.sentinel_current == summary.sentinel_baseline > 1


def test_one_prompt_that_changes_for_good_is_not_a_fall():
    class Flipped(Server):
        def steps(self, kind, prompt, role):
            return super().steps(kind, prompt, role) + (
                self.progress > 0 and prompt == 0 and role is Role.SENTINEL
            )

    assert Soak(Flipped(), seconds=180).verdict.verdict == "pass"


def test_drafting_that_is_broken_on_cached_prefixes_needs_no_baseline():
    """vLLM 47930. Only the first prompt of a twin misses the cache."""

    class BrokenOnHits(Server):
        def steps(self, kind, prompt, role):
            return super().steps(kind, prompt, role) if role is Role.TWIN and prompt == 0 else 38

    first = Soak(BrokenOnHits(), seconds=15).alerts[0]
    assert (first.prompt_type, first.shape, first.cache_damaged) == ("type-00", "level", True)
    assert first.current == pytest.approx(39 / 38)


def test_text_that_starts_to_loop_alerts_although_acceptance_rises():
    """llama-cpp-turboquant 345."""

    class Looping(Server):
        def steps(self, kind, prompt, role):
            return 9 if self.progress > 0.5 else super().steps(kind, prompt, role)

        def text(self, kind, prompt):
            return "again and again" if self.progress > 0.5 else super().text(kind, prompt)

    findings = Soak(Looping()).verdict.findings
    assert {f.signal for f in findings} == {"output"}
    assert {f.prompt_type for f in findings} >= {f"type-0{kind}" for kind in range(5)}


def test_where_only_sentinels_are_followed_a_pass_says_what_they_ruled_out():
    soak = Soak(Server(), policy=Policy(sentinels_only=True, must_rule_out=0.1))
    assert (soak.verdict.verdict, soak.verdict.ruled_out_loss) == (
        "pass",
        Soak(Server()).verdict.ruled_out_loss,
    )
    traffic = [record for record in soak.records if getattr(record, "sweep", None) is None]
    assert verdict_of(traffic, Policy(sentinels_only=True, must_rule_out=0.1)).verdict == "inconclusive"


def test_a_run_that_rests_on_sentinels_which_all_failed_does_not_pass():
    records = [
        record if getattr(record, "sweep", None) is None else replace(record, error=REFUSED)
        for record in Soak(Server()).records
    ]
    assert verdict_of(records).verdict == "pass"
    assert verdict_of(records, Policy(sentinels_only=True)).verdict == "inconclusive"
