"""An installed alh has all that it needs: workloads, weights, templates and the plugin."""

import json
import os
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


def pip(*arguments):
    subprocess.run([sys.executable, "-m", "pip", "--quiet", *arguments], check=True)


@pytest.mark.slow
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_install_soaks_from_another_folder(tmp_path, source):
    requirement = f"git+{ROOT.as_uri()}"
    if source == "wheel":
        pip("wheel", "--no-deps", "--wheel-dir", tmp_path, ROOT)
        [requirement] = tmp_path.glob("alh-*.whl")
    home = tmp_path / "venv"
    venv.create(home)
    pip("--python", home / "bin/python", "install", "--no-deps", requirement)
    # Borrows the dependencies, but not this checkout: a folder named in a .pth file has its own ignored.
    site = Path(sysconfig.get_path("purelib", vars={"base": home}))
    (site / "dependencies.pth").write_text(sysconfig.get_path("purelib"))

    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}

    def installed_alh(*arguments):
        argv = [home / "bin/alh", *arguments, "--json"]
        done = subprocess.run(argv, cwd=tmp_path, env=environment, stdout=subprocess.PIPE, check=False)
        return json.loads(done.stdout)

    # Warming up all the types of a shipped workload would take a minute.
    assert len(installed_alh("workload", "canary")["types"]) > 50
    small = ROOT / "tests/soak/small.yaml"
    verdict = installed_alh("soak", "--workload", small, "--duration", "3s", "--out", "run")
    assert (verdict["findings"], verdict["requests"]["failed"]) == ([], 0)
    assert verdict["types"]["type-00"]["acceptance_length"] > 2
    assert (tmp_path / "run/report.html").exists()
