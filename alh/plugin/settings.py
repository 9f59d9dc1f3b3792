"""What the plugin is asked to do, and the environment variables that say it."""

import math
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from .releases import BUGS

AUTO = "auto"
SAMPLER = "sampler"  # it fixes no bug and changes seeded texts, so `auto` leaves it out
PATCH_NAMES = (*(bug.patch for bug in BUGS), SAMPLER, AUTO)
REQUEST_LOG = "request-log"
KV_AUDIT = "kv-audit"

_ON, _OFF = ("1", "true", "yes", "on"), ("", "0", "false", "no", "off")
_DEFAULT_LOG_MB = 100.0


@dataclass(frozen=True, kw_only=True)
class Settings:
    patches: tuple[str, ...] = ()
    request_log: Path | None = None
    request_log_mb: float = _DEFAULT_LOG_MB
    kv_audit: bool = False
    reports: Path | None = None  # the folder that the launcher reads

    def __post_init__(self) -> None:
        for name in self.patches:
            if name not in PATCH_NAMES:
                raise ValueError(f"there is no patch named {name!r}; choose from {', '.join(PATCH_NAMES)}")

    @classmethod
    def from_environment(cls, environment: Mapping[str, str]) -> "Settings":
        log, reports = environment.get("ALH_REQUEST_LOG"), environment.get("ALH_PLUGIN_REPORTS")
        audit = environment.get("ALH_KV_AUDIT", "").strip().lower()
        if audit not in _ON + _OFF:
            raise ValueError(f"ALH_KV_AUDIT is {audit!r}; set it to 1 or 0")
        return cls(
            patches=tuple(environment.get("ALH_PATCHES", "").replace(",", " ").split()),
            request_log=Path(os.path.expanduser(log)) if log else None,
            request_log_mb=_megabytes(environment.get("ALH_REQUEST_LOG_MB")),
            kv_audit=audit in _ON,
            reports=Path(reports) if reports else None,
        )

    def variables(self) -> dict[str, str]:
        """The variables that ask for these settings. The log's size is left to the user's own."""
        return {
            "ALH_PATCHES": ",".join(self.patches),
            "ALH_REQUEST_LOG": str(self.request_log or ""),
            "ALH_KV_AUDIT": str(int(self.kv_audit)),
            "ALH_PLUGIN_REPORTS": str(self.reports or ""),
        }


def _megabytes(text: str | None) -> float:
    try:
        size_mb = float(text or _DEFAULT_LOG_MB)
    except ValueError:
        size_mb = math.nan
    if not 0 < size_mb < math.inf:
        raise ValueError(f"ALH_REQUEST_LOG_MB is {text!r}; set it to a number above 0")
    return size_mb
