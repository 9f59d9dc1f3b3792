"""The server to test, as the user named it: one that is up, or one to launch."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from alh.errors import UsageError
from alh.server.access import Access

EMBEDDED = "embedded"
VLLM = "vllm"
MAX_URLS = 256


@dataclass(frozen=True, kw_only=True)
class Target:
    urls: tuple[str, ...] = ()  # replicas, or one load balancer
    metrics_urls: tuple[str, ...] = ()  # in place of each replica's own
    access: Access = field(default_factory=Access)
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
        for option, urls in (("--url", self.urls), ("--metrics-url", self.metrics_urls)):
            if len(urls) > MAX_URLS:
                raise UsageError(f"{option} is given {len(urls):,} times, past the limit of {MAX_URLS}")
        if self.urls:
            launching[" ".join(self.engine_args)] = self.engine_args
            _refuse(launching, "is for an engine that alh launches; --url names one that is already up")
        elif self.metrics_urls:
            raise UsageError("--metrics-url goes with --url; in an engine file, set `metrics_url`")
        elif self.launches in (EMBEDDED, VLLM) and self.engine_args and self.engine_args[0][:1] != "-":
            raise UsageError(
                "an argument has no flag. For a server that is up, put --url before its address; "
                "an engine's own flags go after --"
            )
        if self.launches != EMBEDDED:
            _refuse(embedded, "is for the embedded engine only")
        else:
            _refuse(plugin, "is for real vLLM; add --engine vllm")
        if self.launches != VLLM:
            _refuse({"--vllm": self.vllm}, "goes with --engine vllm")

    @property
    def launches(self) -> str | None:
        if self.urls:
            return None
        return self.engine or (VLLM if self.vllm else EMBEDDED)


def _refuse(options: Mapping[str, object], reason: str) -> None:
    for option, given in options.items():
        if given:
            raise UsageError(f"{option} {reason}")
