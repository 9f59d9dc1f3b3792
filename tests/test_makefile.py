"""What the gate's settings make it run. `make --dry-run` runs nothing."""

import os
import subprocess

import pytest

from tests.conftest import ROOT


def planned(*arguments):
    argv = ["make", "--dry-run", *arguments]
    return subprocess.run(argv, cwd=ROOT, env={"PATH": os.environ["PATH"]}, capture_output=True, text=True)


@pytest.mark.parametrize("target", ["nightly", "baseline"])
def test_only_the_build_that_is_named_is_installed(target):
    assert "install_vllm.py 0.32.0\n" in planned(target).stdout
    assert "install_vllm.py 0.22.1\n" in planned(target, "VLLM=.venv-vllm/0.22.1/").stdout
    own = planned(target, "VLLM=../my branch/.venv").stdout
    assert '--vllm "../my branch/.venv"' in own
    assert "install_vllm" not in own


def test_an_empty_setting_is_refused():
    done = planned("nightly", "OUT=")
    assert (done.returncode, done.stdout) == (2, "")
    assert "OUT is empty" in done.stderr


def test_a_misspelt_setting_is_named():
    assert "DURATION is none of the settings" in planned("nightly", "DURATION=45s").stderr
    assert "none of the settings" not in planned("nightly", "NIGHTLY_DURATION=45s").stderr
