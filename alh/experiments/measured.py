"""What a stored run says of its traffic: the verdict, and the columns that experiments look at for themselves."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np

from alh.errors import UsageError
from alh.model.batch import Bools, Requests
from alh.model.records import Event, EventKind, Role
from alh.model.verdict import RequestCounts, Verdict
from alh.report.files import ReportFiles
from alh.run.analyze import analyze
from alh.run.inputs import open_input
from alh.store.run import StoredRun

_COLUMNS = (
    "timestamp", "due_at", "role", "prompt_type", "prompt_id", "prompt_tokens", "cached_tokens", "output_tokens",
    "spec_steps", "accepted_tokens", "counts_estimated", "ttft_s", "latency_s", "answer_correct", "error",
)  # fmt: skip


@dataclass(frozen=True)
class Measured:
    path: Path  # of a run folder, or of a log
    requests: Requests  # the traffic, with what was due and never sent
    policy_name: str | None = None
    slos: Sequence[str] = ()
    columns: Sequence[str] = ()
    doubts: Sequence[str] = ()  # what a log holds and could not give

    @classmethod
    def read(
        cls, path: Path, policy_name: str | None = None, slos: Sequence[str] = (), columns: Sequence[str] = ()
    ) -> "Measured":
        source, parts = open_input(path, columns), []
        events: list[Event] = []
        for batch in source.batches():
            events += batch.events
            kept = batch.requests.has_role(Role.TRAFFIC) | batch.requests.has_role(Role.UNSENT)
            parts.append({name: getattr(batch.requests, name)[kept] for name in _COLUMNS})
        if not parts:
            raise UsageError(f"{path} holds no requests")
        whole = {name: np.concatenate([part[name] for part in parts]) for name in _COLUMNS}
        if any(event.kind is EventKind.COUNTS_UNUSABLE for event in events):
            del whole["spec_steps"]
        doubts = [event.message for event in events if event.signal]
        place = source.folder if isinstance(source, StoredRun) else path
        return cls(place, Requests.from_columns(whole), policy_name, slos, columns, doubts)

    @cached_property
    def verdict(self) -> Verdict:
        return analyze([self.path], None, self.policy_name, ReportFiles(), self.slos, self.columns)

    @property
    def acceptance_length(self) -> float | None:
        r = self.requests[answered(self.requests) & self.requests.has_drafts]
        return float(1 + r.accepted_tokens.sum() / r.spec_steps.sum()) if len(r) else None

    @property
    def cache_hit_rate(self) -> float | None:
        r = self.requests[answered(self.requests) & self.requests.reports_hits]
        return float(r.cached_tokens.sum() / r.prompt_tokens.sum()) if len(r) else None


def answered(r: Requests) -> Bools:
    return r.ok & r.has_role(Role.TRAFFIC)


def total(counts: Sequence[RequestCounts]) -> RequestCounts:
    return RequestCounts(
        **{name: sum(getattr(each, name) for each in counts) for name in RequestCounts.__struct_fields__}
    )
