"""The options that `sweep` and `compare` share."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, TypeVar

from typer import Option

from alh.cli.option_groups import option
from alh.cli.shared_options import SloOption
from alh.durations import parse_duration
from alh.errors import UsageError
from alh.launch.target import Target
from alh.run.folder import new_run_folder
from alh.soak.options import SoakOptions

_Number = TypeVar("_Number", int, float)
_LOAD = "Load"


@dataclass(frozen=True)
class LoadOptions:
    rates: list[float]
    clients: list[int]
    duration: str | None
    workload: str | None
    seed: int | None
    slos: tuple[str, ...]
    out: Path | None

    def for_target(self, target: Target, usual_duration_s: float) -> SoakOptions:
        from alh.experiments.bench import seed_for

        return SoakOptions(
            target=target,
            duration_s=usual_duration_s if self.duration is None else parse_duration(self.duration),
            workload=self.workload,
            seed=seed_for(target, self.seed),
            slos=self.slos,
            out=self.out or new_run_folder(),
        )


def numbers(flag: str, text: str | None, kind: Callable[[str], _Number]) -> list[_Number]:
    try:
        return [] if text is None else [kind(part) for part in text.split(",")]
    except ValueError:
        what = "whole numbers" if kind is int else "numbers"
        raise UsageError(f"{flag} takes {what} with commas between, like 2,4,8; not {text!r}") from None


def read_load_options(
    *,
    rates: Annotated[
        str | None,
        Option(
            "--rates",
            "--rate",
            metavar="RPS,...",
            help="Open loops at these mean rates.",
            rich_help_panel=_LOAD,
        ),
    ] = None,
    clients: Annotated[str | None, option(_LOAD, "--clients N,...", "Closed loops with no pause.")] = None,
    duration: Annotated[
        str | None, option(_LOAD, "--duration TIME", "The least traffic at each load.")
    ] = None,
    workload: Annotated[
        str | None, option(_LOAD, "--workload NAME|FILE", "Default: canary for the canary, else skewed-30k.")
    ] = None,
    seed: Annotated[
        int | None,
        option(
            _LOAD, "--seed N", "Fixes every prompt and arrival time. Default: 0, or a new one with --url."
        ),
    ] = None,
    slos: SloOption = None,
    out: Annotated[Path | None, option("Result", "--out DIR", "Default: a new folder under runs/.")] = None,
) -> LoadOptions:
    loads = numbers("--rates", rates, float), numbers("--clients", clients, int)
    return LoadOptions(*loads, duration, workload, seed, tuple(slos or ()), out)
