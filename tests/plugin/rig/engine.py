"""A release's real `EngineCore`, scheduler and KV managers, over an executor that computes nothing."""

import inspect
import json
import tempfile
from concurrent.futures import Future
from pathlib import Path
from types import SimpleNamespace

import tests.plugin.rig.machine  # noqa: F401

# isort: split
import torch
from vllm import SamplingParams
from vllm.engine.arg_utils import EngineArgs
from vllm.v1 import kv_cache_interface as specs
from vllm.v1.core import single_type_kv_cache_manager as managers
from vllm.v1.engine.core import EngineCore
from vllm.v1.outputs import DraftTokenIds, ModelRunnerOutput
from vllm.v1.request import Request
from vllm.v1.worker.worker_base import WorkerBase

from alh.plugin import register

FULL, MAMBA = "full", "mamba"  # any other kind of layer is a sliding window's size
DRAFT_TOKEN = 7
_HEAD_SIZE = 8
_MODEL = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_attention_heads": 1,
    "num_hidden_layers": 2,
    "vocab_size": 32_000,
    "max_position_embeddings": 16_384,
    "torch_dtype": "float32",
}


def build(cls, *args, **options):
    """Leaves out the options that this release does not have."""
    accepted = inspect.signature(cls).parameters
    return cls(*args, **{name: value for name, value in options.items() if name in accepted})


def _layer(kind, block_size, draft_tokens):
    common = {"block_size": block_size, "num_kv_heads": 1, "head_size": _HEAD_SIZE, "dtype": torch.float32}
    if kind == MAMBA:
        state = {"shapes": ((2 * block_size * _HEAD_SIZE,),), "dtypes": (torch.float32,)}
        params = {"num_speculative_blocks": draft_tokens}
        spec = build(specs.MambaSpec, **common, **state, **params, mamba_cache_mode="align")
        manager, params = managers.MambaManager, params | {"enable_prefix_caching": True}
    elif kind == FULL:
        manager, params = managers.FullAttentionManager, {}
        spec = getattr(specs, "FullAttentionSpec", specs.AttentionSpec)(**common)
    else:
        manager, params = managers.SlidingWindowManager, {"sliding_window": kind}
        spec = build(getattr(specs, "SlidingWindowSpec", specs.AttentionSpec), **common, **params)
    return manager.layer_config(spec, **params) if hasattr(manager, "layer_config") else spec


class Worker(WorkerBase):
    """Holds a KV tensor for each layer. The last layer is the draft's."""

    def __init__(self, layer_names, kv_cache_config, block_size):
        layers = {name: torch.nn.Module() for name in layer_names}
        for layer in layers.values():
            layer.kv_cache = torch.zeros(2, kv_cache_config.num_blocks, block_size)
        self.layers = layers
        self.model_runner = SimpleNamespace(kv_cache_config=kv_cache_config)
        self.vllm_config = SimpleNamespace(compilation_config=SimpleNamespace(static_forward_context=layers))

    def get_model(self):
        return torch.nn.ModuleList(list(self.layers.values())[:-1])


class Executor:
    """Accepts `accepted` drafts in each step, and keeps every step that it was given."""

    max_concurrent_batches = 1

    def __init__(self, layers, block_size, draft_tokens, num_workers):
        self._layers, self._block_size, self._num_workers = layers, block_size, num_workers
        self.draft_tokens = draft_tokens
        self.accepted = 0
        self.steps, self.workers = [], []
        self.scheduler = None
        self.on_step = lambda step: None
        self._sampled_for = []

    def __getattr__(self, name):
        return lambda *args, **kwargs: []  # whatever else a release tells its workers

    def get_kv_cache_specs(self):
        return [self._layers]

    get_kv_cache_layer_configs = get_kv_cache_specs

    def get_supported_kv_cache_layouts(self):
        return [[layout.name for layout in specs.KVCacheLayout]]

    def determine_available_memory(self):
        return [8 << 30]

    def initialize_from_config(self, configs):
        self.workers = [Worker(self._layers, configs[0], self._block_size) for _ in range(self._num_workers)]

    def collective_rpc(self, method, timeout=None, args=(), kwargs=None):
        if callable(method):
            return [method(worker, *args) for worker in self.workers]
        if method.startswith("alh_"):
            return [getattr(worker, method)(*args) for worker in self.workers]
        return []

    def execute_model(self, step, non_block=False):
        self.steps.append(step)
        self.on_step(step)
        ids, sampled = list(step.num_scheduled_tokens), []
        for request_id in ids:
            request = self.scheduler.requests[request_id]
            drafts = step.scheduled_spec_decode_tokens.get(request_id, [])
            prefilling = request.num_computed_tokens < request.num_tokens
            sampled.append([] if prefilling else [DRAFT_TOKEN] * (1 + min(self.accepted, len(drafts))))
        self._sampled_for = [request_id for request_id, tokens in zip(ids, sampled, strict=True) if tokens]
        done = Future()
        done.set_result(
            build(
                ModelRunnerOutput,
                req_ids=ids,
                req_id_to_index={request_id: row for row, request_id in enumerate(ids)},
                sampled_token_ids=sampled,
                logprobs=None,
                prompt_logprobs_dict={},
                pooler_output=[],
            )
        )
        return done

    def take_draft_token_ids(self):
        return DraftTokenIds(
            self._sampled_for, [[DRAFT_TOKEN] * self.draft_tokens for _ in self._sampled_for]
        )


def make_config(block_size=16, draft_tokens=3, step_tokens=16_384, blocks=2000, **engine_options):
    with tempfile.TemporaryDirectory() as model:
        Path(model, "config.json").write_text(json.dumps(_MODEL))
        speculation = {"method": "eagle", "model": model, "num_speculative_tokens": draft_tokens}
        return build(
            EngineArgs,
            model=model,
            skip_tokenizer_init=True,
            speculative_config=speculation if draft_tokens else None,
            block_size=block_size,
            max_model_len=min(8192, blocks * block_size // 4),
            max_num_batched_tokens=step_tokens,
            max_num_seqs=min(step_tokens // 4, 256),
            num_gpu_blocks_override=blocks,
            enable_prefix_caching=engine_options.pop("enable_prefix_caching", True),
            enable_chunked_prefill=True,
            async_scheduling=False,
            enforce_eager=True,
            disable_hybrid_kv_cache_manager=False,
            **engine_options,
        ).create_engine_config()


class Engine:
    def __init__(self, layers=(FULL, FULL), *, block_size=16, draft_tokens=3, workers=1, **options):
        register()
        config = make_config(block_size, draft_tokens, **options)
        if MAMBA in layers:  # what vLLM derives from a Mamba model's class
            config.cache_config.mamba_cache_mode = "align"
            config.cache_config.mamba_block_size = block_size
        named = {
            f"model.layers.{i}.attn": _layer(kind, block_size, draft_tokens) for i, kind in enumerate(layers)
        }
        self.executor = Executor(named, block_size, draft_tokens, workers)
        self.core = EngineCore(config, lambda _: self.executor, False)
        self.scheduler = self.executor.scheduler = self.core.scheduler
        self._requests_made = 0

    def add(self, prompt, max_tokens=1, request_id=None):
        self._requests_made += 1
        request = build(
            Request,
            request_id=request_id or f"request-{self._requests_made}",
            prompt_token_ids=list(prompt),
            sampling_params=SamplingParams(max_tokens=max_tokens, ignore_eos=True),
            pooling_params=None,
            eos_token_id=None,
            block_hasher=self.core.request_block_hasher,
        )
        self.scheduler.add_request(request)
        return request

    def step(self):
        _, executed = self.core.step()
        self.core.post_step(executed)
        return self.executor.steps[-1]

    def finish(self):
        for _ in range(10_000):
            if not self.scheduler.has_unfinished_requests():
                return
            self.step()
        raise AssertionError("the scheduler makes no progress")

    def send(self, prompt, max_tokens=1, request_id=None):
        """Run one request to its end, and return its cached tokens."""
        self.add(prompt, max_tokens, request_id)
        (new,) = self.step().scheduled_new_reqs
        self.finish()
        return new.num_computed_tokens
