"""The `alh` command: a file per subcommand, and one place where failures become exit codes."""

import io
import signal
import sys
import traceback
from typing import Annotated

import typer

from alh import __version__
from alh.cli import (
    ablate,
    analyze,
    bisect,
    compare,
    export,
    fuzz,
    grafana,
    probe,
    serve,
    soak,
    sweep,
    watch,
    workload,
)
from alh.cli.output import EXIT_INCONCLUSIVE, EXIT_USAGE
from alh.errors import NotReadyError, UsageError
from alh.server.open_files import allow_many_connections


def _print_version(asked: bool) -> None:
    if asked:
        print(f"alh {__version__}")
        raise typer.Exit


def _root(
    _: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """Is this LLM server getting worse while it runs, for which prompts, and why?

    Example: alh probe --url http://127.0.0.1:8000    # is it well now?

    Example: alh analyze requests.csv                 # did it get worse?

    Example: alh soak --url http://127.0.0.1:8000     # gate a build

    Example: alh watch --url http://127.0.0.1:8000    # monitor it

    Exit 0 is a pass, 1 a regression, 2 wrong usage, and 3 too little evidence.
    """


def commands() -> typer.Typer:
    app = typer.Typer(callback=_root, no_args_is_help=True, pretty_exceptions_enable=False)
    for command in (
        soak.soak,
        probe.probe,
        watch.watch,
        fuzz.fuzz,
        ablate.ablate,
        sweep.sweep,
        compare.compare,
        bisect.bisect,
        analyze.analyze,
        export.export,
        workload.workload,
    ):
        app.command()(command)
    app.command(cls=serve.PlainHelp)(serve.serve)
    app.add_typer(grafana.commands())
    return app


def main() -> None:
    allow_many_connections()
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A type's name that the terminal cannot show must not turn a pass into a crash.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        commands()(prog_name="alh")
    # Python, typer and rich all end a failure with exit 1, which here would say that the server regressed.
    except SystemExit as stop:
        if isinstance(stop.__context__, BrokenPipeError):
            sys.exit(128 + signal.SIGPIPE)
        raise
    except (UsageError, NotReadyError, OSError) as error:
        print(f"alh: {error}", file=sys.stderr)
        sys.exit(EXIT_INCONCLUSIVE if isinstance(error, NotReadyError) else EXIT_USAGE)
    except Exception:
        traceback.print_exc()
        sys.exit(EXIT_INCONCLUSIVE)
