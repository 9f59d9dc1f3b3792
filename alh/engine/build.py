"""From options to a scheduler and a runner: finds the checkpoints, sizes the cache, joins the parts."""

import math
from bisect import bisect_right
from dataclasses import dataclass
from os.path import expanduser
from pathlib import Path

import psutil
import torch

from alh.canary import PAIR_NAMES, pair_paths
from alh.engine.attention import indices, kv_shape
from alh.engine.faults import choose_parts
from alh.engine.models import EagleHead, Llama, load_draft, load_target
from alh.engine.options import Limits, Options
from alh.engine.runner import Runner, block_shapes, kv_groups
from alh.engine.sampling.sampler import Sampler
from alh.engine.scheduler import Scheduler
from alh.errors import UsageError

_DEFAULT_DRAFT_TOKENS = 5
_DEFAULT_CACHE_TOKENS = 131_072
_DEFAULT_CACHE_BYTES = 2**30  # where that many tokens would take more
_ONE_THREAD_PARAMETERS = 10_000_000


@dataclass(frozen=True)
class Engine:
    scheduler: Scheduler
    runner: Runner
    limits: Limits
    folder: Path
    target: Llama


def build_engine(options: Options) -> Engine:
    folder, draft_folder = _find_checkpoints(options)
    target = load_target(folder, options.device)
    head = load_draft(draft_folder, target) if draft_folder else None
    if sum(weight.numel() for weight in target.parameters()) < _ONE_THREAD_PARAMETERS:
        torch.set_num_threads(1)  # on operations this small, more threads only wait for each other
    limits = _settle_limits(options, target, head)
    groups = kv_groups(target.config)
    parts = choose_parts(options.faults, limits, hybrid=len(groups) > 1, vocabulary=target.config.vocab_size)
    cache = parts.cache_manager(limits, groups, parts.coordinator, parts.retention)
    drafter = parts.drafter(head, limits, parts.draft_tables(limits)) if head else None
    sampler = parts.sampler()
    if target.lm_head.weight.is_cuda:
        _compile_sampler(sampler, target)
    runner = Runner(target, sampler, drafter, limits)
    return Engine(parts.scheduler(limits, cache), runner, limits, folder, target)


def _compile_sampler(sampler: Sampler, target: Llama) -> None:
    """Or else the first request that samples would stall all others, or end the engine."""
    logits = target.lm_head.weight.new_zeros(1, target.config.vocab_size)
    try:
        sampler.draw(logits, logits.new_ones(1, dtype=torch.float32), indices([0], logits))
    except ImportError as error:
        raise UsageError(
            f"--device cuda needs Triton 3.4 or later, which comes with torch 2.8 for CUDA ({error})"
        ) from error


def _find_checkpoints(options: Options) -> tuple[Path, Path | None]:
    draft: Path | None
    if options.model in PAIR_NAMES:
        target, draft = pair_paths(options.model)
    else:
        target, draft = Path(expanduser(options.model)), None
        if not target.is_dir():
            raise UsageError(
                f"--model {options.model} is neither a folder nor one of {', '.join(PAIR_NAMES)}"
            )
    if options.draft:
        draft = Path(expanduser(options.draft))
    if options.draft_tokens and not draft:
        raise UsageError("--draft-tokens needs an EAGLE-3 head; name its folder with --draft")
    return target, None if options.draft_tokens == 0 else draft


def _settle_limits(options: Options, target: Llama, head: EagleHead | None) -> Limits:
    draft_tokens = (options.draft_tokens or _DEFAULT_DRAFT_TOKENS) if head else 0
    longest = target.config.max_positions
    if options.max_model_len and options.max_model_len > longest:
        raise UsageError(f"--max-model-len {options.max_model_len} is beyond the model's {longest} positions")
    groups = kv_groups(target.config)

    def blocks_needed(context: int) -> int:
        sizes = context, options.max_num_batched_tokens, draft_tokens, options.block_size
        return 1 + sum(group.most_blocks(*sizes) for group in groups)  # and the null block

    kv_blocks = _count_blocks(options, target, head, blocks_needed(options.max_model_len or 2))
    # One request alone must always fit, or it would preempt itself for ever.
    context = options.max_model_len or max(
        2, bisect_right(range(1, longest + 1), kv_blocks, key=blocks_needed)
    )
    if blocks_needed(context) > kv_blocks:
        raise UsageError(
            f"--kv-blocks {kv_blocks} cannot hold one request of {context} tokens, "
            f"which takes {blocks_needed(context)}"
        )
    return Limits(
        draft_tokens=draft_tokens,
        max_num_seqs=options.max_num_seqs,
        max_num_batched_tokens=options.max_num_batched_tokens,
        max_model_len=context,
        block_size=options.block_size,
        kv_blocks=kv_blocks,
        enable_prefix_caching=options.enable_prefix_caching,
        retention_interval=options.retention_interval,
    )


def _count_blocks(options: Options, target: Llama, head: EagleHead | None, least: int) -> int:
    shapes = block_shapes(target.config, options.block_size)
    if head:
        shapes.append(kv_shape(head.config, options.block_size))
    weight = target.lm_head.weight
    block_bytes = sum(map(math.prod, shapes)) * weight.element_size()
    default = min(_DEFAULT_CACHE_TOKENS // options.block_size, _DEFAULT_CACHE_BYTES // block_bytes)
    blocks = options.kv_blocks or max(least, default)
    free_bytes = (
        torch.cuda.mem_get_info(weight.device)[0] if weight.is_cuda else psutil.virtual_memory().available
    )
    if blocks * block_bytes > free_bytes:
        raise UsageError(
            f"{blocks} KV blocks take {blocks * block_bytes / 2**30:.1f} GiB and only "
            f"{free_bytes / 2**30:.1f} GiB are free; lower --kv-blocks, --block-size or --max-model-len"
        )
    return blocks
