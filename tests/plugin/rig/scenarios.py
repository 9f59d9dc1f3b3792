"""What the tests ask of a release. Each function returns plain data, and asserts nothing."""

import random
from importlib import import_module
from types import SimpleNamespace
from unittest import mock

from tests.plugin.rig.engine import DRAFT_TOKEN, Engine, build

# isort: split
import torch
import vllm


def tokens(count, seed=0):
    return random.Random(seed).choices(range(100, 30_000), k=count)


def start(calls_itself=None, without=None, **options):
    """Only starts an engine, as a build that has another version or lacks a scheduler method."""
    if calls_itself:
        vllm.__version__ = calls_itself
    if without:
        delattr(import_module("vllm.v1.core.sched.scheduler").Scheduler, without)
    Engine(**options)


def first_step_slots(prompt_lengths, draft_tokens, block_size):
    """How many slots each request holds when its first step runs."""
    engine, slots = Engine(draft_tokens=draft_tokens, block_size=block_size), []
    for length in prompt_lengths:
        engine.add(tokens(length))  # each begins with the one before, so some are cache hits
        (new,) = engine.step().scheduled_new_reqs
        slots.append(len(new.block_ids[0]) * block_size)
        engine.finish()
    return slots


def slots_for_a_remote_load(length):
    engine = Engine(draft_tokens=5)
    request = engine.add(tokens(length))
    manager = engine.scheduler.kv_cache_manager
    blocks = manager.allocate_slots(request, length, num_lookahead_tokens=0, delay_cache_blocks=True)
    return len(blocks.get_block_ids()[0]) * 16


def hits(length, sends, **options):
    engine = Engine(**options)
    return [engine.send(tokens(length)) for _ in range(sends)]


def chunks_after_preemption():
    """A request is preempted while it holds drafts, and its re-prefill takes two steps."""
    engine = Engine(step_tokens=64, enable_prefix_caching=False)
    request = engine.add(tokens(105), max_tokens=50)
    while not request.spec_token_ids:
        engine.step()
    engine.scheduler.reset_prefix_cache(reset_running_requests=True)
    return [engine.step().num_scheduled_tokens[request.request_id] for _ in range(2)]


def drafts_after_rejoining():
    """The real model runner's batch, after a request sat out one step."""
    from vllm.v1.worker import gpu_model_runner
    from vllm.v1.worker.gpu_input_batch import InputBatch

    engine = Engine()
    runner = mock.Mock(requests={}, is_pooling_model=False, uses_mrope=False, uses_xdrope_dim=0)
    runner.use_async_scheduling = False
    runner.input_batch = batch = build(
        InputBatch, max_num_reqs=4, max_model_len=256, max_num_batched_tokens=256, device=torch.device("cpu"),
        pin_memory=False, vocab_size=32_000, block_sizes=[16], kernel_block_sizes=[16], is_spec_decode=True,
    )  # fmt: skip
    gpu_model_runner.get_pp_group = lambda: SimpleNamespace(is_last_rank=True)
    engine.executor.on_step = lambda step: gpu_model_runner.GPUModelRunner._update_states(runner, step)

    request = engine.add(tokens(20), max_tokens=50)
    engine.step()
    runner.requests[request.request_id].output_token_ids.append(DRAFT_TOKEN)  # as sampling would
    budget, engine.scheduler.max_num_scheduled_tokens = engine.scheduler.max_num_scheduled_tokens, 0
    engine.step()
    engine.scheduler.max_num_scheduled_tokens = budget
    step = engine.step()
    return {
        "scheduled": step.scheduled_spec_decode_tokens[request.request_id],
        "model_input": batch.token_ids_cpu[0, 21:24].tolist(),
        "sampler": batch.spec_token_ids[0],
    }


def logged_traffic():
    """Two drafts of three are accepted in every step."""
    engine = Engine()
    engine.executor.accepted = 2
    prefix = tokens(160)
    engine.send(prefix + tokens(20, 1), 9, f"cmpl-alh.warmup.{b'a'.hex()}.01-0")
    hit = engine.send(prefix + tokens(20, 2), 9, f"cmpl-alh.traffic.{'é.1'.encode().hex()}.02-0-9f")
    engine.send(prefix + tokens(20, 3), 1, "chatcmpl-alh-type.support.03")
    for seed in range(4, 9):
        engine.send(prefix + tokens(20, seed), 4)
    engine.scheduler.finish_requests(
        engine.add(tokens(9)).request_id, vllm.v1.request.RequestStatus.FINISHED_ABORTED
    )
    return hit


def audited_traffic(damage_layer=None, layers=("full", "full")):
    """Requests over a small cache, on two workers that write KV as a target and a drafter would.

    Blocks are evicted and reused, the cache is reset, and drafts are rejected and their slots written again.
    With `damage_layer`, one slot of the hot prefix is then overwritten in the second worker.
    """
    from alh.plugin import audit

    audit.INTERVAL_S = 0.0
    engine, chance = Engine(layers, workers=2, blocks=60 * len(layers), step_tokens=64), random.Random(0)
    manager, groups = engine.scheduler.kv_cache_manager, engine.scheduler.kv_cache_config.kv_cache_groups

    def write(worker, layer, block_id, slots):
        worker.layers[layer].kv_cache[:, block_id, slots] = chance.random()

    def write_step(step):
        for request_id, count in step.num_scheduled_tokens.items():
            end = engine.scheduler.requests[request_id].num_computed_tokens
            for group, table in zip(groups, manager.get_block_ids(request_id), strict=True):
                for index in range((end - count) // 16, min((end + 1) // 16 + 1, len(table))):
                    slots = slice(max(end - count - index * 16, 0), end + 2 - index * 16)
                    for worker in engine.executor.workers:
                        for layer in group.layer_names:
                            write(worker, layer, table[index], slots)

    engine.executor.on_step = write_step
    prefixes = [tokens(100 + 13 * seed, seed) for seed in range(8)]
    for round_number in range(30):
        engine.executor.accepted = chance.randrange(4)
        for prefix in (prefixes[0], *chance.choices(prefixes, k=2)):
            engine.add(prefix + tokens(chance.randrange(20), chance.random()), chance.randint(1, 20))
        engine.finish()
        if round_number == 15:
            engine.scheduler.reset_prefix_cache()
    if damage_layer:
        for _ in range(3):
            engine.send(prefixes[0], 5)
        engine.add(prefixes[0], 5)
        write(
            engine.executor.workers[1], damage_layer, engine.step().scheduled_new_reqs[0].block_ids[0][2], 0
        )
        engine.finish()
