"""`/metrics`, under vLLM's names and labels."""

from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from alh.engine.options import Limits
from alh.engine.scheduler import Scheduler

_BUCKETS_S = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300)


class Metrics(Collector):
    def __init__(self, scheduler: Scheduler, limits: Limits, model_name: str) -> None:
        self._scheduler = scheduler
        self._limits = limits
        self._labels = {"engine": "0", "model_name": model_name}
        self._registry = CollectorRegistry()
        self._registry.register(self)
        ProcessCollector(registry=self._registry)
        self.time_to_first_token = self._histogram("time_to_first_token_seconds", "Arrival to first token.")
        self.inter_token_latency = self._histogram(
            "inter_token_latency_seconds", "Between a request's steps."
        )
        self.time_per_output_token = self._histogram(
            "request_time_per_output_token_seconds", "A request's mean time for each token after the first."
        )
        self.request_latency = self._histogram("e2e_request_latency_seconds", "Arrival to last token.")
        finished = Counter(
            "vllm:request_success",
            "Ended requests.",
            [*self._labels, "finished_reason"],
            registry=self._registry,
        )
        self.finished = {
            reason: finished.labels(*self._labels.values(), reason) for reason in ("stop", "length", "abort")
        }

    def render(self) -> bytes:
        return generate_latest(self._registry)

    def collect(self) -> Iterator[Metric]:
        scheduler, totals, limits = self._scheduler, self._scheduler.totals, self._limits
        yield self._gauge("num_requests_running", "Requests that hold KV blocks.", len(scheduler.running))
        yield self._gauge("num_requests_waiting", "Requests in the queue.", len(scheduler.waiting))
        yield self._gauge(
            "kv_cache_usage_perc", "Share of KV blocks held, from 0 to 1.", scheduler.cache.usage
        )
        yield self._counter("prefix_cache_queries", "Prompt tokens looked up.", totals.queried_tokens)
        yield self._counter("prefix_cache_hits", "Prompt tokens found cached.", totals.hit_tokens)
        yield self._counter("prompt_tokens", "Prompt tokens, cached or not.", totals.prompt_tokens)
        yield self._counter("generation_tokens", "Output tokens.", totals.output_tokens)
        yield self._counter("num_preemptions", "Requests sent back to the queue.", totals.preemptions)
        yield self._gauge(
            "cache_config_info",
            "The cache's settings, in the labels.",
            1,
            block_size=str(limits.block_size),
            num_gpu_blocks=str(limits.kv_blocks),
            enable_prefix_caching=str(limits.enable_prefix_caching),
            prefix_cache_retention_interval=str(limits.retention_interval),
        )
        if limits.draft_tokens:
            yield from self._collect_speculation()

    def _collect_speculation(self) -> Iterator[Metric]:
        totals = self._scheduler.totals
        accepted = totals.accepted_by_position
        yield self._counter("spec_decode_num_drafts", "Verify steps.", totals.verify_steps)
        yield self._counter("spec_decode_num_draft_tokens", "Draft tokens verified.", totals.draft_tokens)
        yield self._counter("spec_decode_num_accepted_tokens", "Draft tokens accepted.", sum(accepted))
        by_position = CounterMetricFamily(
            "vllm:spec_decode_num_accepted_tokens_per_pos",
            "Draft tokens accepted, by their place in the draft.",
            labels=[*self._labels, "position"],
        )
        for position, count in enumerate(accepted):
            by_position.add_metric([*self._labels.values(), str(position)], count)
        yield by_position

    def _counter(self, name: str, meaning: str, value: int) -> Metric:
        family = CounterMetricFamily(f"vllm:{name}", meaning, labels=list(self._labels))
        family.add_metric(list(self._labels.values()), value)
        return family

    def _gauge(self, name: str, meaning: str, value: float, **labels: str) -> Metric:
        family = GaugeMetricFamily(f"vllm:{name}", meaning)
        family.add_sample(family.name, self._labels | labels, value)
        return family

    def _histogram(self, name: str, meaning: str) -> Histogram:
        histogram = Histogram(
            f"vllm:{name}", meaning, self._labels, buckets=_BUCKETS_S, registry=self._registry
        )
        return histogram.labels(**self._labels)


class Stopwatch:
    """Times one request for the histograms."""

    def __init__(self, metrics: Metrics, arrived_at: float) -> None:
        self._metrics = metrics
        self._arrived_at = self._last_at = arrived_at
        self._first_at: float | None = None

    def on_tokens(self, now: float, output_tokens: int, finished: bool) -> None:
        if self._first_at is None:
            self._first_at = now
            self._metrics.time_to_first_token.observe(now - self._arrived_at)
        else:
            self._metrics.inter_token_latency.observe(now - self._last_at)
        self._last_at = now
        if finished:
            self._metrics.request_latency.observe(now - self._arrived_at)
            self._metrics.time_per_output_token.observe((now - self._first_at) / max(1, output_tokens - 1))
