"""What may be kept of an engine's log line that could quote a prompt: when, where and what type of error."""

import os
import re

WITHHOLDING = "[alh] The workload holds your own text, so the engine's messages are left out from here on.\n"

_HEAD_CHARACTERS = 1000
# vLLM's prefixes are `(EngineCore pid=1) ` and `ERROR 01-02 03:04:05 [core.py:67] `.
_LINE = re.compile(
    r"(?P<process>\(\w{1,40} pid=\d+\) )?"
    r"(?P<place>(?:WARNING|ERROR|CRITICAL) \d\d-\d\d \d\d:\d\d:\d\d \[[\w./]+\.py:\d+\] )?"
    r"(?:(?P<trace>Traceback \(most recent call last\):"
    r'|[ |]+File "(?P<file>[^"\0]+)", line \d+, in [\w<>]+$'
    r"|(?:\w+\.)*[A-Z][A-Za-z]{0,40}(?:Error|Exception)(?=:|$)))?",
    re.ASCII,
)


def without_message(line: str) -> str:
    """Empty where nothing is left. A frame in a file that is not here comes from a traceback in a prompt."""
    parts = _LINE.match(line[:_HEAD_CHARACTERS])
    assert parts  # every part of it is optional
    trace = parts["trace"] or ""
    if parts["file"] and not os.access(parts["file"], os.F_OK):
        trace = ""
    if not (trace or parts["place"]):
        return ""
    return f"{parts['process'] or ''}{parts['place'] or ''}{trace}".rstrip() + "\n"
