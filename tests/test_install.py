"""An installed alh has all that it needs: workloads, weights, templates and the plugin."""

import json
import os
import subprocess
import sys
import sysconfig
import venv
from importlib import metadata
from pathlib import Path
from zipfile import ZipFile

import pytest
from packaging.requirements import Requirement

from alh.errors import ENGINE_LIBRARIES

ROOT = Path(__file__).parents[1]
SMALL = ROOT / "tests/soak/small.yaml"
MAX_LIGHT_MB = 750

pytestmark = pytest.mark.slow


def pip(*arguments):
    subprocess.run([sys.executable, "-m", "pip", "--quiet", *arguments], check=True)


def built(project, folder):
    pip("wheel", "--no-deps", "--wheel-dir", folder, project)
    [wheel] = folder.glob("alh-*.whl")
    return wheel


class Install:
    """alh alone in a new virtual environment, run from outside the checkout."""

    def __init__(self, requirement, folder):
        self.folder, self.home = folder, folder / "venv"
        venv.create(self.home)
        pip("--python", self.home / "bin/python", "install", "--no-deps", requirement)
        self.site = Path(sysconfig.get_path("purelib", vars={"base": self.home}))

    def run(self, program, *arguments):
        environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
        argv = [self.home / "bin" / program, *arguments]
        return subprocess.run(argv, cwd=self.folder, env=environment, capture_output=True, text=True)

    def alh(self, *arguments):
        done = self.run("alh", *arguments, "--json")
        assert done.stdout, done.stderr
        return json.loads(done.stdout)


def all_needed_by(distribution):
    """The distributions in this environment that pip would install for it."""
    found, waiting = {}, [(distribution, "")]
    while waiting:
        parent, extra = waiting.pop()
        for needed in map(Requirement, parent.requires or ()):
            if not needed.marker or needed.marker.evaluate({"extra": extra}):
                child = metadata.distribution(needed.name)
                waiting += [(child, e) for e in needed.extras or ([] if child.name in found else [""])]
                found[child.name] = child
    return found.values()


@pytest.fixture(scope="module")
def full_wheel(tmp_path_factory):
    return built(ROOT, tmp_path_factory.mktemp("full"))


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_install_soaks_from_another_folder(tmp_path, source, request):
    requirement = request.getfixturevalue("full_wheel") if source == "wheel" else f"git+{ROOT.as_uri()}"
    install = Install(requirement, tmp_path)
    # Borrows the dependencies, but not this checkout: a folder named in a .pth file has its own ignored.
    (install.site / "dependencies.pth").write_text(sysconfig.get_path("purelib"))

    # Warming up all the types of a shipped workload would take a minute.
    assert len(install.alh("workload", "canary")["types"]) > 50
    verdict = install.alh("soak", "--workload", SMALL, "--duration", "3s", "--out", "run")
    assert (verdict["findings"], verdict["requests"]["failed"]) == ([], 0)
    assert verdict["types"]["type-00"]["acceptance_length"] > 2
    assert (tmp_path / "run/report.html").exists()


def test_the_light_install_does_all_but_run_the_engine(tmp_path, full_wheel, engine_url):
    wheel = built(ROOT / "deploy/light", tmp_path)
    with ZipFile(wheel) as light, ZipFile(full_wheel) as full:
        assert sorted(light.namelist()) == sorted(full.namelist())
    install = Install(wheel, tmp_path)
    [installed] = metadata.distributions(path=[str(install.site)])
    # Links to just what it declares stand in for a download.
    borrowed = [file for needed in all_needed_by(installed) for file in needed.files]
    for name in {file.parts[0] for file in borrowed} - {"..", "__pycache__"}:
        (install.site / name).symlink_to(Path(sysconfig.get_path("purelib"), name))
    files = [file.locate() for file in (*installed.files, *borrowed)]
    assert sum(file.stat().st_size for file in files if file.exists()) < MAX_LIGHT_MB * 1e6

    verdict = install.alh(
        "soak", "--url", engine_url, "--workload", SMALL, "--duration", "2s", "--out", "run"
    )
    assert (verdict["findings"], verdict["requests"]["failed"]) == ([], 0)
    assert verdict["types"]["type-00"]["acceptance_length"] > 2
    assert install.alh("analyze", "run", "--html", "report.html")["requests"] == verdict["requests"]
    assert install.alh("probe", "--url", engine_url, "--check", "drafts")["verdict"] == "pass"
    watched = install.alh("watch", "--url", engine_url, "--interval", "1s", "--duration", "1s")
    assert watched["findings"] == []
    assert watched["started_at"]

    for command in ("serve", "soak", "ablate"):
        done = install.run("alh", command)
        assert done.returncode == 2
        assert f"`pip install {' '.join(ENGINE_LIBRARIES)}`" in done.stderr
    for module in ("alh.canary.train", "alh.canary.training.score"):
        done = install.run("python", "-m", module)
        assert done.returncode == 2
        assert "`pip install torch safetensors`" in done.stderr
