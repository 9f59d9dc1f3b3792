"""`alh export`."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from alh.cli.shared_options import ColumnOption
from alh.model.records import Role


def export(
    run: Annotated[Path, typer.Argument(metavar="RUN", help="A run folder, or a request log to convert.")],
    output: Annotated[
        Path,
        typer.Option(
            "--output", "-o", metavar="FILE", help="Ends in .csv, .jsonl or .parquet; add .gz to zip it."
        ),
    ],
    all_roles: Annotated[
        bool,
        typer.Option(
            "--all-roles",
            help="Add sentinels and all else that is not traffic, marked in `alh_role`.",
        ),
    ] = False,
    columns: ColumnOption = None,
) -> None:
    """Write a run's requests as a request log, a row for each.

    Example: alh export runs/nightly -o requests.csv
    """
    from alh.run.export import export_log

    roles = export_log(run, output, all_roles, columns or ())
    written = roles.total() if all_roles else roles[Role.TRAFFIC]
    print(f"Wrote {written:,} requests to {output}.", file=sys.stderr)
    if all_roles:
        return
    if unsent := roles[Role.UNSENT]:
        print(
            f"Left out {unsent:,} that were due and never sent. Without them the log can pass where the run "
            "did not; --all-roles keeps them.",
            file=sys.stderr,
        )
    if others := roles.total() - written - unsent:
        print(
            f"Left out {others:,} that were not traffic. Alerts that rest on sentinels need --all-roles.",
            file=sys.stderr,
        )
