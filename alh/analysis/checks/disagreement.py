"""Where a server's counters and its responses tell different stories. alh goes by the responses, and says so."""

from collections.abc import Iterator

from alh.analysis.windows.tally import Sum, Tally
from alh.model.counters import Rises

_LEAST_REQUESTS = 100
_HIT_RATE_MARGIN = 0.1
_LENGTH_MARGIN = 0.15  # the counters hold the sentinels too
_WHY = "Either other clients share the server, or its counters are wrong; alh goes by the responses."


def counter_notes(tally: Tally, counters: Rises) -> Iterator[str]:
    if tally[Sum.OK] < _LEAST_REQUESTS:
        return
    hit, queried = counters.get("cache_hit_tokens"), counters.get("cache_queried_tokens")
    if (
        hit == 0
        and counters.get("output_tokens")
        and tally[Sum.CACHED_TOKENS]
        and not counters.get("external_hit_tokens")
    ):
        yield "Responses report cache hits while the server's hit counter stays at 0: the counter is wrong."
    elif hit is not None and queried and tally[Sum.PROMPT_TOKENS]:
        cached, prompts = tally.other_cached_tokens, tally.other_prompt_tokens
        seen = (tally[Sum.CACHED_TOKENS] + cached) / (tally[Sum.PROMPT_TOKENS] + prompts)
        counted = (hit + counters.get("external_hit_tokens", 0)) / queried
        if abs(counted - seen) > _HIT_RATE_MARGIN:
            yield f"The server's counters give a hit rate of {counted:.0%}, and its responses {seen:.0%}. {_WHY}"
    steps, length = counters.get("spec_steps"), tally.acceptance_length()
    if steps and length and "accepted_tokens" in counters and not tally[Sum.ESTIMATED]:
        counted = 1 + counters["accepted_tokens"] / steps
        if abs(counted / length - 1) > _LENGTH_MARGIN:
            yield (
                f"The server's counters give an acceptance length of {counted:.2f}, and its responses "
                f"{length:.2f}. {_WHY}"
            )
