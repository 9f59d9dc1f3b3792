"""`--url`: scrapes the replicas and, with `--workload`, sends them sentinels. Its records bear alh's own time."""

import asyncio
from collections.abc import Sequence

from alh.run.recorder import Recorder
from alh.run.tasks import first_to_end
from alh.server.access import Access
from alh.server.endpoint import open_session
from alh.watch.fleet_sentinels import FleetSentinels
from alh.watch.sources.options import SentinelOptions
from alh.watch.sources.replicas import Scraper, parse_replicas
from alh.watch.sources.source import Pace
from alh.workload.spec import Spec

_FLUSH_S = 0.5


class FleetSource:
    def __init__(
        self,
        urls: Sequence[str],
        access: Access,
        sentinels: SentinelOptions | None,
        spec: Spec | None,
        pace: Pace,
    ) -> None:
        self._replicas = parse_replicas(urls, access)
        self._access = access
        self._tls = access.tls()
        self._sentinels = sentinels
        self._spec = spec
        self._pace = pace
        self.subject = self._replicas[0].name if len(urls) == 1 else f"{len(urls)} replicas"

    async def run(self, sink: Recorder) -> None:
        clock, interval_s, duration_s = self._pace.clock, self._pace.interval_s, self._pace.duration_s
        # Budgets and cooldowns go by this clock too, so they last no longer when the host's is put back.
        clock.continue_after(sink.newest_at or 0.0)
        sink.clock = clock
        sink.go_live()
        async with open_session(self._tls) as session:
            scraper = Scraper(session, clock, sink, interval_s, not self._sentinels, self._access)
            work = [scraper.run(self._replicas), sink.keep_recording(min(_FLUSH_S, interval_s))]
            if self._sentinels and self._spec:
                sentinels = FleetSentinels(self._sentinels, self._spec, session, clock, sink, interval_s)
                work.append(sentinels.run(self._replicas, scraper.unread))
            await first_to_end(*work, *([asyncio.sleep(duration_s)] if duration_s else []))
