"""What may be kept of an error that could quote a user's prompt: its status and its type, and no free text."""

import re
from functools import lru_cache
from http import HTTPStatus

from alh.model.records import REFUSED

_HEAD_CHARACTERS = 200
_STATUS = r"[45]\d\d"
_TYPE = r"(?:[A-Z][A-Za-z]{0,40})?(?:Error|Exception|Timeout)|[a-z_]{1,40}_error"
_STATUS_WORD = r"(?:HTTP(?:/[\d.]+)?|status|code|error)[\s_:=-]*"
# Only the start is read, since a status or a type further on may be the prompt's own words.
_OPENING = re.compile(
    rf"\s*(?:(?:\w+\.)*(?P<first>{_TYPE})\b[\s:(-]*)?"
    rf"(?:(?i:{_STATUS_WORD})*(?P<status>{_STATUS})(?:\.0)?\b[\s:(-]*)?"
    rf"(?:(?P<second>{_TYPE})\b)?"
)
# A library's own words may come first, as in "upstream returned HTTP 422" or "Client error '404 Not Found'".
_REASON = "|".join(f"{status.value} {status.phrase}" for status in HTTPStatus if status >= 400)
_NAMED_STATUS = re.compile(rf"(?i:\b(?:HTTP(?:/[\d.]+)?|status|code)[\s_:=-]*|\b(?={_REASON}))({_STATUS})\b")
_TOO_LONG = re.compile(r"maximum context length|context.length.exceeded|prompt is too long", re.IGNORECASE)
_CLAUSE_CHARACTERS = 80
_JSON_STATUS = re.compile(rf"""(?<!\\)["'](?:code|status|status_code)["']:\s*["']?({_STATUS})\b""")
_JSON_TYPE = re.compile(rf"""(?<!\\)["']type["']:\s*["']({_TYPE})["']""")
# What failures with no status are called, and the fixed words that stand for each.
_PHRASES = (
    (re.compile(r"timed? ?out|deadline", re.IGNORECASE), "timed out"),
    (re.compile(r"abort|cancel", re.IGNORECASE), "aborted"),
    (re.compile(r"connect", re.IGNORECASE), "connection failed"),
    (re.compile(r"ended early", re.IGNORECASE), "the answer ended early"),
)
UNKNOWN = "failed"
_CLIENT_TYPES = ("BadRequestError", "ContextWindowExceededError", "invalid_request_error")
_SERVER_SIDE = (408, 429)  # a time-out and a shed request are the serving side's doing


@lru_cache(maxsize=1024)
def _parts(head: str) -> tuple[int | None, str | None]:
    opening = _OPENING.match(head)
    assert opening  # every part of it is optional
    status, kind = opening["status"], opening["first"] or opening["second"]
    if head.lstrip().startswith("{"):
        status, kind = (found[1] if (found := p.search(head)) else None for p in (_JSON_STATUS, _JSON_TYPE))
    elif not status and (named := _NAMED_STATUS.search(head, 0, _CLAUSE_CHARACTERS)):
        status = named[1]
    if not (status or kind) and _TOO_LONG.search(head, 0, _CLAUSE_CHARACTERS):
        kind = "ContextWindowExceededError"
    return int(status) if status else None, None if kind == "Error" else kind


def _head(error: str) -> str:
    """A JSON error has its type after its message, so its end is read too."""
    is_long_json = len(error) > 2 * _HEAD_CHARACTERS and error.lstrip().startswith("{")
    return "{" + error[-_HEAD_CHARACTERS:] if is_long_json else error[: 2 * _HEAD_CHARACTERS]


def error_kind(error: str) -> str:
    """Such as `HTTP 500 (InternalServerError)`. It gives its own results back unchanged."""
    if error.startswith(REFUSED):
        return f"{REFUSED} ({error_kind(error.removeprefix(REFUSED).strip(' (')[:_HEAD_CHARACTERS])})"
    status, kind = _parts(_head(error))
    if status:
        return f"HTTP {status} ({kind})" if kind else f"HTTP {status}"
    opening = error[:_HEAD_CHARACTERS].partition(":")[0]
    return kind or next((words for pattern, words in _PHRASES if pattern.search(opening)), UNKNOWN)


def is_clients_mistake(error: str) -> bool:
    status, kind = _parts(_head(error))
    return kind in _CLIENT_TYPES if status is None else status < 500 and status not in _SERVER_SIDE
