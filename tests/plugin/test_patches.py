"""Each patch against the real scheduler and KV classes: the bug without it, the cure with it, and no change
on a release that has the fix."""

import pytest

pytestmark = pytest.mark.releases

ONE_WINDOW, TWO_WINDOWS, MAMBA = ["full", 128], ["full", 128, 512], ["full", "mamba"]


def without_and_with(release, patch, scenario, **arguments):
    return release.run(scenario, **arguments), release.run(scenario, {"ALH_PATCHES": patch}, **arguments)


# With 5 draft tokens the drafter writes 4 positions past the prompt: beyond the block for all but the first.
PROMPT_LENGTHS = [59, 61, 64, 127]
TOO_FEW, ENOUGH = [64, 64, 64, 128], [64, 96, 96, 160]


@pytest.mark.parametrize(
    "version, before", [("0.13.0", TOO_FEW), ("0.19.1", TOO_FEW), ("0.22.1", TOO_FEW), ("0.23.0", ENOUGH)]
)
def test_lookahead_reserves_the_drafters_slots(release, before):
    slots = without_and_with(
        release, "lookahead", "first_step_slots", prompt_lengths=PROMPT_LENGTHS, draft_tokens=5, block_size=32
    )
    assert slots == (before, ENOUGH)


@pytest.mark.parametrize("version, slots", [("0.22.1", 64)])
def test_lookahead_leaves_an_asynchronous_load_alone(release, slots):
    assert release.run("slots_for_a_remote_load", {"ALH_PATCHES": "lookahead"}, length=64) == slots


@pytest.mark.parametrize(
    "version, one_window, two_windows",
    [
        ("0.14.0", (0, 976), (0, 976)),
        ("0.15.1", (960, 976), (0, 976)),
        ("0.19.1", (960, 976), (0, 976)),
        ("0.20.0", (976, 976), (976, 976)),
        ("0.29.0", (0, 0), (0, 0)),  # another bug, with another patch
        ("0.30.0", (976, 976), (976, 976)),
        ("0.35.0", (992, 992), (992, 992)),
    ],
)
def test_hybrid_eagle_drops_one_block(release, one_window, two_windows):
    for layers, (before, after) in ((ONE_WINDOW, one_window), (TWO_WINDOWS, two_windows)):
        hits = without_and_with(release, "hybrid-eagle", "hits", length=1000, sends=2, layers=layers)
        assert hits == ([0, before], [0, after])


@pytest.mark.parametrize("version, hit", [("0.19.1", 4800)])
def test_hybrid_eagle_keeps_mambas_hit(release, hit):
    hits = without_and_with(
        release, "hybrid-eagle", "hits", length=7292, sends=2, layers=MAMBA, block_size=1600
    )
    assert hits == ([0, hit], [0, hit])


@pytest.mark.parametrize("version, hit", [("0.19.1", 992)])
def test_hybrid_eagle_drops_nothing_without_a_drafter(release, hit):
    patched = {"ALH_PATCHES": "hybrid-eagle"}
    assert release.run("hits", patched, length=1000, sends=2, layers=TWO_WINDOWS, draft_tokens=0) == [0, hit]


@pytest.mark.parametrize("version, second_chunk", [("0.13.0", 45), ("0.14.0", 42)])
def test_preempt_drafts_clears_them(release, second_chunk):
    assert without_and_with(release, "preempt-drafts", "chunks_after_preemption") == (
        [64, second_chunk],
        [64, 42],
    )


DELIVERED = {"scheduled": [7, 7, 7], "model_input": [7, 7, 7], "sampler": [7, 7, 7]}
LOST = DELIVERED | {"model_input": [0, 0, 0], "sampler": []}


@pytest.mark.parametrize("version, before", [("0.13.0", LOST), ("0.14.0", DELIVERED)])
def test_preempt_drafts_hands_them_to_a_request_that_rejoins(release, before):
    assert without_and_with(release, "preempt-drafts", "drafts_after_rejoining") == (before, DELIVERED)


def mamba_hits(release, length, patches="", step_tokens=16_384):
    """With retention 0, which is a variable in some releases and an option in others."""
    environment = {"ALH_PATCHES": patches, "VLLM_PREFIX_CACHE_RETENTION_INTERVAL": "0"}
    return release.run(
        "hits", environment, length=length, sends=3, layers=MAMBA, block_size=1600, step_tokens=step_tokens,
        prefix_cache_retention_interval=0,
    )  # fmt: skip


@pytest.mark.parametrize(
    "version, length, before, after",
    [
        ("0.27.1", 7292, [0, 0, 4800], [0, 4800, 4800]),
        ("0.27.1", 6400, [0, 0, 3200], [0, 0, 3200]),
        ("0.29.0", 7292, [0, 0, 4800], [0, 4800, 4800]),
        ("0.29.0", 6400, [0, 0, 3200], [0, 0, 3200]),  # no step ends where the state is needed
        ("0.30.0", 7292, [0, 4800, 4800], [0, 4800, 4800]),
        ("0.30.0", 6400, [0, 0, 3200], [0, 0, 3200]),
        ("0.35.0", 7292, [0, 6400, 6400], [0, 6400, 6400]),
        ("0.35.0", 6400, [0, 4800, 4800], [0, 4800, 4800]),
    ],
)
def test_eagle_retention_keeps_mambas_state(release, length, before, after):
    assert (mamba_hits(release, length), mamba_hits(release, length, "eagle-retention")) == (before, after)


@pytest.mark.parametrize("version, hits", [("0.29.0", {7292: [0, 4800, 4800], 6400: [0, 3200, 3200]})])
def test_eagle_retention_with_short_steps(release, hits):
    assert {
        length: mamba_hits(release, length, "eagle-retention", step_tokens=2048) for length in hits
    } == hits


@pytest.mark.parametrize("version, hit", [("0.29.0", 976)])
def test_eagle_retention_keeps_a_windows_blocks(release, hit):
    for layers in (ONE_WINDOW, TWO_WINDOWS):
        assert release.run("hits", {"ALH_PATCHES": "auto"}, length=1000, sends=2, layers=layers) == [0, hit]
