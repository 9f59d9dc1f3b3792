"""Soaks of the scripted server, and what they stored."""

import sqlite3
from contextlib import closing
from pathlib import Path

from alh.launch.target import Target
from alh.report.files import ReportFiles
from alh.run.analyze import analyze
from alh.soak.options import SoakOptions

SMALL = Path(__file__).with_name("small.yaml")


def options_for(server, folder, **changes):
    usual = {"target": Target(urls=(server.url,)), "duration_s": 1, "workload": str(SMALL), "rate": 40}
    return SoakOptions(out=folder, **(usual | changes))


def stored(folder, role="traffic", columns="prompt_id"):
    try:
        with closing(sqlite3.connect(f"file:{folder}/run.sqlite?mode=ro", uri=True)) as db:
            return sorted(
                row[0] for row in db.execute(f"SELECT {columns} FROM requests WHERE role = ?", [role])
            )
    except sqlite3.OperationalError:
        return []


def analyzed(*folders):
    return analyze(folders, None, None, ReportFiles())
