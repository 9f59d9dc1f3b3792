"""Compares request logs and other tools' results, which do not say what prompt each request had.

Each type's requests are paired in the order of their sending. Where a pair's prompts differ after all, that widens
the intervals and biases nothing, as long as both logs draw on like prompts at a like load. So that is checked.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from alh.errors import UsageError
from alh.experiments.bench import Ending
from alh.experiments.compare.result import Comparison, compare_at, conclude
from alh.experiments.measured import Measured, answered
from alh.model.batch import Floats, Requests
from alh.model.policy import Policy
from alh.model.verdict import Outcome
from alh.run.analyze import load_policy

_LIKE_LENGTH = 0.05
_LIKE_LOAD = 0.1
_STANDARD_ERRORS = 3
_NOTE = "Logs do not name their prompts, so each type's requests are paired in the order that they were sent."


def compare_logs(
    paths: Sequence[Path], policy_name: str | None, slos: Sequence[str], columns: Sequence[str], blocks: int
) -> Comparison:
    for path in paths:
        if path.exists() and not (path.is_file() or path.is_dir()):
            raise UsageError(f"{path} is a pipe, and compare reads each log twice; save it as a file")
    policy = (load_policy(policy_name) if policy_name else Policy()).with_slos(slos)
    first, *others = logs = [Measured.read(path, policy_name, slos, columns) for path in paths]
    for other in others:
        if reason := _why_unlike(first.requests, other.requests):
            raise UsageError(
                f"cannot compare {other.path} with {first.path}: {reason}. "
                "`alh analyze --baseline` allows for load and length"
            )
    numbered = [replace(log, requests=_numbered(log.requests, first.requests)) for log in logs]
    load = f"{_rate(first.requests):.3g} requests/s"
    arms = compare_at(load, list(map(str, paths)), numbered, policy, blocks, policy.false_alarm_rate)
    doubt = next((doubt for log in logs for doubt in log.doubts), None)
    return conclude(arms, policy, 0, [_NOTE], Ending(Outcome.INCONCLUSIVE, doubt) if doubt else None)


def _numbered(requests: Requests, reference: Requests) -> Requests:
    """Those that have a partner in the reference, with its place there as their `prompt_id`."""
    requests = requests[np.argsort(requests.timestamp, kind="stable")]
    types = reference.prompt_type[np.argsort(reference.timestamp, kind="stable")]
    places = np.full(len(requests), np.nan)
    for name in set(types):
        ours, theirs = np.flatnonzero(requests.prompt_type == name), np.flatnonzero(types == name)
        places[ours[: len(theirs)]] = theirs[: len(ours)]
    return requests.with_columns(prompt_id=places)[places >= 0]


def _why_unlike(a: Requests, b: Requests) -> str | None:
    if not (len(a) and len(b)):
        return "one of them has no traffic"
    for what, column in (("prompts", "prompt_tokens"), ("answers", "output_tokens")):
        ours, theirs = (tokens[answered(r) & (tokens > 0)] for r in (a, b) for tokens in [getattr(r, column)])
        if len(ours) and len(theirs) and _means_differ(ours, theirs):
            return f"their {what} have {theirs.mean():,.0f} and {ours.mean():,.0f} tokens on average"
    # A fixed rate keeps the rate, and a fixed number of clients keeps the requests in flight.
    chance = _STANDARD_ERRORS * math.sqrt(1 / len(a) + 1 / len(b))
    has_like_rate = math.isclose(_rate(a), _rate(b), rel_tol=max(_LIKE_LOAD, chance))
    in_flight = [_rate(r) * np.nan_to_num(r.latency_s).mean() for r in (a, b)]
    if has_like_rate or (all(in_flight) and math.isclose(*in_flight, rel_tol=_LIKE_LOAD)):
        return None
    return f"their loads differ ({_rate(b):.3g} and {_rate(a):.3g} requests/s), which alone changes latency"


def _means_differ(a: Floats, b: Floats) -> bool:
    chance = _STANDARD_ERRORS * math.sqrt(a.var() / len(a) + b.var() / len(b))
    return bool(abs(a.mean() - b.mean()) > max(_LIKE_LENGTH * a.mean(), chance))


def _rate(r: Requests) -> float:
    return len(r) / max(float(r.observed_at.max() - r.timestamp.min()), 1e-3)
