"""What a workload would send, found without a server. Whatever cannot be known is None."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice, takewhile

from msgspec import Struct
from msgspec.structs import replace

from alh.errors import UsageError
from alh.workload.generated import GeneratedPlan
from alh.workload.spec import Spec
from alh.workload.traces.prefixes import SeenBlocks, chain_of
from alh.workload.traces.rows import Outline, TraceSettings
from alh.workload.traces.sample import TraceSample

USUAL_REQUESTS = 1000
MAX_REQUESTS = 1_000_000
_REMEMBERED_BLOCKS = 4_000_000  # more than a run can afford: at most about 600 MB


class TypeDescription(Struct, frozen=True):
    requests: int


class Description(Struct, frozen=True, kw_only=True):
    format: str
    requests: int
    rows: int | None  # of the file. A row may be a conversation
    duration_s: float | None  # from the first request to the last
    input_tokens: int | None
    output_tokens: int | None
    ideal_hit_rate: float | None  # of an unlimited cache that starts empty
    types: dict[str, TypeDescription]  # the busiest first
    notes: list[str]


@dataclass(frozen=True)
class Extent:
    """How much of a workload to describe. With neither, all of a trace."""

    requests: int | None = None
    duration_s: float | None = None

    def __post_init__(self) -> None:
        if self.requests is not None and self.duration_s is not None:
            raise UsageError("give --requests or --duration, not both")
        if self.requests is not None and not 0 < self.requests <= MAX_REQUESTS:
            raise UsageError(f"--requests must be above 0 and at most {MAX_REQUESTS:,}")


@dataclass(frozen=True, slots=True)
class _Request:
    prompt_type: str
    offset_s: float | None
    size: int  # in tokens, or in bytes where those are unknown
    repeated: int | None
    output_tokens: int | None


def describe(spec: Spec, extent: Extent, seed: int = 0) -> Description:
    return _describe_trace(spec.trace, extent) if spec.trace else _describe_generated(spec, extent, seed)


def _describe_trace(settings: TraceSettings, extent: Extent) -> Description:
    """One pass of the file as it is: not scaled to a context, and at its own times."""
    from alh.workload.traces.source import Trace  # brings pyarrow, which other commands do without

    source, seen = Trace(settings), SeenBlocks(_REMEMBERED_BLOCKS)
    sample = TraceSample(source.requests(), settings.max_types)

    def requests() -> Iterator[_Request]:
        first_s = sample.rows[0][0].time_s or 0.0
        for row in source.requests():
            chain = chain_of(row)
            name, repeated = sample.type_of(row, chain), chain.length(seen.add(chain.keys))
            offset_s = None if row.time_s is None else (row.time_s - first_s) / settings.speed
            if isinstance(row, Outline):
                known = None if row.block_ids is None else repeated
                yield _Request(name, offset_s, chain.size, known, row.output_tokens)
            else:
                yield _Request(name, offset_s, chain.size, repeated, None)

    described = _sum_up(source.format, requests(), extent, in_tokens=not sample.is_real)
    described.notes.extend(source.reading.notes)
    if seen.has_forgotten:
        described.notes.append(
            f"The hit rate is a lower bound: blocks were forgotten once {_REMEMBERED_BLOCKS:,} others had been used."
        )
    return replace(described, rows=source.reading.rows if extent == Extent() else None)


def _describe_generated(spec: Spec, extent: Extent, seed: int) -> Description:
    """Written for a tokenizer with a token for each word, and with no warm-up to fill the cache."""
    cold = replace(
        spec,
        warmup=replace(spec.warmup, sends_per_type=0),
        sentinels=replace(spec.sentinels, hot_prompts=0, cold_prompts=0),
    )

    def requests() -> Iterator[_Request]:
        for planned in GeneratedPlan(cold, seed).requests():
            prompt = planned.write()
            size = sum(len(text.encode()) if spec.prompts else text.count(" ") for text in prompt.texts)
            repeated = round(size * prompt.cacheable_share)
            yield _Request(prompt.prompt_type, planned.offset_s, size, repeated, prompt.max_tokens)
            if planned.number == MAX_REQUESTS:
                raise UsageError(
                    f"that is more than {MAX_REQUESTS:,} requests; describe a shorter --duration"
                )

    extent = Extent(requests=USUAL_REQUESTS) if extent == Extent() else extent
    described = _sum_up("generated", requests(), extent, in_tokens=not spec.prompts)
    described.notes.append(f"The workload is endless; these are its first {described.requests:,} requests.")
    return described


def _sum_up(format_name: str, requests: Iterator[_Request], extent: Extent, in_tokens: bool) -> Description:
    def is_in_time(request: _Request) -> bool:
        if extent.duration_s is None:
            return True
        if request.offset_s is None:
            raise UsageError("this workload has no times, since the server sets its pace; use --requests")
        return request.offset_s < extent.duration_s

    types: Counter[str] = Counter()
    size = 0
    repeated = output_tokens = first_s = last_s = None
    for request in islice(takewhile(is_in_time, requests), extent.requests):
        types[request.prompt_type] += 1
        size += request.size
        repeated = _plus(repeated, request.repeated)
        output_tokens = _plus(output_tokens, request.output_tokens)
        first_s, last_s = request.offset_s if first_s is None else first_s, request.offset_s
    share = repeated / size if size and repeated is not None else None
    notes = []
    if not in_tokens and share is not None:
        notes.append(
            f"Only a server can count these prompts' tokens. They have {size:,} bytes, of which {share:.0%} "
            "repeat the start of an earlier prompt."
        )
    return Description(
        format=format_name,
        requests=types.total(),
        rows=None,
        duration_s=None if first_s is None or last_s is None else round(last_s - first_s, 6),
        input_tokens=size if in_tokens else None,
        output_tokens=output_tokens,
        ideal_hit_rate=share if in_tokens else None,
        types={name: TypeDescription(count) for name, count in types.most_common()},
        notes=notes,
    )


def _plus(total: int | None, amount: int | None) -> int | None:
    return total if amount is None else (total or 0) + amount
