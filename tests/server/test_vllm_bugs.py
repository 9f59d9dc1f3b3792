import re

import pytest

from alh.server.dialects.vllm_bugs import known_bug_notes

CACHING = {"enable_prefix_caching": "True"}


def patches_named(version, cache_config=CACHING, speculating=True, active=()):
    return re.findall(
        r"--patch ([\w-]+)", " ".join(known_bug_notes(version, cache_config, speculating, active))
    )


@pytest.mark.parametrize(
    "version, patches",
    [
        ("0.10.0", []),
        ("0.10.1.1", ["lookahead"]),
        ("0.13.0", ["preempt-drafts", "lookahead"]),
        ("0.14.0", ["lookahead", "hybrid-eagle"]),
        ("0.19.1", ["lookahead", "hybrid-eagle"]),
        ("0.20.0", ["lookahead"]),
        ("0.22.1+cpu", ["lookahead"]),
        ("0.23.0", []),
        ("0.27.1", ["eagle-retention"]),
        ("0.30.0", []),
    ],
)
def test_each_release_gets_its_patches(version, patches):
    assert patches_named(version) == patches


@pytest.mark.parametrize("version", [None, "", "alh-0.1.0", "dev", "0.1.dev9+gabc", "0.0.0", "0.23.0rc1"])
def test_other_servers_and_unknown_builds_get_no_note(version):
    assert known_bug_notes(version, CACHING, True, ()) == []


def test_settings_that_rule_a_bug_out():
    assert patches_named("0.19.1", speculating=False) == []
    assert patches_named("0.13.0", {"enable_prefix_caching": "False"}) == ["preempt-drafts"]
    assert patches_named("0.19.1", active=["lookahead"]) == ["hybrid-eagle"]
    assert patches_named("0.29.0", CACHING | {"prefix_cache_retention_interval": "None"}) == []
    assert patches_named("0.29.0", CACHING | {"prefix_cache_retention_interval": "0"}) == ["eagle-retention"]


def test_a_note_names_the_release_and_the_workaround():
    (note,) = known_bug_notes("0.19.1", CACHING, True, ["lookahead"])
    assert "0.20.0" in note
    assert "--disable-hybrid-kv-cache-manager" in note


def test_a_release_too_old_for_the_patch_is_told_to_upgrade():
    (note,) = known_bug_notes("0.12.0", CACHING, True, ["lookahead"])
    assert note.endswith("stale drafts. Upgrade to 0.14.0 or later.")
