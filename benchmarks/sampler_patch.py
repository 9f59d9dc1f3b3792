"""The `sampler` patch in vLLM's terms.

    python -m benchmarks.sampler_patch draws UNPACKED_VLLM_WHEEL
    python -m benchmarks.sampler_patch steps URL URL... [--rows 40,256] [--turns 8]

`draws` needs a GPU. It tests the patched call's distribution against the softmax, and times it against vLLM's.
`steps` times whole decode steps on servers that take turns, each against the first.
"""

import argparse
import json
import time
from pathlib import Path
from urllib.request import Request, urlopen

import numpy as np
from scipy import stats

VOCABULARY = 151_936
STEPS = 128


def draws(options):
    import torch

    from alh.plugin.sampler.kernel import draw_for_requests
    from benchmarks.sampler import load_vllm, make_inputs, time_us

    gumbel_sample = load_vllm(options.vllm)
    calls = {
        "vLLM": lambda *tensors: gumbel_sample(*tensors, apply_temperature=False, is_drafting=False),
        "vLLM, FP64": lambda *tensors: gumbel_sample(
            *tensors, apply_temperature=False, is_drafting=False, use_fp64=True
        ),
        "patch": draw_for_requests,
    }
    torch.manual_seed(0)
    rows, row = 2000, 3 * torch.randn(VOCABULARY, device="cuda")
    logits, each = row.expand(rows, -1), torch.arange(rows, device="cuda")
    requests, warm = each.int(), torch.full((rows,), 0.7, device="cuda")
    expected = (100 * rows * row.double().softmax(0)).cpu().numpy()
    for name, call in calls.items():  # neighbouring seeds and positions, where a weak key would show
        tokens = torch.cat(
            [call(logits, requests, warm, each, torch.full_like(each, at)) for at in range(100)]
        )
        counts, common = np.bincount(tokens.cpu().numpy(), minlength=VOCABULARY), expected >= 10
        pooled = [np.append(values[common], values[~common].sum()) for values in (counts, expected)]
        print(
            f"{name}: p = {stats.chisquare(*pooled).pvalue:.3f} over {len(tokens):,} draws and {common.sum():,} tokens"
        )
    greedy = draw_for_requests(logits, requests, 0 * warm, each, each)
    padding = draw_for_requests(logits, torch.full_like(requests, -1), warm, each, each)
    whole = draw_for_requests(logits, requests, warm, each, each)
    alone = draw_for_requests(logits[:1], requests[7:8], warm, each, each[7:8])
    print(
        "greedy rows and padding get the argmax:", bool((torch.cat([greedy, padding]) == row.argmax()).all())
    )
    print("a request draws the same alone and in a batch:", bool(alone[0] == whole[7]))
    for count in (40, 256):
        inputs, tensors = (
            make_inputs(count, VOCABULARY, torch.bfloat16),
            (requests[:count], warm, each, each[:count]),
        )
        times = {name: time_us(lambda x, f=call, t=tensors: f(x, *t), inputs) for name, call in calls.items()}
        print(f"{count} rows, µs:", ", ".join(f"{name} {each_us:.1f}" for name, each_us in times.items()))


def step_s(url, rows):
    """One request holds the whole batch, and nothing is streamed, so that the engine sets the pace."""
    prompts = [[5 + number] for number in range(rows)]
    body = {"prompt": prompts, "max_tokens": STEPS, "ignore_eos": True, "temperature": 1.0}
    request = Request(
        f"{url}/v1/completions", json.dumps(body).encode(), {"Content-Type": "application/json"}
    )
    started_at = time.perf_counter()
    with urlopen(request, timeout=120) as response:
        tokens = json.load(response)["usage"]["completion_tokens"]
    return (time.perf_counter() - started_at) * rows / tokens


def steps(options):
    for rows in map(int, options.rows.split(",")):
        times = {url: [] for url in options.urls}
        for turn in range(options.turns + 1):
            for url in options.urls[:: -1 if turn % 2 else 1]:
                times[url].append(step_s(url, rows))
        first, *others = (np.array(each[1:]) for each in times.values())  # the first turn compiles kernels
        print(f"{rows} rows: {options.urls[0]} takes {1000 * first.mean():.3f} ms a step")
        for url, each in zip(options.urls[1:], others, strict=True):
            change = each / first - 1
            low, high = stats.ttest_1samp(change, 0).confidence_interval()
            print(
                f"  {url}: {1000 * each.mean():.3f} ms, {change.mean():+.1%} ({low:+.1%} to {high:+.1%})",
                flush=True,
            )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parts = parser.add_subparsers(required=True)
    part = parts.add_parser("draws")
    part.add_argument("vllm", type=Path)
    part.set_defaults(run=draws)
    part = parts.add_parser("steps")
    part.add_argument("urls", nargs="+")
    part.add_argument("--rows", default="40,256")
    part.add_argument("--turns", type=int, default=8)
    part.set_defaults(run=steps)
    arguments = parser.parse_args()
    arguments.run(arguments)
