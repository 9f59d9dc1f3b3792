"""Exit 1 means that the server regressed, so no failure of alh's own may give it."""

import os
import subprocess
from pathlib import Path

import pytest

from tests.command import ALH
from tests.conftest import ROOT

PASSING = (*ALH, "analyze", ROOT / "baselines/canary")


def test_a_full_disk_under_the_output_is_no_regression():
    with Path("/dev/full").open("wb") as full:
        done = subprocess.run(
            [*PASSING, "--json"], stdout=full, stderr=subprocess.PIPE, text=True, check=False
        )
    assert done.returncode not in (0, 1)
    assert done.stderr.startswith("alh: [Errno 28] No space left")


@pytest.mark.parametrize("options", [(), ("--json",)])
def test_a_reader_that_has_left_is_no_regression(options):
    reader, writer = os.pipe()
    os.close(reader)
    with os.fdopen(writer, "wb") as pipe:
        assert subprocess.run([*PASSING, *options], stdout=pipe, check=False).returncode == 141
