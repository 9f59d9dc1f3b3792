import sys
from pathlib import Path

import pytest

from alh.plugin import register
from alh.plugin.releases import LOOKAHEAD, PREEMPT_DRAFTS
from alh.plugin.settings import Settings


def test_unasked_the_plugin_does_not_even_import_vllm(monkeypatch):
    for name in Settings().variables():
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setitem(sys.modules, "vllm", None)
    assert register() is None


def test_variables_as_people_write_them():
    given = {
        "ALH_PATCHES": " lookahead, hybrid-eagle,",
        "ALH_KV_AUDIT": "True",
        "ALH_REQUEST_LOG": "/a b/c.jsonl",
    }
    expected = Settings(
        patches=("lookahead", "hybrid-eagle"), kv_audit=True, request_log=Path("/a b/c.jsonl")
    )
    assert Settings.from_environment(given) == expected
    assert Settings.from_environment(expected.variables()) == expected


def test_only_a_real_home_is_expanded():
    for given, path in (("~/a", Path.home() / "a"), ("~no such user/a", Path("~no such user/a"))):
        assert Settings.from_environment({"ALH_REQUEST_LOG": given}).request_log == path


@pytest.mark.parametrize(
    "name, value",
    [
        ("ALH_PATCHES", "all"),
        ("ALH_KV_AUDIT", "maybe"),
        *(("ALH_REQUEST_LOG_MB", size) for size in ("0", "-1", "nan", "inf", "1GB")),
    ],
)
def test_a_bad_value_is_named(name, value):
    with pytest.raises(ValueError, match=repr(value)):
        Settings.from_environment({name: value})


@pytest.mark.parametrize(
    "bug, version, needed",
    [
        (LOOKAHEAD, "0.9.2", False),
        (LOOKAHEAD, "0.10.1rc1", None),
        (LOOKAHEAD, "0.10.1", True),
        (LOOKAHEAD, "0.17.2rc1.dev5+gabc", True),
        (LOOKAHEAD, "0.22.1.post1+cu129", True),
        (LOOKAHEAD, "0.22.2.dev7", None),
        (LOOKAHEAD, "0.23.0rc2", None),
        (LOOKAHEAD, "0.23.0", False),
        (LOOKAHEAD, "1.0.0", False),
        (LOOKAHEAD, "dev", None),
        (PREEMPT_DRAFTS, "0.12.0", None),
    ],
)
def test_which_builds_need_a_patch(bug, version, needed):
    assert bug.needs_patch(version) is needed
