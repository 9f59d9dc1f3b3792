"""Plays a schedule of requests at a server, and judges what comes back. Standard library only: it ends `repro.py`.

A request's `wait` counts chunks of the request before it, not seconds, so a schedule overlaps alike on a fast server
and a slow one. 0 leaves right behind it, and `DRAIN` once all before it have ended.
"""

import http.client
import json
import math
import os
import re
import secrets
import socket
import ssl
import sys
import threading
import time
from collections import Counter, deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, field
from urllib.parse import urlsplit

from alh.fuzz.oracles import BLOCKS, ERRORS, LIVENESS, SHED, Json, Reply, Violation, judge, judge_hit

DRAIN = -1
ON_SENDING, ON_HEADERS = -1, 0  # for `hang_up`, which otherwise counts chunks
_KEPT_REPLIES = 240
_MOST_BYTES = 16 * 2**20
_MOST_EVENTS = 20_000
_SETTLE_POLLS, _POLL_S = 10, 0.3
_GAUGE = re.compile(
    r"^vllm[:_](num_requests_(?:running|waiting)|(?:kv|gpu)_cache_usage_perc)\S* (\S+)$", re.M
)
_FAILURES = (OSError, http.client.HTTPException)


@dataclass(frozen=True)
class Address:
    url: str
    headers: Mapping[str, str] = field(default_factory=dict, repr=False)
    tls: ssl.SSLContext | None = None

    def send(self, path: str, body: Json | None, timeout_s: float) -> http.client.HTTPConnection:
        parts = urlsplit(self.url)
        connection = (
            http.client.HTTPSConnection(parts.netloc, timeout=timeout_s, context=self.tls)
            if parts.scheme == "https"
            else http.client.HTTPConnection(parts.netloc, timeout=timeout_s)
        )
        method, data = ("GET", None) if body is None else ("POST", json.dumps(body).encode())
        try:
            connection.request(
                method, parts.path + path, data, {"Content-Type": "application/json", **self.headers}
            )
        except _FAILURES:
            connection.close()
            raise
        return connection

    def fetch(self, path: str, body: Json | None = None) -> str | None:
        with (
            suppress(*_FAILURES),
            closing(self.send(path, body, 30)) as connection,
            connection.getresponse() as response,
        ):
            return response.read(_MOST_BYTES).decode(errors="replace") if response.status == 200 else None
        return None


class Player:
    """`server` holds what is known of it. With `is_fresh`, nothing that it has cached can hit."""

    def __init__(
        self, address: Address, server: Json, *, is_fresh: bool, metrics: Address | None = None
    ) -> None:
        self.judged: Counter[str] = Counter()  # requests, by oracle
        self.replies: deque[Reply] = deque(maxlen=_KEPT_REPLIES)
        self.played = 0  # of the last schedule's requests
        self.longest_silence_s = 0.0
        self._address = address
        self._metrics = metrics or Address(f"{address.url}/metrics", address.headers, address.tls)
        self._server = server
        self._is_fresh = is_fresh
        self._nonce = secrets.token_hex(8)
        self._salted_at: dict[str, list[float]] = {}  # when each salt's first two requests left
        self._changed = threading.Condition()
        self._open: dict[int, socket.socket] = {}
        self._progress_at = time.monotonic()
        self._is_stopped = False

    def play(self, schedule: Sequence[Json], wanted: str | None = None) -> list[Violation]:
        """It ends early at the first drain that follows a violation of the oracle that is `wanted`."""
        idle_usage = self._idle_usage() if wanted in (None, BLOCKS) else None
        violations: list[Violation] = []
        self.played = 0
        for wave in _waves(schedule):
            violations += self._play_wave(wave)
            if self._is_stopped or any(found.oracle in (wanted, LIVENESS) for found in violations):
                return violations
        if idle_usage is not None and not violations:
            violations += self._leak(idle_usage)
        return violations

    def stop(self) -> None:
        with self._changed:
            self._is_stopped = True
            self._changed.notify_all()

    def _play_wave(self, wave: Sequence[Json]) -> list[Violation]:
        replies: list[Reply] = []
        self._progress_at = time.monotonic()

        def is_due() -> bool:
            return (
                not replies
                or replies[-1].index not in self._open
                or len(replies[-1].events) >= request["wait"]
            )

        for request in wave:
            if not self._wait(is_due):
                break
            replies.append(self._send(request))
        if not self._wait(lambda: not self._open):
            return self._abandon(replies)
        self.replies.extend(replies)
        # A reset has no size, and preempts too.
        room_tokens = sum(request.get("room_tokens", math.inf) for request in wave)
        for reply in replies:
            reply.may_be_preempted = room_tokens > self._server["cache_tokens"] / 2
        found = [judge(reply) for reply in replies]
        if cache := self._server.get("cache"):
            others, cache = list(self.replies), cache | {"kept": _KEPT_REPLIES}
            found = [
                violation or judge_hit(reply, others, cache, self._has_new_salt(reply))
                for reply, violation in zip(replies, found, strict=True)
            ]
        self.judged.update(oracle for reply in replies for oracle in reply.judged)
        return [violation for violation in found if violation]

    def _wait(self, is_done: Callable[[], bool]) -> bool:
        with self._changed:
            while not (self._is_stopped or is_done()):
                if (left_s := self._progress_at + self._server["stall_s"] - time.monotonic()) <= 0:
                    return False
                self._changed.wait(left_s)
            return not self._is_stopped

    def _abandon(self, replies: Sequence[Reply]) -> list[Violation]:
        with self._changed:
            waiting = dict(self._open)
        for connection in waiting.values():
            with suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)
        if self._is_stopped:
            return []
        got = f"nothing for {self._server['stall_s']:.0f} s, with {len(waiting)} of {len(replies)} requests waiting"
        return [Violation(LIVENESS, "tokens", got, min(waiting, default=None))]

    def _send(self, request: Json) -> Reply:
        """From this thread, so that requests arrive in their order."""
        body = request["body"]
        salt = body.get("cache_salt", "all" if self._is_fresh and "model" in body else None)
        salt = salt and f"{self._nonce}-{salt}"
        reply = Reply(self.played, request, salt, time.monotonic())
        self.played += 1
        if salt and len(times := self._salted_at.setdefault(salt, [])) < 2:
            times.append(reply.sent_at)
        try:
            sent = body | {"cache_salt": salt} if salt else body
            connection = self._address.send(request["path"], sent, self._server["stall_s"])
        except _FAILURES as error:
            reply.error, reply.ended_at = f"{type(error).__name__}: {error}", time.monotonic()
            return reply
        connection.sock.settimeout(None)  # a request may queue for long while others are served
        with self._changed:
            self._open[reply.index] = connection.sock
        threading.Thread(target=self._receive, args=(connection, reply), daemon=True).start()
        return reply

    def _receive(self, connection: http.client.HTTPConnection, reply: Reply) -> None:
        try:
            reply.is_abandoned = reply.request.get("hang_up") == ON_SENDING
            if not reply.is_abandoned:
                with connection.getresponse() as response:
                    self._read(response, reply)
        except _FAILURES as error:
            reply.error = f"{type(error).__name__}: {error}"
        finally:
            connection.close()
            with self._changed:
                reply.ended_at = self._note_progress()
                self._open.pop(reply.index, None)

    def _read(self, response: http.client.HTTPResponse, reply: Reply) -> None:
        reply.status = response.status
        if response.status != 200 or not reply.request["body"].get("stream"):
            reply.events.append(text := response.read(_MOST_BYTES).decode(errors="replace"))
            reply.error = None if response.status == 200 else f"HTTP {response.status}: {text[:500]}"
            return
        while len(reply.events) != reply.request.get("hang_up"):
            if not (line := response.readline(_MOST_BYTES).decode(errors="replace")):
                return
            if line.startswith("data:"):
                with self._changed:
                    reply.events.append(data := line[5:].strip())
                    self._note_progress()
                if re.match(r'\{\s*"error"\s*:\s*[{"]', data) or len(reply.events) > _MOST_EVENTS:
                    reply.error = f"in chunk {len(reply.events):,} of the stream: {data[:500]}"
                    if code := re.search(
                        r'"code":\s*(4\d\d|503)\b', data
                    ):  # vLLM may refuse after its headers
                        reply.status = int(code[1])
                    return
        reply.is_abandoned = True

    def _note_progress(self) -> float:
        now = time.monotonic()
        self.longest_silence_s = max(self.longest_silence_s, now - self._progress_at)
        self._progress_at = now
        self._changed.notify_all()
        return now

    def _has_new_salt(self, reply: Reply) -> bool:
        """And had it to itself until it ended. Its own choices may hit each other."""
        if not reply.salt or reply.request["body"].get("n", 1) > 1:
            return False
        first, *second = self._salted_at[reply.salt]
        return first == reply.sent_at and all(at > reply.ended_at for at in second)

    def _gauges(self) -> tuple[float, float] | None:
        """The requests that the engine holds, and the share of its KV cache that is in use."""
        samples = [(name, float(value)) for name, value in _GAUGE.findall(self._metrics.fetch("") or "")]
        usages = [value for name, value in samples if name.endswith("perc")]
        return (sum(value for name, value in samples if "requests" in name), max(usages)) if usages else None

    def _idle_usage(self) -> float | None:
        gauges = self._gauges()
        return gauges[1] if gauges and not gauges[0] else None

    def _leak(self, before: float) -> list[Violation]:
        for poll in range(_SETTLE_POLLS):
            gauges = self._gauges()
            if not gauges or (gauges[0] and poll == _SETTLE_POLLS - 1):
                return []  # the requests may be another client's
            if not gauges[0] and gauges[1] <= before + 1e-9:
                self.judged[BLOCKS] += self.played
                return []
            if poll:
                time.sleep(_POLL_S)
            # Gauges are set by a step, and none may follow a cancellation.
            self._address.fetch(
                "/v1/completions", {"model": self._server["model"], "prompt": " .", "max_tokens": 1}
            )
        assert gauges
        expected = f"{before:.4%} of the KV cache in use when idle, as before"
        return [Violation(BLOCKS, expected, f"{gauges[1]:.4%}, with no request running or waiting")]


def _waves(schedule: Sequence[Json]) -> Iterator[Sequence[Json]]:
    starts = [at for at, request in enumerate(schedule) if at == 0 or request["wait"] == DRAIN]
    return (schedule[start:end] for start, end in zip(starts, [*starts[1:], None], strict=False))


def main(arguments: Sequence[str], fault: Json) -> int:
    """The script's exit status. The first attempt is sent as it was recorded, and the others under fresh salts."""
    if len(arguments) != 1 or not re.match(r"https?://[^/]", arguments[0]):
        print("usage: python repro.py URL, like http://127.0.0.1:8000", file=sys.stderr)
        return 2
    key = os.environ.get("ALH_API_KEY", "").strip()
    address = Address(
        arguments[0].rstrip("/").removesuffix("/v1"), {"Authorization": f"Bearer {key}"} if key else {}
    )
    if json.dumps(model := fault["server"]["model"], ensure_ascii=False) not in (
        address.fetch("/v1/models") or ""
    ):
        print(f"{address.url} does not answer, needs ALH_API_KEY, or does not serve {model}", file=sys.stderr)
        return 3
    for attempt in range(1, fault["attempts"] + 1):
        player = Player(address, fault["server"], is_fresh=attempt > 1 and fault["server"]["takes_salts"])
        violations = player.play(fault["schedule"], fault["oracle"])
        for found in violations:
            if found.oracle == fault["oracle"]:
                where = "" if found.index is None else f", request {found.index + 1}"
                print(
                    f"The fault shows (attempt {attempt}{where}).\nExpected: {found.expected}\nGot: {found.got}"
                )
                return 1
        failures = [found.got for found in violations if found.oracle in (ERRORS, LIVENESS)]
        if failures := failures or [reply.error or "" for reply in player.replies if reply.status in SHED]:
            print(f"The schedule could not be played: {failures[0]}", file=sys.stderr)
            return 3
    print(f"The fault did not show in {fault['attempts']} attempts.")
    return 0
