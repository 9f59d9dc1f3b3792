"""The GPU sampling kernel against vLLM's, and against reading the logits once. Prints a table in µs.

    python benchmarks/sampler.py UNPACKED_VLLM_WHEEL [--vocabulary N]

Each side is timed in a CUDA graph with all of its launches, over inputs that take turns and together are
many times the size of the L2 cache.
"""

import argparse
import runpy
import sys
from functools import partial
from importlib.metadata import distributions
from itertools import product
from pathlib import Path
from statistics import median
from types import SimpleNamespace
from unittest.mock import patch

import torch
import triton
import triton.language as tl

from alh.engine.faults.fp64_sampler import Fp64Sampler
from alh.plugin.sampler import kernel

CASES = [(rows, dtype) for dtype in (torch.float32, torch.bfloat16) for rows in (1, 40, 240, 1024)]
INPUT_BYTES = 2**31
MOST_INPUTS = 1000
REPLAYS = 15


@triton.jit
def _read(values, sums, count, block: tl.constexpr, eviction: tl.constexpr):
    offsets = tl.program_id(0) * block + tl.arange(0, block)
    loaded = tl.load(values + offsets, offsets < count, 0, eviction_policy=eviction)
    tl.store(sums + tl.program_id(0), tl.sum(loaded))


def read_once(logits, block, warps, eviction):
    """One launch that adds up the logits' bits as integers, the least work that keeps the loads."""
    words = logits.view(-1)[: logits.numel() // 2 * 2].view(torch.int32)
    sums = words.new_empty(triton.cdiv(len(words), block))
    _read[(len(sums),)](words, sums, len(words), block, eviction, num_warps=warps)


def load_vllm(folder):
    """Its `gumbel_sample`, without the rest of vLLM. The module left out serves only a cache of draft logits."""
    stand_ins = {
        "vllm.triton_utils": SimpleNamespace(triton=triton, tl=tl),
        "vllm.v1.worker.gpu.spec_decode.draft_logits": SimpleNamespace(draft_logits_row=None),
    }
    with patch.dict(sys.modules, stand_ins):
        return runpy.run_path(str(folder / "vllm/v1/worker/gpu/sample/gumbel.py"))["gumbel_sample"]


def make_inputs(rows, vocabulary, dtype):
    count = min(MOST_INPUTS, triton.cdiv(INPUT_BYTES, rows * vocabulary * dtype.itemsize))
    return [3 * torch.randn(rows, vocabulary, device="cuda", dtype=dtype) for _ in range(count)]


def time_us(function, inputs):
    function(inputs[0])
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for logits in inputs:
            function(logits)
    times = []
    for _ in range(REPLAYS):
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        graph.replay()  # keeps the GPU busy while the timed replay is launched
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        times.append(1000 * start.elapsed_time(end) / len(inputs))
    return median(times)


def quickest_read_us(inputs):
    shapes = (1024, 1), (1024, 4), (2048, 4), (4096, 4), (4096, 8), (8192, 8), (16384, 16)
    return min(
        time_us(partial(read_once, block=block, warps=warps, eviction=eviction), inputs)
        for (block, warps), eviction in product(shapes, ("", "evict_first"))
    )


def measure(gumbel_sample, rows, vocabulary, dtype):
    inputs = make_inputs(rows, vocabulary, dtype)
    temperature = torch.full((rows,), 0.8, device="cuda")
    keys, each_row = torch.randint(2**62, (rows,), device="cuda"), torch.arange(rows, device="cuda")

    def vllm(logits, **options):
        return gumbel_sample(logits, each_row, temperature, keys, each_row, is_drafting=False, **options)

    ours = time_us(lambda logits: kernel.draw(logits, temperature, keys), inputs)
    # vLLM's sampler divides by the temperature in an earlier pass, which is not charged to it here.
    theirs = time_us(partial(vllm, apply_temperature=False), inputs)
    their_fp64 = time_us(partial(vllm, apply_temperature=False, use_fp64=True), inputs)
    fault = time_us(lambda logits: Fp64Sampler().draw(logits, temperature, keys), inputs[:16])
    read = quickest_read_us(inputs)
    times = " | ".join(f"{each:,.1f}" for each in (fault, their_fp64, theirs, ours, read))
    return f"| {rows:,} | {str(dtype).removeprefix('torch.')} | {times} | {theirs / ours:.2f} | {ours / read:.2f} |"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("vllm", type=Path, help="the folder that a vLLM wheel was unzipped into")
    parser.add_argument("--vocabulary", type=int, default=151_936)
    args = parser.parse_args()
    wheel = next(iter(distributions(name="vllm", path=[str(args.vllm)])), None)
    if wheel is None:
        parser.error(f"{args.vllm} holds no unzipped vLLM wheel")
    if not torch.cuda.is_available():
        parser.error("torch sees no CUDA GPU")
    gumbel_sample = load_vllm(args.vllm)
    versions = f"torch {torch.__version__}, Triton {triton.__version__}, vLLM {wheel.version}"
    print(f"{torch.cuda.get_device_name()}, {versions}, vocabulary {args.vocabulary:,}\n")
    print(
        "| Rows | Logits | `fp64-sampler` | vLLM, FP64 | vLLM | alh | Read once | vLLM / alh | alh / read |"
    )
    print("|--:|---|" + "--:|" * 7)
    for rows, dtype in CASES:
        print(measure(gumbel_sample, rows, args.vocabulary, dtype), flush=True)


if __name__ == "__main__":
    main()
