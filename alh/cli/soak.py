"""`alh soak`."""

from alh.cli.option_groups import JsonFlag, takes
from alh.cli.output import finish
from alh.cli.soak_options import read_soak_options
from alh.soak.options import SoakOptions


@takes("options", read_soak_options)
def soak(options: SoakOptions, as_json: JsonFlag = False) -> None:
    """Replay skewed traffic at a server, and alert when acceptance length or cache hits slide."""
    from alh.report.live import LiveDisplay
    from alh.soak.run import soak

    finish(soak(options, LiveDisplay()).verdict, as_json)
