"""Made-up traces, and the plans that replay them."""

import json
from itertools import islice
from pathlib import Path

import pytest

from alh.workload.describe import Extent, describe
from alh.workload.spec import Spec, load_spec
from alh.workload.traces.plan import TracePlan
from alh.workload.traces.room import Room
from alh.workload.traces.rows import TraceSettings

_PUBLIC = Path(__file__).parents[4] / "shared" / "traces"


def public(name):
    if not (_PUBLIC / name).exists():
        pytest.skip("the public traces are not here")
    return _PUBLIC / name


def jsonl(folder, rows, name="trace.txt"):
    (folder / name).write_text("".join(json.dumps(row) + "\n" for row in rows))
    return folder / name


def outline(time, ids, tokens=None, output=20, **fields):
    tokens = 512 * len(ids) if tokens is None else tokens
    return {"timestamp": time, "input_length": tokens, "output_length": output, "hash_ids": ids, **fields}


def chat(*texts, system=None, **fields):
    turns = [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(texts)]
    return {"messages": [{"role": "system", "content": system}] * bool(system) + turns, **fields}


def described(path):
    return describe(load_spec(str(path)), Extent())


def counts(description):
    return {name: each.requests for name, each in description.types.items()}


def plan_of(path, room=None, content="prose", seed=0, spec=None, **settings):
    trace = TraceSettings(path=str(path), **settings)
    return TracePlan(Spec(trace=trace, content=content, **spec or {}), seed, room or Room())


def prompts(plan, count=None):
    return [planned.write() for planned in islice(plan.requests(), count)]
