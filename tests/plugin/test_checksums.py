import pytest
import torch

from alh.plugin.checksums import block_checksums

BLOCKS = 6


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float8_e4m3fn])
@pytest.mark.parametrize(
    "shape, in_block_3",
    [
        ((2, BLOCKS, 16, 1, 8), (1, 3, 15, 0, 7)),
        ((BLOCKS, 2, 16, 1, 8), (3, 0, 0, 0, 0)),
        ((2, BLOCKS * 4, 4, 1, 8), (0, 15, 0, 0, 0)),  # each block split into four for the kernel
        ((BLOCKS, 16, 8), (3, 2, 1)),  # latent attention
        (((BLOCKS - 1) * 5 + 2, 1, 8, 4), (3 * 5 + 1, 0, 7, 3)),  # packed: two pages in every five
    ],
)
def test_one_value_changes_its_blocks_checksum_alone(shape, in_block_3, dtype):
    cache = torch.ones(shape).to(dtype)
    before = block_checksums(cache, BLOCKS, [4, 3, 2])
    cache[in_block_3] = float("nan")
    after = block_checksums([cache], BLOCKS, [4, 3, 2])
    assert [old != new for old, new in zip(before, after, strict=True)] == [False, True, False]
    assert block_checksums(cache, BLOCKS, [4, 3, 2]) == after


def test_a_permuted_layout_gives_the_same_checksums():
    cache = torch.arange(2.0 * BLOCKS * 32).reshape(2, BLOCKS, 4, 8).bfloat16()
    permuted = cache.permute(1, 3, 0, 2).contiguous().permute(2, 0, 3, 1)
    assert block_checksums(permuted, BLOCKS, [1, 5]) == block_checksums(cache, BLOCKS, [1, 5])


def test_a_packed_cache_leaves_out_other_layers_pages():
    cache = torch.ones((BLOCKS - 1) * 5 + 2, 1, 8, 4)
    before = block_checksums(cache, BLOCKS, range(BLOCKS))
    cache[3 * 5 + 2 : 4 * 5] = 7
    assert block_checksums(cache, BLOCKS, range(BLOCKS)) == before


def test_an_unknown_layout_is_refused():
    with pytest.raises(ValueError, match="no axis"):
        block_checksums(torch.ones(2, 7, 8), BLOCKS, [0])
