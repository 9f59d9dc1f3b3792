"""The closing summary: what happened, and what to try next."""

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from alh.analysis.verdict import Finding, Outcome, Signal, Verdict
from alh.durations import format_duration

_TYPES_SHOWN = 8
_FINDINGS_SHOWN = 20


def plain(text: str, style: str = "") -> Text:
    """Text from users and servers, shown as it is: neither markup nor terminal control codes."""
    return Text("".join(c if c.isprintable() else repr(c)[1:-1] for c in text), style)


def finding_line(finding: Finding) -> Text:
    heading = f"ALERT at {format_duration(finding.alerted_at_s)} ({finding.signal}, {finding.shape}) "
    return Text.assemble((heading, "bold red"), plain(finding.message))


def types_table(verdict: Verdict) -> Table:
    """The types that alerted, then the busiest."""
    alerted = {finding.prompt_type for finding in verdict.findings}
    ranked = sorted(verdict.types.items(), key=lambda item: (item[0] not in alerted, -item[1].requests))
    has_sentinels = any(summary.sentinel_baseline for summary in verdict.types.values())
    table = Table("type", box=box.SIMPLE_HEAD, show_edge=False, caption_justify="left")
    for heading in ("requests", "AL", "hit rate", *(["sentinel AL"] if has_sentinels else [])):
        table.add_column(heading, justify="right")
    for name, summary in ranked[:_TYPES_SHOWN]:
        cells = [
            f"{summary.requests:,}",
            _number(summary.acceptance_length, ".2f"),
            _number(summary.cache_hit_rate, ".1%"),
        ]
        if has_sentinels:
            cells.append(
                f"{_number(summary.sentinel_baseline, '.2f')} to {_number(summary.sentinel_current, '.2f')}"
            )
        table.add_row(plain(name), *cells, style="red" if name in alerted else None)
    if len(ranked) > _TYPES_SHOWN:
        table.caption = f" and {len(ranked) - _TYPES_SHOWN} more types"
    return table


def print_summary(verdict: Verdict) -> None:
    console = Console(highlight=False)
    if verdict.types:
        console.print(types_table(verdict))
        console.line()
    counts = verdict.requests
    console.print(f"{counts.sent:,} requests sent, {counts.ok:,} ok, {counts.failed:,} failed")
    print_conclusion(console, verdict)


def print_conclusion(console: Console, verdict: Verdict) -> None:
    colour = {Outcome.PASS: "green", Outcome.REGRESSION: "red", Outcome.INCONCLUSIVE: "yellow"}[
        verdict.verdict
    ]
    lines = [finding_line(finding) for finding in verdict.findings[:_FINDINGS_SHOWN]]
    if len(verdict.findings) > _FINDINGS_SHOWN:
        lines.append(
            Text(f"and {len(verdict.findings) - _FINDINGS_SHOWN} more alerts; --json lists them all")
        )
    lines += [plain(f"note: {note}", "dim") for note in verdict.notes]
    lines.append(Text.assemble((f"{verdict.verdict.upper()}: ", f"bold {colour}"), plain(verdict.summary)))
    lines += [Text(f"Next: {step}") for step in dict.fromkeys(map(_next_step, verdict.findings))]
    if verdict.verdict is Outcome.INCONCLUSIVE:
        lines.append(Text("Next: remove the cause above, and try again."))
    for line in lines:
        console.print(line, soft_wrap=True)


def _number(value: float | None, spec: str) -> str:
    return "-" if value is None else format(value, spec)


def _next_step(finding: Finding) -> str:
    if finding.cache_damaged:
        return (
            "POST /reset_prefix_cache, or a restart, restores AL until the damage builds up again. "
            "On vLLM 0.10.1 to 0.22.1, upgrade or try --patch lookahead."
        )
    match finding.signal:
        case Signal.ACCEPTANCE_LENGTH:
            return "soak again with prefix caching off, to learn whether the cache is involved."
        case Signal.CACHE_HIT_RATE:
            return "check that prefix caching is on and that the KV cache can hold the hot prefixes."
        case Signal.TIME_TO_FIRST_TOKEN | Signal.TIME_PER_OUTPUT_TOKEN:
            return "look for throttling or other load on the machine from the onset on, then profile a step."
        case Signal.ERRORS | Signal.STALL:
            return "read the engine's log around the time of the alert."
        case Signal.OUTPUT:
            return "soak again with speculation off, then with prefix caching off, to see which changes the text."
        case Signal.MEMORY:
            return "find which of the engine's processes grows, and profile its heap."
        case Signal.PREEMPTIONS:
            return "give the KV cache more memory, or let fewer sequences run at once."
