"""`alh compare`."""

from collections.abc import Callable
from functools import partial
from inspect import signature
from pathlib import Path
from typing import Annotated, Any

import typer

from alh.cli.load_options import LoadOptions, numbers, read_load_options
from alh.cli.option_groups import JsonFlag, option, takes
from alh.cli.output import exit_code, print_json
from alh.cli.shared_options import ColumnOption, read_target
from alh.errors import UsageError
from alh.launch.target import Target

_ARMS = "Arms to launch"
_Arguments = Annotated[
    list[str] | None,
    typer.Argument(
        metavar="[RUN RUN... | -- ENGINE ARGS]", help="Run folders or logs, or the flags of launched arms."
    ),
]


def _read_target_later(**values: Any) -> Callable[..., Target]:
    """The arguments are runs or an engine's flags, which only the other options tell."""
    return partial(read_target, **values)


_read_target_later.__signature__ = signature(read_target).replace(  # type: ignore[attr-defined]
    parameters=[each for each in signature(read_target).parameters.values() if each.name != "engine_args"]
)


@takes("load", read_load_options)
@takes("target_with", _read_target_later)
def compare(
    load: LoadOptions,
    target_with: Callable[..., Target],
    arguments: _Arguments = None,
    arms: Annotated[Path | None, option(_ARMS, "--arms FILE", "As for `ablate`.")] = None,
    draft_tokens: Annotated[
        str | None, option(_ARMS, "--draft-tokens K,...", "Speculation off, against these draft lengths.")
    ] = None,
    policy: Annotated[
        str | None,
        option("Result", "--policy WORKLOAD", "For stored runs, in place of the first one's policy."),
    ] = None,
    columns: ColumnOption = None,
    as_json: JsonFlag = False,
) -> None:
    """Compare stored runs, servers (a --url each) or launched arms with the first: exit 1 if one is worse.

    Example: alh compare runs/before runs/after

    Example: alh compare --draft-tokens 2,5 --clients 1,8
    """
    from alh.experiments.compare.arms import arms_of
    from alh.experiments.compare.live import ARM_S, compare_live
    from alh.experiments.compare.page import page_of
    from alh.experiments.compare.stored import compare_runs
    from alh.report.live import LiveDisplay
    from alh.report.page_files import print_page

    target = target_with(engine_args=None)
    if target.urls or arms or draft_tokens is not None:
        if policy or (
            arguments and not arguments[0].startswith("-") and target.launches in (None, "embedded", "vllm")
        ):
            raise UsageError("run folders and --policy go with none of --url, --arms and --draft-tokens")
        target = target_with(engine_args=arguments)
        servers = arms_of(target, arms, numbers("--draft-tokens", draft_tokens, int))
        result = compare_live(
            load.for_target(target, ARM_S), servers, load.rates, load.clients, LiveDisplay()
        )
    elif (
        target != Target()
        or load.rates
        or load.clients
        or load.duration
        or load.workload
        or load.seed is not None
    ):
        raise UsageError("options for a server or its load need --url twice, --arms or --draft-tokens")
    else:
        result = compare_runs(
            [Path(each) for each in arguments or ()], policy, load.slos, load.out, columns or ()
        )
    print_json(result) if as_json else print_page(page_of(result))
    raise typer.Exit(exit_code(result.verdict))
