"""The server to test, as the user named it: one that is up, or one to launch."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from alh.errors import UsageError

EMBEDDED = "embedded"
VLLM = "vllm"


@dataclass(frozen=True, kw_only=True)
class Target:
    url: str | None = None
    metrics_url: str | None = None
    engine: str | None = None  # `embedded`, `vllm`, or an engine file
    vllm: Path | None = None
    model: str | None = None
    engine_args: tuple[str, ...] = ()
    patches: tuple[str, ...] = ()
    faults: tuple[str, ...] = ()  # handed to the embedded engine, and read by nothing else
    device: str | None = None
    request_log: bool = False
    kv_audit: bool = False

    def __post_init__(self) -> None:
        plugin = {"--patch": self.patches, "--request-log": self.request_log, "--kv-audit": self.kv_audit}
        embedded = {"--fault": self.faults, "--device": self.device}
        launching = {"--engine": self.engine, "--vllm": self.vllm, **embedded, **plugin}
        if self.url is not None:
            launching[" ".join(self.engine_args)] = self.engine_args
            _refuse(launching, "is for an engine that alh launches; --url names one that is already up")
        elif self.metrics_url:
            raise UsageError("--metrics-url goes with --url; in an engine file, set `metrics_url`")
        if self.launches != EMBEDDED:
            _refuse(embedded, "is for the embedded engine only")
        else:
            _refuse(plugin, "is for real vLLM; add --engine vllm")
        if self.launches != VLLM:
            _refuse({"--vllm": self.vllm}, "goes with --engine vllm")

    @property
    def launches(self) -> str | None:
        if self.url is not None:
            return None
        return self.engine or (VLLM if self.vllm else EMBEDDED)


def _refuse(options: Mapping[str, object], reason: str) -> None:
    for option, given in options.items():
        if given:
            raise UsageError(f"{option} {reason}")
