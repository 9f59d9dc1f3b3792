"""Made-up lines in the form of vLLM's log."""

from datetime import UTC, datetime

from tests.store.sample_runs import START

STARTED = "Initializing a V1 LLM engine (v0.22.1) with config: speculative_config=SpeculativeConfig(method='eagle3')"


def line(at, text):
    return f"(APIServer pid=1) INFO {datetime.fromtimestamp(at, UTC):%m-%d %H:%M:%S} [loggers.py:9] {text}"


def stats(tokens_per_s, running=2, hit_rate=80, rank=0):
    return (
        f"Engine {rank:03}: Avg prompt throughput: {(100 - hit_rate) * tokens_per_s / 5:.1f} tokens/s, "
        f"Avg generation throughput: {tokens_per_s:.1f} tokens/s, Running: {running} reqs, Waiting: 0 reqs, "
        f"GPU KV cache usage: 2.0%, Prefix cache hit rate: {hit_rate:.1f}%"
    )


def drafts(length):
    accepted = round(1000 * (length - 1))
    rates = ", ".join(f"{accepted / 1000 * share / 6:.3f}" for share in (3, 2, 1))
    return (
        f"SpecDecoding metrics: Mean acceptance length: {length:.2f}, Accepted throughput: 1.00 tokens/s, "
        f"Drafted throughput: 300.00 tokens/s, Accepted: {accepted} tokens, Drafted: 3000 tokens, "
        f"Per-position acceptance rate: {rates}, Avg Draft acceptance rate: {accepted / 30:.1f}%"
    )


def intervals(lengths, start=START, **fields):
    """Each message after its time."""
    return [
        (start + 10 * place, text)
        for place, length in enumerate(lengths)
        for text in (stats(100 * length, **fields), drafts(length))
    ]
