"""Requests as a server of known speed would have answered them, and a tiny workload for live tests."""

import heapq

import numpy as np

from alh.model.records import RequestRecord
from tests.analysis.soaks import START

WORKLOAD = """
api: completions
types: { count: 2, hot: 1 }
tokens: { shared: 20, hot_type: 20, cold_type: 20, fresh: 30, output: 8 }
arrivals: { clients: 2 }
warmup: { sends_per_type: 1 }
"""


def workload_in(folder):
    (path := folder / "workload.yaml").write_text(WORKLOAD)
    return path


def queued(rate, count, slots, service_s, seed=0):
    """Poisson arrivals at so many slots."""
    free_at, records = [0.0] * slots, []
    for number, at in enumerate(
        np.sort(np.random.default_rng(seed).uniform(0, count / rate, count)).tolist()
    ):
        wait_s = max(free_at[0] - at, 0)
        heapq.heapreplace(free_at, at + wait_s + service_s)
        times = {"timestamp": START + at, "ttft_s": wait_s + service_s / 4, "latency_s": wait_s + service_s}
        records.append(RequestRecord(prompt_id=number, output_tokens=10, **times))
    return records
