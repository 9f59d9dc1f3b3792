"""Sends one greedy, streamed request and reads the answer. A failure is a result, never an exception."""

from dataclasses import dataclass

import aiohttp
import msgspec

from alh.load.clock import Clock
from alh.load.completion import Completion, error_message
from alh.load.endpoint import Endpoint, describe_failure, read_at_most
from alh.load.sse import EventSplitter, StreamError

_ERROR_BODY_BYTES = 64 * 1024


@dataclass(frozen=True, slots=True)
class Request:
    model: str
    api: str
    text: str
    max_tokens: int
    usage_per_chunk: bool = False
    cache_salt: str | None = None
    request_id: str | None = None

    @property
    def path(self) -> str:
        return "/v1/chat/completions" if self.api == "chat" else "/v1/completions"

    def body(self) -> bytes:
        stream_options = {"include_usage": True}
        if self.usage_per_chunk:
            stream_options["continuous_usage_stats"] = True
        body: dict[str, object] = {
            "model": self.model,
            "max_tokens": self.max_tokens,
            "temperature": 0,
            "ignore_eos": True,
            "stream": True,
            "stream_options": stream_options,
        }
        if self.api == "chat":
            body["messages"] = [{"role": "user", "content": self.text}]
        else:
            body["prompt"] = self.text
        if self.cache_salt:
            body["cache_salt"] = self.cache_salt
        return msgspec.json.encode(body)


@dataclass(frozen=True, slots=True)
class Response:
    completion: Completion
    status: int | None  # None when there was no HTTP answer
    error: str | None
    sent_at: float
    first_token_at: float | None
    ended_at: float


class Transport:
    def __init__(self, session: aiohttp.ClientSession, endpoint: Endpoint, clock: Clock) -> None:
        self.session = session
        self.endpoint = endpoint
        self.clock = clock
        self.in_flight = 0
        self._headers = {"Content-Type": "application/json", **endpoint.headers_for(endpoint.url)}
        self._last_progress_at = clock.now()

    @property
    def silent_s(self) -> float:
        """How long requests have been waiting with no token for any of them."""
        return self.clock.now() - self._last_progress_at if self.in_flight else 0.0

    async def send(self, request: Request, timeout_s: float) -> Response:
        """Fails after `timeout_s` in which nothing arrives."""
        body = request.body()
        headers = (
            self._headers | {"X-Request-Id": request.request_id} if request.request_id else self._headers
        )
        completion, splitter = Completion(), EventSplitter()
        status = error = first_token_at = None
        sent_at = self.clock.now()
        if not self.in_flight:
            self._last_progress_at = sent_at
        self.in_flight += 1
        timeout = aiohttp.ClientTimeout(total=None, connect=timeout_s, sock_read=timeout_s)
        try:
            async with self.session.post(
                self.endpoint.url + request.path,
                data=body,
                headers=headers,
                timeout=timeout,
                allow_redirects=False,
            ) as response:
                status = response.status
                if status != 200:
                    raise StreamError(
                        f"HTTP {status}: {error_message(await read_at_most(response, _ERROR_BODY_BYTES))}"
                    )
                async for piece in response.content.iter_any():
                    if sum(map(completion.add, splitter.feed(piece))):
                        self._last_progress_at = self.clock.now()
                        first_token_at = first_token_at or self._last_progress_at
            for data in splitter.close():
                completion.add(data)
            completion.require_finished()
        except (StreamError, aiohttp.ClientError, OSError) as failure:
            error = self.endpoint.printable(describe_failure(failure))
        finally:
            self.in_flight -= 1
        return Response(completion, status, error, sent_at, first_token_at, self.clock.now())
