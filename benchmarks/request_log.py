"""The share of a real engine's time that the plugin's request log takes, measured within one run.

    PYTHONPATH=. .venv-vllm/0.32.0/bin/python benchmarks/request_log.py

Two separate runs differ by far more than the log costs, so this times the log's own calls instead. The model
is the canary pair, whose steps are about the cheapest that an engine has. No request names its type, so each
takes the slower way of finding it from its prefix.
"""

import os
import random
import tempfile
import time
from collections import Counter
from pathlib import Path
from typing import Any

from alh.canary import MODEL_NAME, pair_paths

REQUESTS = 600
BATCH = 64
TYPES = 12
PREFIX_TOKENS, TAIL_TOKENS, OUTPUT_TOKENS = 1000, 40, 16


def prompts(count: int) -> list[dict[str, list[int]]]:
    chance, vocabulary = random.Random(0), range(264, 1024)
    prefixes = [chance.choices(vocabulary, k=PREFIX_TOKENS) for _ in range(TYPES)]
    return [
        {"prompt_token_ids": chance.choice(prefixes) + chance.choices(vocabulary, k=TAIL_TOKENS)}
        for _ in range(count)
    ]


def measure(log: Path) -> None:
    os.environ.update(
        ALH_REQUEST_LOG=str(log),
        VLLM_ENABLE_V1_MULTIPROCESSING="0",  # the scheduler must be in this process to be timed
        VLLM_NO_USAGE_STATS="1",
        DO_NOT_TRACK="1",
        VLLM_HOST_IP="127.0.0.1",
        GLOO_SOCKET_IFNAME="lo",
        VLLM_CPU_OMP_THREADS_BIND="nobind",
        OMP_NUM_THREADS="1",
        TORCHDYNAMO_DISABLE="1",
        VLLM_LOGGING_LEVEL="ERROR",
    )
    from vllm import LLM, SamplingParams

    from alh.plugin import hooks, register

    spent_s: Counter[str] = Counter()

    def timed(original: Any, fuse: Any, observer: Any, *args: Any, **kwargs: Any) -> None:
        started = time.thread_time()
        original(fuse, observer, *args, **kwargs)
        spent_s[observer.__name__] += time.thread_time() - started

    hooks.wrap(hooks.Fuse, "run", timed)
    register()
    target, draft = pair_paths(MODEL_NAME)
    engine = LLM(
        str(target),
        speculative_config={"method": "eagle3", "model": str(draft), "num_speculative_tokens": 5},
        dtype="float32",
        block_size=32,
        max_model_len=4096,
        max_num_seqs=BATCH,
        kv_cache_memory_bytes=1 << 30,
        gpu_memory_utilization=0.1,
        enable_prefix_caching=True,
        enforce_eager=True,
    )
    sampling = SamplingParams(temperature=0, max_tokens=OUTPUT_TOKENS, ignore_eos=True)
    spent_s.clear()
    started = time.thread_time()
    engine.generate(prompts(REQUESTS), sampling, use_tqdm=False)
    total_s = time.thread_time() - started

    rows = len(log.read_text().splitlines())
    assert rows == REQUESTS, f"the log has {rows} rows for {REQUESTS} requests"
    print(f"engine: {total_s:.1f} CPU-s for {REQUESTS} requests")
    print(f"log:    {spent_s.total() / total_s:.2%} of that")
    print(f"  counting steps:  {spent_s['count_step'] / REQUESTS * 1e6:.0f} us a request")
    print(f"  writing the row: {spent_s['finish'] / REQUESTS * 1e6:.0f} us a request")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        measure(Path(folder) / "requests.jsonl")
