"""What vLLM's log says, from `v1/metrics/loggers.py` and `v1/spec_decode/metrics.py` of 0.9 to 0.35.

Fields have come and changed places between releases, so each is found by its name.
"""

import re

from msgspec import Struct

# How each message that is read begins.
OPENING = re.compile(
    r"(?:Engine \d+: |\d+ Engines Aggregated: )?Avg prompt throughput: |SpecDecoding metrics: |Speculative metrics: "
    r"|Initializing a V1 LLM engine|EngineCore encountered a fatal error"
)
_FIELD = re.compile(r"(?:^|[:,] )([A-Z][A-Za-z -]+): (\d{1,12}(?:\.\d+)?)(?:%| tokens| reqs|(?=,))")
_RATES = re.compile(r"Per-position acceptance rate: ((?:\d\.\d{3}(?:, |$))+)")
_WHOLE = re.compile(r"(?:%\.?| reqs|metrics: Draft acceptance.*\d\.\d{3})$")
_ROUNDING = 0.0051  # of the mean acceptance length


class Stats(Struct, frozen=True, tag=True):
    """An engine's line, every 10 s by default. Once idle, it has one line of zeros and then no more."""

    engine: str
    prompt_tokens_per_s: float  # in later releases, only those that missed the cache
    output_tokens_per_s: float
    running: float
    waiting: float
    kv_cache_usage: float
    hit_rate: float | None  # over the last 1,000 requests, and not over the interval
    external_hit_rate: float | None  # the same, of the tokens that missed

    @property
    def is_still(self) -> bool:
        return not (self.prompt_tokens_per_s or self.output_tokens_per_s)


class Drafts(Struct, frozen=True, tag=True):
    """Follows the `Stats` of an engine that verified drafts in that interval."""

    steps: float
    drafted: float
    accepted: float
    by_position: tuple[float, ...]  # the share of the steps that accepted each


class Started(Struct, frozen=True, tag=True):
    speculates: bool
    has_cache: bool  # without one, most releases print a hit rate of 0.0%


class Died(Struct, frozen=True, tag=True):
    pass


class Answers(Struct, frozen=True, tag=True):
    """Some lines of the access log."""

    count: int
    server_errors: int


Message = Stats | Drafts | Started | Died | Answers


def parse_message(text: str) -> Message | None:
    """Of a text that starts with `OPENING`. None if it is cut short, or in a form that alh does not know."""
    if text.startswith("Initializing"):
        return Started(
            "speculative_config=SpeculativeConfig(" in text, "enable_prefix_caching=False" not in text
        )
    if text.startswith("EngineCore"):
        return Died()
    fields = {name: float(value) for name, value in _FIELD.findall(text)}
    try:
        if not _WHOLE.search(text):
            return None
        return _drafts(text, fields) if text.startswith("Spec") else _stats(text, fields)
    except KeyError:
        return None


def _stats(text: str, fields: dict[str, float]) -> Stats:
    def share(name: str) -> float | None:
        return min(fields[name] / 100, 1.0) if name in fields else None

    rank = re.match(r"Engine (\d{1,6})", text)
    device = re.search(r"\w+ KV cache usage", text)
    return Stats(
        engine=str(int(rank[1])) if rank else "0",
        prompt_tokens_per_s=fields["Avg prompt throughput"],
        output_tokens_per_s=fields["Avg generation throughput"],
        running=fields["Running"],
        waiting=fields["Pending" if "Pending" in fields else "Waiting"],
        kv_cache_usage=fields[device[0] if device else ""] / 100,
        hit_rate=share("Prefix cache hit rate"),
        external_hit_rate=share("External prefix cache hit rate"),
    )


def _drafts(text: str, fields: dict[str, float]) -> Drafts | None:
    length, accepted, drafted = (fields[name] for name in ("Mean acceptance length", "Accepted", "Drafted"))
    if not (found := _RATES.search(text)):
        return None
    rates = tuple(map(float, found[1].rstrip(", ").split(", ")))
    # The line has no count of steps. It is exact where every draft was whole, and else as the rates are rounded.
    steps = drafted / len(rates)
    if sum(rates) and not (steps.is_integer() and abs(steps * (length - 1) - accepted) <= steps * _ROUNDING):
        steps = accepted / sum(rates)
    return Drafts(steps, drafted, accepted, rates)
