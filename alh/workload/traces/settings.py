"""The `trace` section of a workload file."""

from typing import Annotated

from msgspec import Meta, Struct

from alh.workload.lengths import MAX_TYPES
from alh.workload.traces.rows import MAX_TOKENS


class TraceSettings(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    path: Annotated[str, Meta(min_length=1)]  # a file or a folder, from the workload file's folder
    speed: Annotated[float, Meta(ge=1e-3, le=1e6)] = 1.0  # divides the trace's own times
    loop: bool = True
    max_types: Annotated[int, Meta(ge=1, le=MAX_TYPES - 1)] = 32  # the pool of the rest is one more
    block_tokens: Annotated[int, Meta(ge=1, le=MAX_TOKENS)] | None = None  # in place of the format's own
    max_tokens: Annotated[int, Meta(ge=1, le=100_000)] = 256  # for a real prompt that sets no limit
    judge_latency: bool = False
