"""One step of a sweep: its figures, and whether the server met the load."""

import math
from collections.abc import Iterator

import numpy as np
from msgspec import Struct

from alh.durations import format_latency
from alh.experiments.bench import Sent, load_name
from alh.experiments.measured import Measured, answered
from alh.model.batch import Requests
from alh.model.performance import Performance
from alh.model.policy import Policy
from alh.model.verdict import CoverageState, RequestCounts, Signal
from alh.workload.spec import Arrivals

_BUSY_SHARE = 0.9  # of one core, which is all that the sender can use
_LATE_S = 0.1  # for a tenth of the requests
_LEAST_BACKLOG = 0.02  # of the requests
_CHANCE_BACKLOG = 0.75  # times the root of their number; random arrivals seldom leave more


class Step(Struct, frozen=True, kw_only=True):
    load: str
    rate_rps: float | None  # that an open loop offered
    clients: int | None
    meets_slos: bool
    problems: list[str]  # why it does not, in sentences
    client_limit: str | None  # how alh itself held the load back, if it did
    requests: RequestCounts
    performance: Performance | None
    acceptance_length: float | None
    cache_hit_rate: float | None
    run: str  # its folder

    @property
    def served_rps(self) -> float:
        return (self.performance and self.performance.requests_per_s) or 0.0

    @property
    def latency_s(self) -> float:
        """The median, or 0 if nothing was answered."""
        return self.performance.latency_s.p50 if self.performance and self.performance.latency_s else 0.0


def judge_step(
    measured: Measured, arrivals: Arrivals, sent: Sent, policy: Policy, may_overload: bool
) -> Step:
    """`may_overload` is false for a rate that the server has been seen to exceed, whose queue grows only by chance."""
    verdict = measured.verdict
    problems = list(_problems(measured, policy))
    if arrivals.rate and may_overload and (growth := _queue_growth(measured.requests)):
        problems.append(
            f"The server did not keep up: each second, requests took {format_latency(growth)} longer."
        )
    client_limit = _client_limit(measured, arrivals, sent) or _stalls(measured, arrivals)
    if verdict.requests.unsent and not client_limit:
        problems.append(
            f"{verdict.requests.unsent:,} requests were dropped, with `arrivals.max_in_flight` waiting."
        )
    return Step(
        load=load_name(arrivals),
        rate_rps=arrivals.rate,
        clients=arrivals.clients,
        # A closed loop's throughput is what it is. An open loop that was held back has not tried its rate.
        meets_slos=not (problems or (arrivals.rate and client_limit)),
        problems=problems,
        client_limit=client_limit,
        requests=verdict.requests,
        performance=verdict.performance,
        acceptance_length=measured.acceptance_length,
        cache_hit_rate=measured.cache_hit_rate,
        run=str(measured.path),
    )


def _problems(measured: Measured, policy: Policy) -> Iterator[str]:
    verdict, r = measured.verdict, measured.requests
    counts = verdict.requests
    if counts.failed > policy.minimum_effect.errors * counts.sent:
        yield f"{counts.failed:,} of {counts.sent:,} requests failed, the last with: {r.error[~r.ok][-1]}."
    yield from (f.message for f in verdict.findings if f.signal is Signal.SLO)
    if counts.ok and not any(finding.signal is Signal.SLO for finding in verdict.findings):
        yield from (
            c.detail
            for c in verdict.coverage
            if c.signal is Signal.SLO and c.state is CoverageState.UNCHECKED
        )


def _client_limit(measured: Measured, arrivals: Arrivals, sent: Sent) -> str | None:
    performance = measured.verdict.performance
    if sent.busy_share > _BUSY_SHARE:
        return f"alh was the limit: sending took {sent.busy_share:.0%} of a core."
    if arrivals.rate and performance and performance.queued_s and performance.queued_s.p90 > _LATE_S:
        return f"alh was the limit: a tenth of the requests left over {format_latency(performance.queued_s.p90)} late."
    return None


def _stalls(measured: Measured, arrivals: Arrivals) -> str | None:
    """A pause of alh's that holds back a send also holds back a read, and so may be why an SLO was missed."""
    verdict = measured.verdict
    missed = [
        each for each in verdict.findings if each.signal is Signal.SLO and each.current and each.baseline
    ]
    if not (arrivals.rate and missed and verdict.performance and (queued := verdict.performance.queued_s)):
        return None
    excess_s = (missed[0].current or 0) - (missed[0].baseline or 0)
    if queued.p99 > max(_LATE_S, excess_s):
        return f"alh may have been the limit: it was held up for {format_latency(queued.p99)} at times."
    return None


def _queue_growth(requests: Requests) -> float | None:
    """The seconds by which a request's wait grew each second, from the first quarter to the last, if not by chance."""
    r = requests[answered(requests) & (requests.ttft_s >= 0)]
    if len(r) < 8:
        return None
    r = r[np.argsort(r.timestamp)]
    # As if all answers were of one length, since lengths vary more than a queue does.
    waits_s = np.where(
        r.output_tokens > 1,
        r.ttft_s + r.time_per_token_s * (np.median(np.nan_to_num(r.output_tokens)) - 1),
        r.latency_s,
    )
    quarter = len(r) // 4
    longer_s, later_s = (
        np.median(each[-quarter:]) - np.median(each[:quarter]) for each in (waits_s, r.timestamp)
    )
    least = max(_LEAST_BACKLOG, _CHANCE_BACKLOG / math.sqrt(len(r)))
    return float(longer_s / later_s) if longer_s > least * later_s > 0 else None
