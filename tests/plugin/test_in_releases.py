"""The plugin's start, request log and audit inside real engine cores, as the launcher sees them."""

import json

import pytest

from alh.errors import UsageError
from alh.launch.plugin import REQUEST_LOG_NAME, PluginSetup
from alh.model.records import EventKind

pytestmark = pytest.mark.releases

SPAN = ["0.13.0", "0.22.1", "0.35.0"]


def run(release, folder, scenario, patches=(), request_log=False, kv_audit=False, **arguments):
    setup = PluginSetup(folder, patches, request_log, kv_audit)
    return setup, release.run(scenario, setup.environment({}), **arguments)


@pytest.mark.parametrize(
    "version, patches",
    [
        ("0.13.0", ("lookahead", "preempt-drafts")),
        ("0.19.1", ("lookahead", "hybrid-eagle")),
        ("0.22.1", ("lookahead",)),
        ("0.23.0", ()),
        ("0.29.0", ("eagle-retention",)),
    ],
)
def test_auto_applies_what_the_release_needs(release, tmp_path, patches):
    setup, _ = run(release, tmp_path, "start", ["auto"], workers=2)
    active, notices = setup.confirm()
    assert active == patches
    assert len(notices) == (0 if patches else 1)


@pytest.mark.parametrize(
    "version, patch, build, complaint",
    [
        ("0.22.1", "lookahead", {"calls_itself": "0.1.dev9+gabc"}, "a build that alh does not know"),
        ("0.13.0", "preempt-drafts", {"without": "_preempt_request"}, "has no method _preempt_request"),
    ],
)
def test_a_patch_that_cannot_load_stops_the_run(release, tmp_path, patch, build, complaint):
    setup, _ = run(release, tmp_path, "start", [patch], **build)
    with pytest.raises(UsageError, match=complaint):
        setup.confirm()


# In 0.35 a block's hash covers the token after it too, so the prefix's last block is not shared.
@pytest.mark.parametrize(("version", "shared"), list(zip(SPAN, [160, 160, 144], strict=True)))
def test_request_log_has_exact_counts(release, tmp_path, shared):
    setup, hit = run(release, tmp_path, "logged_traffic", request_log=True)
    assert setup.confirm() == ((), [])
    named, gateway, *unnamed, aborted = map(
        json.loads, (tmp_path / REQUEST_LOG_NAME).read_text().splitlines()
    )
    # One token from the prefill, then three steps of three; the last is cut short but counts in full.
    expected = {"prompt_type": "é.1", "prompt_tokens": 180, "cached_tokens": hit, "cacheable_tokens": shared}
    assert (expected | {"output_tokens": 9, "spec_steps": 3, "accepted_tokens": 6}).items() <= named.items()
    assert hit == 144
    assert 0 <= named["ttft_s"] <= named["latency_s"]
    assert (gateway["prompt_type"], gateway["spec_steps"]) == ("support", 0)
    assert [row["prompt_type"][:10] for row in unnamed] == ["other"] * 3 + [f"prefix-{shared}"] * 2
    assert (aborted["output_tokens"], aborted["cached_tokens"], aborted["error"]) == (0, None, None)


@pytest.mark.parametrize("layers", [["full", "full"], ["full", 48]])
@pytest.mark.parametrize("version", SPAN)
def test_audit_is_silent_on_healthy_traffic(release, tmp_path, layers):
    setup, _ = run(release, tmp_path, "audited_traffic", kv_audit=True, layers=layers)
    assert setup.new_events(0.0) == []
    assert setup.audit_summary().endswith("comparisons, none changed.")


@pytest.mark.parametrize("layer, kind", [("model.layers.0.attn", "target"), ("model.layers.1.attn", "draft")])
@pytest.mark.parametrize("version", SPAN)
def test_audit_finds_one_slot_in_one_worker(release, tmp_path, layer, kind):
    setup, _ = run(release, tmp_path, "audited_traffic", kv_audit=True, damage_layer=layer)
    (event,) = setup.new_events(0.0)
    assert event.kind is EventKind.KV_DAMAGED
    assert event.message == f"Cached KV blocks were overwritten: 1 in {kind} layer {layer} (worker 1)."
