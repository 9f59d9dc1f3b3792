"""The command itself, in front of the embedded engine."""

import json
import re
import subprocess

import pytest

from tests.command import ALH, alh
from tests.conftest import ROOT


@pytest.mark.slow
def test_each_types_figures_are_those_of_the_soak_that_sent_the_traffic(engine_url, tmp_path):
    command = [*ALH, "watch", "--url", engine_url, "--proxy", "0", "--out", tmp_path / "watch", "--json"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as watch:
        try:
            url = re.search(r"the proxy is at (\S+),", watch.stderr.readline())[1]
            workload = ("--workload", ROOT / "tests/soak/small.yaml", "--duration", "5s")
            soak = alh("soak", "--url", url, *workload, "--out", tmp_path / "soak", "--json")
        finally:
            watch.terminate()
        seen, sent = json.loads(watch.communicate()[0]), json.loads(soak.stdout)

    def figures(verdict):
        fields = ("requests", "acceptance_length", "cache_hit_rate")
        return {name: [each[field] for field in fields] for name, each in verdict["types"].items()}

    assert len(figures(sent)) > 1
    assert figures(seen) == figures(sent)
