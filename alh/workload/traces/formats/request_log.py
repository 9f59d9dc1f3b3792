"""Anything that `alh analyze` reads as requests, replayed by its times, types and lengths."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from alh.errors import UsageError
from alh.logs.request_log import read_log
from alh.model.records import ALL_TRAFFIC, Role
from alh.workload.traces.formats.reading import Reading
from alh.workload.traces.rows import MAX_TOKENS, Outline

_BLOCK_TOKENS = 64


class LoggedTraffic:
    """A log does not say which prompts were alike. So all of a type open alike, for as long as its usual hit."""

    def __init__(self, path: Path, reading: Reading) -> None:
        log = read_log(path)
        is_traffic = log.has_role(Role.TRAFFIC)
        is_whole = is_traffic & (log.prompt_tokens <= MAX_TOKENS) & (log.output_tokens <= MAX_TOKENS)
        if not is_whole.any():
            raise UsageError(f"{path} holds no requests with both `prompt_tokens` and `output_tokens`")
        if lacking := int(is_traffic.sum() - is_whole.sum()):
            reading.remark(
                f"{lacking:,} requests of the log have no lengths, as failed ones do, and are left out."
            )
        rows = np.flatnonzero(is_whole)
        times = np.fmin(log.due_at, log.timestamp)[rows]
        rows = rows[np.argsort(times, kind="stable")]
        self._times, self._types = np.sort(times), log.prompt_type[rows]
        self._lengths = np.stack([log.prompt_tokens[rows], log.output_tokens[rows]], axis=1).astype(int)
        hits = np.where(log.cacheable_tokens >= 0, log.cacheable_tokens, log.cached_tokens)[rows]
        by_type: dict[str, list[float]] = {}
        for name, tokens in zip(self._types[hits >= 0], hits[hits >= 0], strict=True):
            by_type.setdefault(name, []).append(tokens)
        self._prefixes = {
            name: (number, int(np.median(tokens))) for number, (name, tokens) in enumerate(by_type.items())
        }

    def requests(self) -> Iterator[Outline]:
        for time_s, name, (input_tokens, output_tokens) in zip(
            self._times, self._types, self._lengths, strict=True
        ):
            ids = None
            if name in self._prefixes:
                number, tokens = self._prefixes[name]
                ids = range(
                    number * MAX_TOKENS, number * MAX_TOKENS + min(tokens, input_tokens) // _BLOCK_TOKENS
                )
            yield Outline(
                time_s=float(time_s),
                input_tokens=int(input_tokens),
                output_tokens=int(output_tokens),
                label=None if name == ALL_TRAFFIC else name,
                block_ids=ids,
                block_tokens=_BLOCK_TOKENS,
            )
