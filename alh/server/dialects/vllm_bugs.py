"""Notes on a server whose vLLM release has a known bug that its settings expose, with what fixes it."""

from collections.abc import Mapping, Sequence

from alh.plugin.releases import EAGLE_RETENTION, HYBRID_EAGLE, LOOKAHEAD, PREEMPT_DRAFTS, Bug, release_order

SAFE_REQUEUE_RELEASE = "0.25.0"


def may_die_of_requeueing(version: str | None) -> bool:
    """With speculation and async scheduling, when a reset puts running requests back in the queue."""
    order = release_order(version or "")
    return bool(order and order < (release_order(SAFE_REQUEUE_RELEASE) or ()))


def known_bug_notes(
    version: str | None, cache_config: Mapping[str, str], speculating: bool, active_patches: Sequence[str]
) -> list[str]:
    """`cache_config` holds the labels of `vllm:cache_config_info`; a missing label rules nothing out.

    Neither the drafting method nor the model's layers can be seen from outside, so each note states them.
    """
    if version is None or not speculating:
        return []
    return [
        f"vLLM {version} has a known bug: {effect}. {_remedy(bug, version)}{workaround}."
        for bug, effect, workaround in _exposed(cache_config)
        if bug.is_in(version) and bug.patch not in active_patches
    ]


def _exposed(cache_config: Mapping[str, str]) -> list[tuple[Bug, str, str]]:
    """The bugs that these settings let through, each with its effect and its workaround."""
    bugs = [
        (PREEMPT_DRAFTS, "a request that is preempted or skips a step is verified against stale drafts", "")
    ]
    if cache_config.get("enable_prefix_caching") == "False":
        return bugs
    bugs += [
        (
            LOOKAHEAD,
            "an EAGLE or MTP drafter with 2 or more draft tokens overwrites other prompts' cached prefixes, "
            "so the acceptance length of hot prompts decays",
            ". Until then, a prefix-cache reset or a restart undoes the damage",
        ),
        (
            HYBRID_EAGLE,
            "with EAGLE or MTP, a model that mixes kinds of attention can get no prefix-cache hits",
            ", or for sliding windows start vLLM with --disable-hybrid-kv-cache-manager",
        ),
    ]
    retention = cache_config.get("prefix_cache_retention_interval")
    effect = "with EAGLE or MTP, a sliding-window or Mamba hybrid misses prefixes that it has seen"
    if retention == "0":
        bugs.append((EAGLE_RETENTION, effect, ", or start vLLM with --prefix-cache-retention-interval None"))
    elif retention is None:  # before 0.29 it is a variable, unset by default, that no metric shows
        variable = "VLLM_PREFIX_CACHE_RETENTION_INTERVAL"
        bugs.append((EAGLE_RETENTION, f"if retention is 0, then {effect}", f", or leave {variable} unset"))
    return bugs


def _remedy(bug: Bug, version: str) -> str:
    upgrade = f"Upgrade to {bug.fixed} or later"
    if not bug.needs_patch(version):
        return upgrade
    return f"{upgrade}, or apply alh's patch (--patch {bug.patch}, or ALH_PATCHES={bug.patch} on the server)"
