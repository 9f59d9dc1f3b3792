"""Servers that several tests share. Each is launched by alh itself, on loopback, and ends with the session."""

import asyncio
import os
from contextlib import contextmanager
from pathlib import Path

import pytest

from alh.launch.plugin import REQUEST_LOG_NAME
from alh.launch.server import open_server
from alh.launch.target import Target
from alh.workload.spec import load_spec

ROOT = Path(__file__).parents[1]
VLLM = Path(os.environ.get("ALH_TEST_VLLM", ROOT / ".venv-vllm" / "0.32.0"))


def pytest_collection_modifyitems(items):
    items.sort(key=lambda item: not item.get_closest_marker("longest"))


@contextmanager
def launched(target, folder):
    """The URL of `target`, running with the canary workload's settings."""
    opening = open_server(target, load_spec("canary"), folder)
    with asyncio.Runner(loop_factory=asyncio.new_event_loop) as runner:
        server = runner.run(opening.__aenter__())
        try:
            yield server.transport.endpoint.url
        finally:
            runner.run(opening.__aexit__(None, None, None))


@pytest.fixture(scope="session", autouse=True)
def no_real_settings():
    """A developer's keys and alert receivers are not for tests."""
    with pytest.MonkeyPatch.context() as patch:
        ours = [name for name in os.environ if name.startswith("ALH_") and name != "ALH_TEST_VLLM"]
        for name in (*ours, "OPENAI_API_KEY", "OPENAI_BASE_URL", "GITHUB_STEP_SUMMARY"):
            patch.delenv(name, raising=False)
        yield


@pytest.fixture(scope="session")
def engine_url(tmp_path_factory):
    with launched(Target(), tmp_path_factory.mktemp("engine")) as url:
        yield url


@pytest.fixture(scope="session")
def vllm_request_log(tmp_path_factory):
    return tmp_path_factory.mktemp("vllm") / REQUEST_LOG_NAME


@pytest.fixture(scope="session")
def vllm_url(vllm_request_log):
    target = Target(
        vllm=VLLM,
        # Many CPUs have to emulate bfloat16.
        engine_args=("--per-request-spec-decode-metrics", "detailed", "--dtype", "float32"),
        request_log=True,
    )
    with launched(target, vllm_request_log.parent) as url:
        yield url
