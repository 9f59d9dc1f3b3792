"""Soaks each arm in turn, in a folder of its own."""

import re
from dataclasses import replace
from pathlib import Path

import msgspec

from alh.errors import NotReadyError, StartInterruptedError, UsageError
from alh.experiments.ablate.arms import Arm, read_arms, usual_arms
from alh.experiments.ablate.result import Ablation, ArmResult, conclude, cures
from alh.model.verdict import Outcome
from alh.report.live import LiveDisplay
from alh.soak.options import SoakOptions
from alh.soak.run import soak
from alh.store.run import claim_folder

RESULT_NAME = "ablation.json"


def ablate(options: SoakOptions, arms_file: Path | None, display: LiveDisplay) -> Ablation:
    if not options.target.launches:
        raise UsageError("ablate launches an engine for each arm, so it takes --engine, not --url")
    arms, notes = (read_arms(arms_file), []) if arms_file else usual_arms(options.target)
    # All are checked before the first starts, since each may take hours.
    soaks = [_options_for(arm, number, options) for number, arm in enumerate(arms, 1)]
    results: list[ArmResult] = []
    with claim_folder(options.out):
        if any(options.out.iterdir()):
            raise UsageError(f"{options.out} is not empty; choose another --out")
        for arm, arm_options in zip(arms, soaks, strict=True):
            display.phase(f"arm {len(results) + 1} of {len(arms)}: {arm.name}")
            result, interrupted = _try_arm(arm, arm_options, display, results[0] if results else None)
            results.append(result)
            if interrupted:
                notes.append(f"Interrupted in arm {len(results)} of {len(arms)}.")
                break
        ablation = conclude(results, notes)
        (options.out / RESULT_NAME).write_bytes(msgspec.json.encode(ablation))
    return ablation


def _options_for(arm: Arm, number: int, options: SoakOptions) -> SoakOptions:
    try:
        target = arm.applied_to(options.target)
    except UsageError as error:
        raise UsageError(f"arm `{arm.name}`: {error}") from None
    slug = re.sub(r"[^a-z0-9.]+", "-", arm.name.lower()).strip("-.")
    return replace(options, target=target, out=options.out / f"{number}-{slug}")


def _try_arm(
    arm: Arm, options: SoakOptions, display: LiveDisplay, reference: ArmResult | None
) -> tuple[ArmResult, bool]:
    """The result, and whether the user interrupted. Only the reference's failure to start ends the ablation."""
    run = str(options.out)
    try:
        soaked = soak(options, display)
    except (UsageError, NotReadyError) as error:
        if reference is None:
            raise
        display.notice(reason := f"It could not run: {str(error).splitlines()[0]}")
        result = ArmResult(name=arm.name, verdict=Outcome.INCONCLUSIVE, summary=reason, run=run)
        return result, isinstance(error, StartInterruptedError)
    verdict = soaked.verdict
    result = ArmResult(
        name=arm.name,
        verdict=verdict.verdict,
        summary=verdict.summary,
        run=run,
        requests=verdict.requests.ok,
        patches=soaked.info.patches,
        findings=verdict.findings,
        coverage=verdict.coverage,
    )
    if reference and cures(reference, result):
        # With no patch to apply the arm only repeated the first, and must not take the credit.
        repeated = arm.patches and result.patches == reference.patches and not (arm.vllm or arm.engine_args)
        cause = "chance, since this release took no further patch" if repeated else arm.points_to or arm.name
        result = msgspec.structs.replace(result, points_to=cause)
    return result, soaked.interrupted
