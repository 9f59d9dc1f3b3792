"""The calls that a watch makes to Prometheus's HTTP API. Credentials go nowhere but their header."""

import json
import re
from base64 import b64encode
from collections.abc import Callable, Iterable, Mapping
from typing import Generic, TypeVar

import aiohttp
import msgspec

from alh.errors import UsageError
from alh.server.access import Access
from alh.server.endpoint import Endpoint, api_key_from, checked_url, describe_failure, read_at_most
from alh.server.redaction import redact

_TOKEN_VARIABLE = "ALH_PROMETHEUS_TOKEN"
_USER_VARIABLE = "ALH_PROMETHEUS_USER"
_CREDENTIALS = f"set {_TOKEN_VARIABLE}, and for a password also {_USER_VARIABLE}"
_NOT_PROMETHEUS = "it does not answer like Prometheus"
_TIMEOUT_S = 120
_MAX_BYTES = 64 * 2**20
_SPECIAL = re.compile(r"[\\.+*?()|\[\]{}^$]")  # in RE2
_NO_NAME_PATTERNS = "unsupported matchtype for the __name__ label"  # from Google's managed Prometheus
_Result = TypeVar("_Result")


class RangeSeries(msgspec.Struct):
    metric: dict[str, str]
    values: list[tuple[float, str]] = []


class _Instant(msgspec.Struct):
    value: tuple[float, str]


class _Query(msgspec.Struct, Generic[_Result]):
    result: _Result


class _Answer(msgspec.Struct, Generic[_Result]):
    data: _Result


class QueryError(Exception):
    def __init__(self, problem: str, is_lasting: bool = False) -> None:
        super().__init__(problem)
        self.is_lasting = is_lasting  # asking again will not help


class TooLargeError(QueryError):
    def __init__(self, problem: str) -> None:
        super().__init__(f"{problem}; narrow it with --match", is_lasting=True)


def one_of(label: str, values: Iterable[str]) -> str:
    """A matcher in which the values stay text. A JSON string is a PromQL string too."""
    pattern = "|".join(_SPECIAL.sub(r"\\\g<0>", value) for value in values)
    return f"{label}=~{json.dumps(pattern, ensure_ascii=False)}"


def prometheus_root(url: str) -> str:
    if "@" in url or "?" in url:
        raise UsageError(f"--prometheus may not carry credentials or a query; {_CREDENTIALS}")
    return checked_url(url).removesuffix("/api/v1")


class PrometheusApi:
    def __init__(
        self, session: aiohttp.ClientSession, url: str, environment: Mapping[str, str], access: Access
    ) -> None:
        self.url = url
        self._session = session
        self._takes_name_patterns = True
        token, user = (api_key_from(environment, [name]) for name in (_TOKEN_VARIABLE, _USER_VARIABLE))
        self._endpoint = access.applied_to(Endpoint(url, url, None if user else token))
        self._headers = self._endpoint.headers_for(url)
        self._basic = b64encode(f"{user}:{token or ''}".encode()).decode() if user else ""
        self._token = token or ""
        if user and "authorization" not in map(str.lower, self._headers):
            self._headers["Authorization"] = f"Basic {self._basic}"

    async def now_ms(self) -> int:
        answer = await self._ask("query", {"query": "time()"}, _Answer[_Query[list[float | str | _Instant]]])
        match answer.result:
            case [float(now), _]:
                return round(now * 1000)
            # VictoriaMetrics has no scalars. Its value is 30 s behind its timestamp: it shows nothing newer.
            case [_Instant(value=(_, newest))] if re.fullmatch(r"\d{1,12}(\.\d+)?", newest):
                return round(float(newest) * 1000)
        raise QueryError(_NOT_PROMETHEUS, is_lasting=True)

    async def query_range(self, query: str, start_ms: int, end_ms: int, step_ms: int) -> list[RangeSeries]:
        span = {"start": start_ms, "end": end_ms, "step": step_ms}
        form = {name: f"{milliseconds / 1000:.3f}" for name, milliseconds in span.items()}
        # VictoriaMetrics would otherwise move the steps to where its cache has them. The others ignore it.
        form |= {"query": query, "nocache": "1"}
        return (await self._ask("query_range", form, _Answer[_Query[list[RangeSeries]]])).result

    async def query_names(
        self, names: str, query: Callable[[str], str], moments_ms: range
    ) -> list[RangeSeries]:
        """Of the metrics that fit the pattern `names`. `query` is given a matcher for them, or for each in turn."""
        span = moments_ms[0], moments_ms[-1], moments_ms.step
        if self._takes_name_patterns:
            try:
                return await self.query_range(query(f'__name__=~"{names}"'), *span)
            except QueryError as error:
                if _NO_NAME_PATTERNS not in str(error):
                    raise
                self._takes_name_patterns = False
        stored = await self._ask("label/__name__/values", {}, _Answer[list[str]])
        return [
            RangeSeries({**series.metric, "__name__": name}, series.values)
            for name in filter(re.compile(names).fullmatch, stored)
            for series in await self.query_range(query(f'__name__="{name}"'), *span)
        ]

    async def _ask(self, route: str, form: dict[str, str], kind: type[_Answer[_Result]]) -> _Result:
        try:
            async with self._session.get(
                f"{self.url}/api/v1/{route}",
                params=form,
                headers=self._headers,
                timeout=aiohttp.ClientTimeout(total=_TIMEOUT_S),
                allow_redirects=False,
            ) as response:
                body = await read_at_most(response, _MAX_BYTES)
        except (aiohttp.ClientError, OSError) as error:
            raise QueryError(self._printable(describe_failure(error))) from None
        if (status := response.status) in (401, 403):
            raise QueryError(f"HTTP {status}; {_CREDENTIALS}", is_lasting=True)
        if status != 200:
            problem = self._printable(f"HTTP {status}: {body[:4096].decode(errors='replace')}")
            if status == 422:  # its answer to a query past --query.max-samples
                raise TooLargeError(problem)
            raise QueryError(problem, is_lasting=status < 500 and status not in (408, 429))
        if len(body) == _MAX_BYTES:
            raise TooLargeError(f"the answer is over {_MAX_BYTES >> 20} MiB")
        try:
            return msgspec.json.decode(body, type=kind).data
        except (msgspec.DecodeError, UnicodeDecodeError):
            raise QueryError(_NOT_PROMETHEUS, is_lasting=True) from None

    def _printable(self, message: str) -> str:
        return self._endpoint.printable(redact(message, [self._basic, self._token]))
