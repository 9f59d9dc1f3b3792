import json
from pathlib import Path

import pytest
from msgspec.structs import replace

from alh.analysis.coverage import not_applicable
from alh.errors import UsageError
from alh.experiments.ablate.arms import Arm, read_arms, usual_arms
from alh.experiments.ablate.result import ArmResult, conclude
from alh.launch.target import Target
from alh.model.verdict import Finding, Outcome, Shape, Signal
from tests.command import alh

SMALL = Path(__file__).parents[1] / "soak/small.yaml"


def result(name, verdict, signal=Signal.ACCEPTANCE_LENGTH, requests=1000, points_to=None):
    finding = Finding(
        signal=signal, prompt_type="a", shape=Shape.DRIFT, alerted_at_s=1, baseline=3, current=2, message=""
    )
    findings = [finding] if verdict is Outcome.REGRESSION else []
    return ArmResult(
        name=name,
        verdict=verdict,
        summary="",
        run="",
        requests=requests,
        findings=findings,
        points_to=points_to,
    )


def test_only_an_arm_that_passes_counts_as_a_cure():
    ablation = conclude(
        [
            result("as is", Outcome.REGRESSION),
            result("no cache", Outcome.PASS, requests=400, points_to="cached prefixes"),
            result("sync", Outcome.REGRESSION),
            result("crashed", Outcome.REGRESSION, Signal.ERRORS),
            result("short", Outcome.INCONCLUSIVE),
        ],
        [],
    )
    assert ablation.conclusion == (
        "`as is` regresses in acceptance_length. That stops with `no cache`, which points to: cached prefixes. "
        "It goes on with `sync`."
    )
    assert ablation.notes == [
        "`no cache` served under half as many requests as `as is`, so it had less chance to drift."
    ]


def test_an_arm_that_switches_the_signal_off_is_no_cure():
    off = replace(result("off", Outcome.PASS), coverage=[not_applicable(Signal.ACCEPTANCE_LENGTH, "None.")])
    conclusion = conclude([result("as is", Outcome.REGRESSION), off], []).conclusion
    assert conclusion.endswith("No arm stops it. With `off` there is no such signal to judge.")


def test_only_a_real_home_is_expanded():
    for given, path in (("~/a", Path.home() / "a"), ("~no such user/a", Path("~no such user/a"))):
        assert Arm(name="other", vllm=given).applied_to(Target()).vllm == path


def test_an_arm_that_could_not_be_judged_is_no_pass():
    assert (
        conclude([result("a", Outcome.PASS), result("b", Outcome.INCONCLUSIVE)], []).verdict == "inconclusive"
    )


@pytest.mark.parametrize(
    ("config", "hybrid"),
    [
        ({"layer_types": ["full_attention", "sliding_attention"]}, True),
        ({"text_config": {"mamba_d_state": 16}}, True),
        (None, True),
        ({"layer_types": ["full_attention"] * 2}, False),
        ({"sliding_window": None}, False),
    ],
)
def test_the_hybrid_arm_is_left_out_only_for_a_model_known_to_be_plain(tmp_path, config, hybrid):
    if config:
        (tmp_path / "config.json").write_text(json.dumps(config))
    arms, _ = usual_arms(Target(engine="vllm", model=str(tmp_path)))
    assert len(arms) == 5 + hybrid


def test_an_arm_can_name_another_vllm():
    target = Target(vllm=Path("old"), engine_args=("--a",))
    changed = Arm(name="new", vllm="new", engine_args=("--b", 1), patches=("auto",)).applied_to(target)
    assert (changed.vllm, changed.engine_args, changed.patches) == (
        Path("new"),
        ("--a", "--b", "1"),
        ("auto",),
    )


def test_a_misspelt_key_in_an_arm_is_named(tmp_path):
    (tmp_path / "arms.yaml").write_text("arms:\n- name: a\n  patchs: [auto]")
    with pytest.raises(UsageError, match=r"did you mean `arms\.patches`"):
        read_arms(tmp_path / "arms.yaml")


def test_each_arm_gets_a_soak_and_one_that_cannot_start_spoils_no_other(tmp_path):
    (tmp_path / "arms.yaml").write_text("""
arms:
  - {name: "../no cache", engine_args: [--no-enable-prefix-caching]}
  - {name: broken, engine_args: [--no-such-flag]}
""")
    done = alh(
        "ablate", "--arms", "arms.yaml", "--workload", SMALL, "--duration", "2s", "--out", "out", cwd=tmp_path
    )
    arms = json.loads((tmp_path / "out/ablation.json").read_text())["arms"]
    assert done.returncode == 3
    assert [(arm["run"], arm["verdict"]) for arm in arms] == [
        ("out/1-no-cache", "pass"),
        ("out/2-broken", "inconclusive"),
    ]
    assert "It could not run" in done.stdout
