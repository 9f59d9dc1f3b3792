"""`alh serve` as a process, and its options."""

import json
import re
import socket
import subprocess
import sys
from urllib.error import HTTPError
from urllib.request import urlopen

import pytest

from alh.engine.options import Fault, parse_faults, parse_retention
from alh.errors import UsageError
from tests.command import alh
from tests.engine.offline import engine_with

BROKEN_ALH = "from alh.cli import main; from alh.engine.runner import Runner; Runner.execute = lambda *_: 1 / 0; main()"


def test_help_lists_the_faults_without_importing_torch(monkeypatch):
    monkeypatch.setenv("PYTHONPROFILEIMPORTTIME", "1")
    monkeypatch.setenv("COLUMNS", "240")
    result = alh("serve", "--help")
    assert all(fault in result.stdout for fault in Fault)
    assert "typer" in result.stderr and "torch" not in result.stderr


def test_a_busy_port_is_one_line_and_exit_2():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        result = alh("serve", "--port", port)
    assert result.returncode == 2
    assert (
        result.stderr
        == f"alh: cannot listen on 127.0.0.1:{port}: Address already in use; choose another --port or --host\n"
    )


def test_a_broken_engine_fails_its_request_and_ends_the_process():
    command = [sys.executable, "-c", BROKEN_ALH, "serve", "--port", "0", "--kv-blocks", "8"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            url = re.search(r"http://127\.0\.0\.1:\d+", server.stderr.readline())[0]
            with pytest.raises(HTTPError, match="500"):
                urlopen(f"{url}/v1/completions", json.dumps({"prompt": "a"}).encode())
            assert "ZeroDivisionError" in server.stderr.read() and server.wait() == 3
        finally:
            server.kill()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"model": "no-such-model"}, "neither a folder nor one of canary"),
        ({"model": "~no-such-user/model"}, "neither a folder nor one of canary"),
        ({"draft": "~no-such-user/head"}, "cannot read ~no-such-user/head/config.json"),
        ({"model": ".", "draft_tokens": 3}, "name its folder with --draft"),
        ({"draft_tokens": -1}, "--draft-tokens must be at least 0"),
        ({"max_num_seqs": 0}, "--max-num-seqs must be at least 1"),
        ({"max_model_len": 100_000}, "beyond the model's 4096 positions"),
        ({"max_model_len": 1000, "kv_blocks": 32}, "cannot hold one request of 1000 tokens, which takes 33"),
        ({"kv_blocks": 10**12}, "lower --kv-blocks"),
        ({"retention_interval": 33}, "multiple of the block size"),
        ({"device": "tpu"}, "cpu or cuda"),
    ],
)
def test_bad_options_name_their_cause(options, message):
    with pytest.raises(UsageError, match=message):
        engine_with(**options)


def test_a_small_cache_shortens_the_context():
    assert engine_with(kv_blocks=11).limits.max_model_len == 320


def test_options_that_are_words():
    assert [parse_retention(text) for text in ("dense", "0", "64")] == [None, 0, 64]
    with pytest.raises(UsageError, match="`dense` or a number"):
        parse_retention("often")
    with pytest.raises(UsageError, match="no fault 'typo'; choose from stale-lookahead"):
        parse_faults(["nan-draft", "typo"])
