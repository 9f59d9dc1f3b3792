"""Gives each arm a trial, and compares it with the first."""

from dataclasses import replace
from pathlib import Path

import msgspec

from alh.errors import UsageError
from alh.experiments.ablate.arms import Arm, read_arms, usual_arms
from alh.experiments.ablate.result import Ablation, ArmResult, conclude, cures
from alh.experiments.trial import Trial, claim_empty_folder, run_trial
from alh.model.verdict import Outcome
from alh.report.live import LiveDisplay
from alh.soak.options import SoakOptions

RESULT_NAME = "ablation.json"


def ablate(options: SoakOptions, arms_file: Path | None, display: LiveDisplay) -> Ablation:
    if not options.target.launches:
        raise UsageError("ablate launches an engine for each arm, so it takes --engine, not --url")
    arms, notes = (read_arms(arms_file), []) if arms_file else usual_arms(options.target)
    # All are checked before the first starts, since each may take hours.
    soaks = [_options_for(arm, options) for arm in arms]
    results: list[ArmResult] = []
    with claim_empty_folder(options.out):
        for number, (arm, arm_options) in enumerate(zip(arms, soaks, strict=True), 1):
            display.phase(f"arm {number} of {len(arms)}: {arm.name}")
            trial = run_trial(number, arm.name, arm_options, display)
            results.append(_result(arm, trial, results[0] if results else None))
            if trial.interrupted:
                notes.append(f"Interrupted in arm {number} of {len(arms)}.")
                break
        ablation = conclude(results, notes)
        (options.out / RESULT_NAME).write_bytes(msgspec.json.encode(ablation))
    return ablation


def _options_for(arm: Arm, options: SoakOptions) -> SoakOptions:
    try:
        return replace(options, target=arm.applied_to(options.target))
    except UsageError as error:
        raise UsageError(f"arm `{arm.name}`: {error}") from None


def _result(arm: Arm, trial: Trial, reference: ArmResult | None) -> ArmResult:
    run, verdict = str(trial.folder), trial.verdict
    if verdict is None:
        return ArmResult(name=arm.name, verdict=Outcome.INCONCLUSIVE, summary=trial.summary, run=run)
    result = ArmResult(
        name=arm.name,
        verdict=verdict.verdict,
        summary=trial.summary,
        run=run,
        requests=verdict.requests.ok,
        patches=trial.patches,
        findings=verdict.findings,
        coverage=verdict.coverage,
        performance=verdict.performance,
    )
    if reference and cures(reference, result):
        # With no patch to apply the arm only repeated the first, and must not take the credit.
        repeated = arm.patches and result.patches == reference.patches and not (arm.vllm or arm.engine_args)
        cause = "chance, since this release took no further patch" if repeated else arm.points_to or arm.name
        result = msgspec.structs.replace(result, points_to=cause)
    return result
