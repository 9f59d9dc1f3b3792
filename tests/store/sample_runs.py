"""Small runs with known figures."""

import numpy as np

from alh.model.records import RequestRecord, RunInfo
from alh.store.run import RunWriter

START = 1_780_000_000.0
AWKWARD_NAMES = [
    "=HYPERLINK(A1)",
    "-1",
    "'=quoted",
    "'tis",
    " padded ",
    "\ttab",
    'a,"b";c|d',
    "two\r\nlines",
    "NA",
    "007",
    "#general",
    "日本語 🙂",
    "<script>document.title='hacked'</script>",
    '"><img src=x>',
    "$x^$ ]]> &amp; `*a*` [b](c) www.example.com",
    "bell\x07",
]


def run_info(**changes):
    settings = {
        "alh_version": "1.0",
        "started_at": START,
        "duration_s": 600.0,
        "seed": 7,
        "workload_name": "sample",
        "workload": {"policy": {}},
        "prompts_digest": "prompts",
        "workload_digest": "workload",
        "url": "http://127.0.0.1:8000",
        "model": "canary",
    }
    return RunInfo(**settings | changes)


def store(folder, records, **info):
    with RunWriter(folder, run_info(**info)) as writer:
        writer.append(records)
    return folder


def traffic(count=2000, names=("a", "b"), accepted=lambda name, time_s: 26, seconds=600, seed=0):
    """Requests of 13 steps that accept about `accepted` tokens, so AL 3 by default."""
    rng = np.random.default_rng(seed)
    records = []
    for i, time_s in enumerate(np.linspace(0, seconds, count, endpoint=False).tolist()):
        name = names[i % len(names)]
        records.append(
            RequestRecord(
                timestamp=START + time_s,
                prompt_type=name,
                prompt_id=i,
                prompt_tokens=1000,
                cached_tokens=800,
                cacheable_tokens=800,
                output_tokens=41,
                spec_steps=13,
                accepted_tokens=int(rng.binomial(52, accepted(name, time_s) / 52)),
                ttft_s=0.05,
                latency_s=0.25,
            )
        )
    return records


def as_lists(*pieces):
    """Columns that compare equal, with None for NaN."""
    return {
        name: [None if v != v else v for piece in pieces for v in getattr(piece, name).tolist()]
        for name in RequestRecord.__struct_fields__
    }
