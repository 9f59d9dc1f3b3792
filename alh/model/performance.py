"""How fast the traffic was served. These types are part of the JSON that `--json` prints."""

from enum import StrEnum

from msgspec import Struct


class Timing(StrEnum):
    """What is timed. With `_s`, each is a field of `Performance`."""

    TTFT = "ttft"
    TIME_PER_OUTPUT_TOKEN = "time_per_output_token"
    CHUNK_GAP = "chunk_gap"
    LATENCY = "latency"
    QUEUED = "queued"

    @property
    def label(self) -> str:
        labels = {
            Timing.TTFT: "time to first token",
            Timing.CHUNK_GAP: "gap between chunks",
            Timing.QUEUED: "queued in alh",
        }
        return labels.get(self, self.replace("_", " "))


class Distribution(Struct, frozen=True, kw_only=True):
    count: int
    mean: float
    p50: float
    p90: float
    p95: float
    p99: float


class Performance(Struct, frozen=True, kw_only=True):
    """Of the successful requests of the traffic. A figure that the records cannot give is None."""

    duration_s: float  # from the first send to the last answer, less the time for which the run was stopped
    requests_per_s: float | None
    output_tokens_per_s: float | None
    prompt_tokens_per_s: float | None
    goodput_rps: float | None  # of the requests that kept within the limit of every SLO, if there is one
    ttft_s: Distribution | None
    time_per_output_token_s: Distribution | None
    chunk_gap_s: Distribution | None
    latency_s: Distribution | None
    queued_s: Distribution | None  # from due to sent, which is part of none of the above

    def of(self, timing: Timing) -> Distribution | None:
        distribution: Distribution | None = getattr(self, f"{timing}_s")
        return distribution
