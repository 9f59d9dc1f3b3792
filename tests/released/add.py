"""Records this version as a release: its interface, its workloads, and a short soak with its exported log."""

import shutil
from pathlib import Path
from tempfile import TemporaryDirectory

from alh import __version__, api
from alh.launch.target import Target
from alh.run.export import export_log
from tests.conftest import launched
from tests.released.interface import ROOT, interface

SMALL = "tests/soak/small.yaml"

if __name__ == "__main__":
    folder = Path(__file__).with_name(__version__)
    folder.mkdir()
    (folder / "interface.txt").write_text("".join(f"{line}\n" for line in sorted(interface())))
    shutil.copytree(ROOT / "workloads", folder / "workloads")
    shutil.copy(SMALL, folder / "workloads/stored.yaml")
    (folder / "run").mkdir()
    # Attached, since a launched engine's command would put local paths in the run.
    with TemporaryDirectory() as run, launched(Target(), Path(run)) as url:
        api.soak(url=url, out=run, duration_s=12, rate=10, workload=SMALL)
        for name in ("run.sqlite", "verdict.json"):
            shutil.copy(Path(run, name), folder / "run")
    export_log(folder / "run", folder / "requests.csv", all_roles=True)
