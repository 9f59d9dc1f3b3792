"""Programs from outside Python. A test that needs a missing one is skipped, except in CI, where it fails."""

import json
import os
import shutil
import subprocess
import urllib.request
from contextlib import contextmanager
from pathlib import Path
from urllib.parse import urlencode

import pytest
import yaml

from alh.launch.command import free_port
from tests.waiting import wait_until

_CONDA = Path(__file__).parents[1] / ".venv-conda"
_OTHER_NAMES = {"alertmanager": "prometheus-alertmanager"}  # Debian's


def program(name):
    """Its path, from .venv-conda or else from PATH."""
    path = os.pathsep.join([str(_CONDA / "bin"), os.environ.get("PATH", "")])
    if found := shutil.which(name, path=path) or shutil.which(_OTHER_NAMES.get(name, name), path=path):
        return found
    reason = f"{name} is not installed; .ci/run shows how to get it"
    if os.environ.get("CI") == "true":
        pytest.fail(reason)
    pytest.skip(reason)


def get_json(url, **parameters):
    with urllib.request.urlopen(f"{url}?{urlencode(parameters)}", timeout=30) as response:
        return json.load(response)


def query(url, expression, **parameters):
    """The series of an instant query to Prometheus, as (labels, value)."""
    result = get_json(f"{url}/api/v1/query", query=expression, **parameters)["data"]["result"]
    return [(series["metric"], float(series["value"][1])) for series in result]


def scrape_job(name, *addresses):
    return {"job_name": name, "static_configs": [{"targets": list(addresses)}]}


@contextmanager
def prometheus(folder, config=None, *flags):
    """The URL of a Prometheus with this configuration, which by default scrapes and evaluates each second.

    Its data is in `folder / "data"`, where `promtool tsdb create-blocks-from` can put a history first.
    """
    config = {"global": {"scrape_interval": "1s", "evaluation_interval": "1s"}, **(config or {})}
    with _serving("prometheus", folder, config, f"--storage.tsdb.path={folder / 'data'}", *flags) as url:
        yield url


@contextmanager
def alertmanager(folder, config=None):
    """The URL of an Alertmanager, which by default tells no one."""
    config = config or {"route": {"receiver": "nobody"}, "receivers": [{"name": "nobody"}]}
    flags = f"--storage.path={folder / 'data'}", "--cluster.listen-address="
    with _serving("alertmanager", folder, config, *flags) as url:
        yield url


@contextmanager
def _serving(name, folder, config, *flags):
    folder.mkdir(parents=True, exist_ok=True)
    config_path, log_path = folder / f"{name}.yml", folder / f"{name}.log"
    config_path.write_text(yaml.safe_dump(config))
    address = f"127.0.0.1:{free_port()}"
    argv = [program(name), f"--config.file={config_path}", f"--web.listen-address={address}", *flags]

    def is_ready():
        assert process.poll() is None, log_path.read_text()
        try:
            urllib.request.urlopen(f"http://{address}/-/ready", timeout=5).close()
        except OSError:
            return False
        return True

    with log_path.open("w") as log, subprocess.Popen(argv, stdout=log, stderr=log) as process:
        try:
            wait_until(is_ready)
            yield f"http://{address}"
        finally:
            process.kill()
