"""Draws docs/drift.png from the runs of `make reproduce`: python -m benchmarks.drift_chart"""

from pathlib import Path

import pandas as pd
from matplotlib.figure import Figure

from alh.model.records import Role
from alh.store.run import StoredRun
from benchmarks.reproduce import HOT, SUITES

COLUMNS = ("timestamp", "role", "prompt_type", "sweep", "spec_steps", "accepted_tokens")


def hot_sweeps(folder: Path) -> pd.DataFrame:
    """Each hot type's whole sweeps of sentinels and twins, as a change from its first."""
    requests = pd.concat(
        pd.DataFrame({name: getattr(batch.requests, name) for name in COLUMNS})
        for batch in StoredRun(folder).batches()
    )
    started_at = requests[requests.role == Role.TRAFFIC].timestamp.min()
    fixed = requests[requests.role.isin([Role.SENTINEL, Role.TWIN]) & requests.prompt_type.isin(HOT)]
    sweeps = fixed.groupby(["prompt_type", "role", "sweep"], as_index=False).agg(
        at=("timestamp", "max"),
        sent=("timestamp", "size"),
        counted=("spec_steps", "count"),
        steps=("spec_steps", "sum"),
        accepted=("accepted_tokens", "sum"),
    )
    sweeps = sweeps[sweeps.sent == sweeps.counted].assign(length=1 + sweeps.accepted / sweeps.steps)
    baseline = sweeps.groupby("prompt_type").length.transform("first")
    return sweeps.assign(
        minutes=(sweeps["at"] - started_at).clip(0) / 60, change=100 * (sweeps.length / baseline - 1)
    )


def main() -> None:
    suite = SUITES["vllm"]
    figure = Figure(figsize=(10, 3.4), layout="constrained")
    panels = figure.subplots(1, len(suite.arms), sharey=True)
    for panel, arm in zip(panels, suite.arms, strict=True):
        for seed in range(suite.seeds):
            sweeps = hot_sweeps(Path(f"runs/reproduce/{arm.name}-{seed}"))
            for (_, role), series in sweeps.groupby(["prompt_type", "role"]):
                if role == Role.SENTINEL:
                    [aged] = panel.plot(
                        series.minutes, series.change, color="tab:red", alpha=0.6, linewidth=1.2
                    )
                else:
                    [fresh] = panel.plot(series.minutes, series.change, "o", color="tab:blue", markersize=3)
        panel.set(title=f"vLLM {arm.name.replace('-', ', ')}", xlabel="minutes of traffic")
        panel.spines[["top", "right"]].set_visible(False)
    panels[0].set_ylabel("change in acceptance length (%)")
    panels[-1].legend(
        [aged, fresh], ["a hot type's sentinels", "their fresh twins"], loc="lower right", frameon=False
    )
    figure.savefig("docs/drift.png", dpi=110)


if __name__ == "__main__":
    main()
