"""Adds a log's messages up into the counters that a scrape of each engine would have given."""

from collections.abc import Iterator
from statistics import median_low

from msgspec import Struct
from msgspec.structs import replace

from alh.durations import format_duration
from alh.logs.columns import Remark
from alh.logs.vllm_log.lines import Entry
from alh.logs.vllm_log.messages import Answers, Died, Drafts, Started, Stats
from alh.model.records import Event, EventKind, Record, Scrape
from alh.model.verdict import Signal

_USUAL_INTERVAL_S = 10.0  # VLLM_LOG_STATS_INTERVAL
_GAPS_KEPT = 5
_TOGETHER_S = 0.99  # the lines of one interval, but for a second that turns between them
_LOST_LINES = 2  # in a row
_HANG_S = 300.0  # longer than any prefill
_DRAFT_COUNTERS = ("spec_steps", "draft_tokens", "accepted_tokens")


class _Interval(Struct):
    at: float
    stats: Stats | None  # None in a log that was cut down to the lines on drafts


class _Engine(Struct):
    last: Scrape
    stats: Stats | None = None
    gaps_s: list[float] = []

    @property
    def is_stuck(self) -> bool:
        return bool(self.stats and self.stats.is_still and (self.stats.running or self.stats.waiting))


class _Server(Struct):
    engines: dict[str, _Engine] = {}
    started: Started = Started(speculates=False, has_cache=True)
    started_at: float | None = None
    interval: _Interval | None = None  # the one whose drafts may follow
    rises: dict[str, float] = {}  # that no scrape holds yet
    undrafted: dict[str, int] = {}  # each engine's latest intervals with tokens and no line on drafts


class Engines(Struct):
    """Takes entries in order of time. A watch stores it."""

    servers: dict[str, _Server] = {}
    hang: str = ""
    _due_at: float = 0.0

    def add(self, entry: Entry) -> Iterator[Record]:
        if entry.at > self._due_at:
            yield from self.flush(entry.at - 1 - _TOGETHER_S)
            self._due_at = entry.at + _TOGETHER_S
        at, source = entry.at, entry.source
        server = self.servers.get(source) or self.servers.setdefault(source, _Server())
        match entry.message:
            case Stats() as stats:
                yield from self._close(source, server)
                server.interval = _Interval(at, stats)
            case Drafts() as drafts:
                if server.interval and not server.interval.stats:
                    yield from self._close(source, server)
                _rise(
                    server,
                    spec_steps=drafts.steps,
                    draft_tokens=drafts.drafted,
                    accepted_tokens=drafts.accepted,
                )
                if not any(engine.stats for engine in server.engines.values()):
                    server.interval = server.interval or _Interval(at, None)
            case Answers() as answers:
                _rise(server, http_responses=answers.count, http_server_errors=answers.server_errors)
            case Started() as started:
                yield from self._close(source, server)
                for engine in server.engines.values():
                    self._note_hang(source, engine, at)
                self.servers[source] = _Server(started=started, started_at=at)
            case Died():
                message = f"{source or 'The engine'} died of a fatal error."
                yield Event(observed_at=at, kind=EventKind.ENGINE_EXITED, message=message)

    def flush(self, until: float = float("inf")) -> Iterator[Record]:
        """The scrapes of intervals whose lines have all come."""
        for source, server in self.servers.items():
            if server.interval and server.interval.at <= until:
                yield from self._close(source, server)

    @property
    def is_busy(self) -> bool:
        """Whether vLLM, if it is well, has another line to write."""
        engines = (engine for server in self.servers.values() for engine in server.engines.values())
        newest = max(engines, key=lambda engine: engine.last.observed_at, default=None)
        return bool(newest and newest.stats and (newest.is_stuck or not newest.stats.is_still))

    def doubt(self) -> Remark:
        """With no message if there is none. A stuck engine logs no more than an idle one, so it is never sure."""
        stuck = (
            f"The last line of {source or 'the engine'} has requests and no tokens."
            for source, server in self.servers.items()
            if any(engine.is_stuck for engine in server.engines.values())
        )
        problem = self.hang or next(stuck, "")
        advice = "It may have hung, since vLLM then logs nothing. `alh watch --url` can tell."
        return Remark(problem and f"{problem} {advice}", Signal.STALL)

    def _close(self, source: str, server: _Server) -> Iterator[Scrape]:
        if not (interval := server.interval):
            return
        at, stats, rises = interval.at, interval.stats, server.rises
        server.interval, server.rises = None, {}
        name = stats.engine if stats else "0"
        engine = server.engines.get(name)
        if (
            stats
            and stats.output_tokens_per_s
            and (server.started.speculates or (engine and engine.last.spec_steps))
        ):
            # The line on drafts may be lost, or not yet written. That must not pass for drafts that have stopped.
            server.undrafted[name] = 0 if "spec_steps" in rises else server.undrafted.get(name, 0) + 1
            if 0 < server.undrafted[name] <= _LOST_LINES:
                server.rises = rises
                if engine:
                    engine.stats = stats
                return
        if engine and engine.stats and not engine.stats.is_still and at > engine.last.observed_at:
            engine.gaps_s = [*engine.gaps_s, at - engine.last.observed_at][-_GAPS_KEPT:]
        # Not the gap to the line before, which may hold an idle spell, or a part that was left out.
        seconds = median_low(engine.gaps_s) if engine and len(engine.gaps_s) > 1 else _USUAL_INTERVAL_S
        if engine:
            seconds = min(seconds, max(at - engine.last.observed_at, 1))
        if stats:
            rises |= _token_rises(stats, seconds, server.started.has_cache)
        if server.started.speculates:
            rises = dict.fromkeys(_DRAFT_COUNTERS, 0.0) | rises
        if not engine:
            began_at = max(at - seconds, server.started_at or 0)
            zero = Scrape(
                observed_at=began_at, source=source, engine=name, engine_started_at=server.started_at
            )
            engine = server.engines[name] = _Engine(replace(zero, **dict.fromkeys(rises, 0.0)))
            yield engine.last
        self._note_hang(source, engine, at)
        totals = {counter: (getattr(engine.last, counter) or 0.0) + rise for counter, rise in rises.items()}
        if stats:
            totals |= {
                "running": stats.running,
                "waiting": stats.waiting,
                "kv_cache_usage": stats.kv_cache_usage,
            }
        engine.last, engine.stats = replace(engine.last, observed_at=at, **totals), stats
        yield engine.last

    def _note_hang(self, source: str, engine: _Engine, at: float) -> None:
        if engine.is_stuck and (lasted_s := at - engine.last.observed_at) >= _HANG_S:
            self.hang = (
                f"{source or 'The engine'} had requests and no tokens for {format_duration(lasted_s)}."
            )


def _rise(server: _Server, **rises: float) -> None:
    for counter, rise in rises.items():
        server.rises[counter] = server.rises.get(counter, 0.0) + rise


def _token_rises(stats: Stats, seconds: float, has_cache: bool) -> dict[str, float]:
    prompt_tokens = stats.prompt_tokens_per_s * seconds
    rises = {"prompt_tokens": prompt_tokens, "output_tokens": stats.output_tokens_per_s * seconds}
    if has_cache and stats.hit_rate is not None:
        # The rate is all that is known. The tokens only weigh it, so that an idle line does not repeat it.
        rises |= {"cache_queried_tokens": prompt_tokens, "cache_hit_tokens": prompt_tokens * stats.hit_rate}
        if stats.external_hit_rate is not None:
            rises["external_hit_tokens"] = prompt_tokens * (1 - stats.hit_rate) * stats.external_hit_rate
    return rises
