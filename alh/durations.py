"""Lengths of time, as people type and read them."""

import math
import re

from alh.errors import UsageError

_PART = r"(\d+(?:\.\d*)?|\.\d+)\s*(ms|s|m|h|d)\s*"


def parse_duration(text: str) -> float:
    """Seconds in `90s`, `3m`, `1h30m`, `7d` or a bare number of seconds."""
    spelled = text.strip().lower()
    if spelled[-1:].isdigit() and not re.search("[a-z]", spelled):
        spelled += "s"
    unit_s = {"ms": 0.001, "s": 1, "m": 60, "h": 3600, "d": 86400}
    seconds = sum(float(number) * unit_s[unit] for number, unit in re.findall(_PART, spelled))
    if re.sub(_PART, "", spelled) or not 0 < seconds < math.inf:
        raise UsageError(f"{text!r} is not a positive duration; write it like 90s, 3m or 1h30m")
    return seconds


def format_duration(seconds: float) -> str:
    minutes, whole_s = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    if hours:
        return f"{hours}h{minutes:02}m"
    return f"{minutes}m{whole_s:02}s" if minutes else f"{whole_s}s"


def format_latency(seconds: float) -> str:
    """To three digits."""
    if seconds >= 100:
        return f"{seconds:.0f} s"
    return f"{seconds:.3g} s" if seconds >= 0.9995 else f"{round(seconds * 1000, 3):.3g} ms"
