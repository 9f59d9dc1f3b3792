"""`alh workload`."""

from typing import Annotated

import typer
from rich.console import Console
from rich.table import Table
from rich.text import Text

from alh.cli.option_groups import JsonFlag
from alh.cli.output import print_json
from alh.durations import format_duration, parse_duration
from alh.workload.describe import USUAL_REQUESTS, Description, Extent, describe
from alh.workload.spec import load_spec

_LISTED_TYPES = 12


def workload(
    name: Annotated[
        str,
        typer.Argument(
            metavar="NAME|FILE", help="A shipped workload, a YAML file, a trace, a dataset or a log."
        ),
    ],
    requests: Annotated[
        int | None,
        typer.Option(metavar="N", help=f"The first N. Default: a whole trace, else {USUAL_REQUESTS:,}."),
    ] = None,
    duration: Annotated[
        str | None, typer.Option(metavar="TIME", help="Those due in this time, like 90s or 1h30m.")
    ] = None,
    seed: Annotated[int, typer.Option(metavar="N", help="As for soak.")] = 0,
    as_json: JsonFlag = False,
) -> None:
    """Describe a workload before a run, and check every row of a trace.

    Example: alh workload prompts.jsonl
    """
    extent = Extent(requests, None if duration is None else parse_duration(duration))
    description = describe(load_spec(name), extent, seed)
    if as_json:
        print_json(description)
    else:
        _print_tables(description)


def _print_tables(found: Description) -> None:
    totals = Table.grid(padding=(0, 2))
    for label, value, template in (
        ("Format", found.format, "{}"),
        ("Requests", found.requests, "{:,}"),
        ("Duration", None if found.duration_s is None else format_duration(found.duration_s), "{}"),
        ("Input tokens", found.input_tokens, "{:,}"),
        ("Output tokens", found.output_tokens, "{:,}"),
        ("Ideal hit rate", found.ideal_hit_rate, "{:.2%}"),
        ("Types", len(found.types), "{:,}"),
    ):
        totals.add_row(label, "unknown" if value is None else template.format(value))
    types = Table("Type", box=None, pad_edge=False)
    types.add_column("Requests", justify="right")
    types.add_column("Share", justify="right")
    counts = [(name, each.requests) for name, each in found.types.items()]
    if rest := counts[_LISTED_TYPES:]:
        counts[_LISTED_TYPES:] = [(f"{len(rest):,} more", sum(count for _, count in rest))]
    for name, count in counts:
        types.add_row(Text(name), f"{count:,}", f"{count / found.requests:.1%}")
    Console(highlight=False).print(totals, "", types, *(Text(f"\n{note}") for note in found.notes))
