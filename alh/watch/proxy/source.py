"""The proxy as a watch's source: it scrapes its upstream as `--url` does, and adds a record of each request."""

import asyncio
import hashlib
import os
import secrets
import threading
from collections.abc import AsyncIterator, Coroutine
from contextlib import asynccontextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

import uvloop

from alh.alerts.options import Address
from alh.errors import UsageError
from alh.files.whole_file import whole_file
from alh.report.live import LiveDisplay
from alh.run.recorder import Recorder
from alh.run.tasks import first_to_end
from alh.server.access import Access
from alh.server.endpoint import open_session, origin
from alh.watch.fleet_sentinels import FleetSentinels
from alh.watch.proxy.hot_prefixes import SURVEY_SPEC, HotPrefixes
from alh.watch.proxy.ledger import Ledger
from alh.watch.proxy.relay import Relay
from alh.watch.proxy.tap import Tap
from alh.watch.sources.options import ProxyOptions, SentinelOptions
from alh.watch.sources.replicas import Scraper, parse_replicas
from alh.watch.sources.source import Pace
from alh.workload.spec import Spec

KEY_VARIABLE = "ALH_PROXY_KEY"
KEY_FILE = "proxy.key"
_LEAST_KEY_CHARACTERS = 16
_FLUSH_S = 0.5
_RETRY_INTERVALS = 4
_THIS_HOST = {"127.0.0.1", "localhost", "0.0.0.0"}
_Result = TypeVar("_Result")


class ProxySource:
    def __init__(
        self,
        url: str,
        options: ProxyOptions,
        access: Access,
        sentinels: SentinelOptions | None,
        spec: Spec | None,
        pace: Pace,
    ) -> None:
        [self._replica] = parse_replicas([url], access)
        self.subject = self._replica.name
        self._upstream = self._replica.endpoints[0].url
        _, host, port = origin(self._upstream)
        if port == options.listen.port and (
            host == options.listen.host or {host, options.listen.host} <= _THIS_HOST
        ):
            raise UsageError("--proxy is the address of --url itself; give the proxy a port of its own")
        self._options = options
        self._tls = access.tls()
        self._sentinels = sentinels
        self._spec = spec
        self._pace = pace
        self._is_over = False

    @asynccontextmanager
    async def serving(self, folder: Path, display: LiveDisplay) -> AsyncIterator[None]:
        """Requests pass from before the folder is replayed, and until the last of them has finished."""
        self._display, self._tap = display, Tap(_key_of(folder), self._pace.stall_s)
        self._ledger = Ledger(self._tap, self._pace.clock)
        self._relay = Relay(self._upstream, self._tls, self._tap)
        self._loop = uvloop.new_event_loop()
        thread = threading.Thread(target=self._loop.run_forever, name="alh-proxy", daemon=True)
        thread.start()
        try:
            address = await self._listen(self._options.listen)
            try:
                display.phase(f"the proxy is at http://{address}, in front of {self._upstream}")
                self._ends_at = asyncio.get_running_loop().time() + (self._pace.duration_s or float("inf"))
                yield
            finally:
                await self._stopping
        finally:
            self._loop.call_soon_threadsafe(self._loop.stop)
            thread.join()
            self._loop.close()

    async def run(self, sink: Recorder) -> None:
        clock, interval_s = self._pace.clock, self._pace.interval_s
        clock.continue_after(sink.newest_at or 0.0)
        sink.clock = clock
        sink.go_live()
        self._ledger.attach(sink)
        async with open_session(self._tls) as session:
            scraper = Scraper(session, clock, sink, interval_s, needs_metrics=False)
            work = [scraper.run([self._replica]), sink.keep_recording(min(_FLUSH_S, interval_s))]
            if self._sentinels and self._spec:
                sentinels = FleetSentinels(self._sentinels, self._spec, session, clock, sink, interval_s)
                work.append(sentinels.run([self._replica], scraper.unread))
            elif self._sentinels:
                hot = HotPrefixes(self._sentinels, SURVEY_SPEC, session, clock, sink, interval_s, self._tap)
                self._ledger.on_prefix = hot.count
                work.append(hot.run([self._replica], scraper.unread))
            with suppress(asyncio.CancelledError):
                await first_to_end(*work, self._until_the_end())
        self._is_over = True
        if in_flight := self._relay.in_flight:
            self._display.phase(f"waiting for {in_flight:,} requests to finish")
        while not self._stopping.done():
            with suppress(asyncio.CancelledError):  # a signal after --duration has run out
                await first_to_end(asyncio.wait([self._stopping]), sink.keep_recording(_FLUSH_S))

    async def outlast(self, failure: Exception) -> bool:
        """Passes requests on while nothing can be recorded. Returns whether to take up the folder again."""
        if self._is_over:
            return False
        cause = failure if isinstance(failure, UsageError | OSError) else type(failure).__name__
        with suppress(OSError):  # the terminal may be a file on the same disk
            self._display.notice(
                f"Nothing is being judged ({cause}). Requests still pass, and alh will try again."
            )
        with suppress(asyncio.CancelledError):
            try:
                await asyncio.wait_for(self._until_the_end(), _RETRY_INTERVALS * self._pace.interval_s)
            except TimeoutError:
                return True
        return False

    @cached_property
    def _stopping(self) -> asyncio.Future[None]:
        return self._in_relay(self._relay.stop(self._options.drain_s))

    async def _until_the_end(self) -> None:
        if self._pace.duration_s:
            await asyncio.sleep(self._ends_at - asyncio.get_running_loop().time())
        else:
            await asyncio.Future()

    async def _listen(self, address: Address) -> Address:
        try:
            return Address(address.host, await self._in_relay(self._relay.start(address)))
        except (OSError, UnicodeError) as error:
            number = getattr(error, "errno", None) or 0
            reason = os.strerror(number).lower() if number > 0 else "no such host"
            raise UsageError(f"cannot listen on {address}: {reason}; choose another --proxy") from None

    def _in_relay(self, work: Coroutine[Any, Any, _Result]) -> asyncio.Future[_Result]:
        return asyncio.wrap_future(asyncio.run_coroutine_threadsafe(work, self._loop))


def _key_of(folder: Path) -> bytes:
    """In a file of its own, so that the records and reports can be shared without it."""
    if given := os.environ.get(KEY_VARIABLE, "").strip():
        if len(given) < _LEAST_KEY_CHARACTERS:
            raise UsageError(f"{KEY_VARIABLE} needs at least {_LEAST_KEY_CHARACTERS} random characters")
        return hashlib.sha256(os.fsencode(given)).digest()
    path = folder / KEY_FILE
    if not path.exists():
        with whole_file(path) as file:
            os.fchmod(file.fileno(), 0o600)
            file.write(secrets.token_hex(32).encode())
    try:
        return hashlib.sha256(path.read_bytes().strip()).digest()
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from None
