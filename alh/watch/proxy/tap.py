"""What the relay sees of each request, and the queue in which that waits for the watch.

No method here raises or waits. Whatever goes wrong makes the request unread, and it is passed on all the same.
"""

import time
import zlib
from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass
from enum import StrEnum
from http import HTTPStatus
from typing import Any

from alh.model.error_kind import error_kind
from alh.model.records import RequestRecord, Role
from alh.plugin.prompt_types import is_traffic, named_type
from alh.server.completion import error_type
from alh.server.sse import AbortedError, ReportedError
from alh.watch.proxy.answer import MAX_BODY_BYTES, Answer
from alh.watch.proxy.asked import Asked, Fingerprint, decode_asked, fingerprint, keyed
from alh.watch.proxy.usage import Kind, PlainStream, PlainStreamReader, PlainStreams

TYPE_HEADER = "X-Alh-Type"
MOST_WAITING = 10_000
_READ_ROUTES = ("/v1/completions", "/chat/completions")
_OTHER_GENERATING_ROUTES = ("/v1/responses", "/v1/messages", "/generate", "/invocations", "/completion")


class Unread(StrEnum):
    ROUTE = "used another API than chat or completions"
    LARGE = f"had a body of over {MAX_BODY_BYTES // 2**20} MiB"
    REQUEST = "had a body that alh cannot parse"
    SEVERAL = "asked for several answers at once"
    ANSWER = "had an answer that alh cannot parse, or too large a one"
    NO_USAGE = "were answered with no usage"
    LOST = "came while the disk or the detector could not keep up"


@dataclass(slots=True)
class Sighting:
    record: RequestRecord | None  # with no type yet, and in the time of `time.monotonic`
    unread: Unread | None = None
    name: str | None = None  # that the client gave its type
    fingerprint: Fingerprint | None = None
    asked: Asked | None = None  # only if it starts with a prefix that is wanted


class Tap:
    """Each field is written by one thread alone."""

    def __init__(self, key: bytes, stall_s: float) -> None:
        self.key = key
        self.stall_s = stall_s
        self.waiting: deque[Sighting] = deque()
        self.dropped = 0
        self.wanted: frozenset[bytes] = frozenset()  # the hashes of hot prefixes whose text the watch lacks
        self.plain_streams = PlainStreams()
        self.is_speculating = False

    def follow(
        self, method: str, path: str, headers: Mapping[str, str], body: bytes | None
    ) -> "Exchange | None":
        """`body` is None if it is past the limit. None for a request that generates nothing, or is a sentinel."""
        request_id = headers.get("X-Request-Id", "")
        if method != "POST" or not path.endswith(_READ_ROUTES + _OTHER_GENERATING_ROUTES):
            return None
        name = headers.get(TYPE_HEADER) or named_type(request_id)
        return Exchange(self, path, name, body) if is_traffic(request_id) else None

    def put(self, sighting: Sighting) -> None:
        if len(self.waiting) < MOST_WAITING:
            self.waiting.append(sighting)
        else:
            self.dropped += 1


class Exchange:
    def __init__(self, tap: Tap, path: str, name: str | None, body: bytes | None) -> None:
        self.asked: Asked | None = None  # until it has been hashed
        self.plain: PlainStream | None = None  # where usage may be asked for on the client's behalf
        self.is_held_up = False  # by a client that reads slowly, so its time says nothing of the server
        self._tap = tap
        self._seen = Sighting(None, name=name)
        self._answer: Answer | None = None
        self._learning: tuple[Kind, PlainStreamReader] | None = None
        self._status: int | None = None
        self._error: str | None = None
        self._wants_stream = False
        self._first_token_at: float | None = None
        self._sent_at = self._last_piece_at = time.monotonic()
        self._seen.unread = self._read_request(path, body)

    def begin_answer(self, status: int, headers: Mapping[str, str]) -> None:
        self._status = status
        if status != HTTPStatus.OK or not self._seen.unread:
            is_stream = headers.get("Content-Type", "").startswith("text/event-stream")
            self._answer = Answer(is_stream, headers.get("Content-Encoding", "identity").lower())

    def take(self, piece: bytes) -> None:
        self._last_piece_at = time.monotonic()
        if self._answer is None:
            return
        try:
            if self._answer.take(piece) and self._first_token_at is None:
                self._first_token_at = self._last_piece_at
            if self._learning:
                self._learning[1].feed(piece)
        except Exception as problem:
            self._give_up(problem)

    def hash_prompt(self) -> None:
        """For when the client has its first bytes. From then on the prompt takes no memory."""
        asked, self.asked, seen = self.asked, None, self._seen
        if asked is None:
            return
        try:
            seen.fingerprint = fingerprint(asked, self._tap.key)
        except Exception:
            seen.unread = Unread.REQUEST
            return
        if (wanted := self._tap.wanted) and not wanted.isdisjoint(seen.fingerprint.hashes):
            seen.asked = asked

    def fail(self, error: str) -> None:
        if not (self._answer and self._answer.is_whole):
            self._error = self._error or error

    def end(self, is_complete: bool) -> None:
        """It is not complete if the client hung up, or the connection to the server failed."""
        self.hash_prompt()
        try:
            self._seen.record = self._record(self._outcome(is_complete))
        except Exception:
            self._seen.unread = Unread.ANSWER
        self._tap.put(self._seen)

    def _read_request(self, path: str, body: bytes | None) -> Unread | None:
        if not path.endswith(_READ_ROUTES):
            return Unread.ROUTE
        if body is None:
            return Unread.LARGE
        try:
            self.asked = asked = decode_asked(body)
        except Exception:
            return Unread.REQUEST
        if not asked.has_one_answer:
            return Unread.SEVERAL
        self._wants_stream = bool(asked.stream)
        if asked.lacks_usage:
            kind = path, asked.model
            if (plain := self._tap.plain_streams.recall(kind)) is None:
                self._learning = kind, PlainStreamReader()
            elif plain.may_ask:
                self.plain = plain
        return None

    def _give_up(self, problem: Exception) -> None:
        self._answer = None
        if isinstance(problem, ReportedError):
            self._error = error_kind(problem.body.decode(errors="replace"))
        elif isinstance(problem, AbortedError):
            self._error = "aborted"
        else:
            self._seen.unread = Unread.ANSWER

    def _outcome(self, is_complete: bool) -> dict[str, Any] | None:
        """None where nothing is known of how it went."""
        seen, status = self._seen, self._status
        if status and status >= HTTPStatus.BAD_REQUEST:
            kind = self._answer and error_type(bytes(self._answer.body))
            self._error = f"HTTP {status} ({kind})" if kind else f"HTTP {status}"
        elif status and status != HTTPStatus.OK:  # a redirect, and the client will ask again
            seen.unread = None
            return None
        elif self._answer and is_complete:
            try:
                self._answer.end()
            except Exception as problem:
                self._give_up(problem)
        answer = self._answer
        if answer and is_complete and not answer.finish_reason:
            self._error = self._error or "the answer ended early"
        if self._error:
            seen.unread = None
            return {"error": self._error}
        if seen.unread:
            return None
        if answer and (is_complete or answer.is_whole):
            return self._figures(answer)
        # Clients give up on a server that hangs, which must not pass for their own choice.
        is_hung = self._wants_stream and time.monotonic() - self._last_piece_at >= self._tap.stall_s
        return {"error": "timed out"} if is_hung and not self.is_held_up else {"role": Role.CANCELLED}

    def _figures(self, answer: Answer) -> dict[str, Any]:
        tap = self._tap
        if self._learning and answer.is_stream:
            tap.plain_streams.learn(self._learning[0], self._learning[1].plain)
        elif answer.output_tokens is None:
            self._seen.unread = Unread.NO_USAGE
        tap.is_speculating |= (answer.tokens_per_step or 0) > 1
        figures = answer.figures(tap.is_speculating)
        if crc := figures["repeated_crc"]:  # 0 is a blank answer
            figures["repeated_crc"] = zlib.crc32(keyed(tap.key, b"%d" % crc).encode())
        if self._first_token_at is not None:
            figures["ttft_s"] = self._first_token_at - self._sent_at
        return figures

    def _record(self, outcome: dict[str, Any] | None) -> RequestRecord | None:
        if outcome is None:
            return None
        now = time.monotonic()
        if self.is_held_up:
            return RequestRecord(timestamp=now, **outcome)
        return RequestRecord(timestamp=self._sent_at, latency_s=now - self._sent_at, **outcome)
