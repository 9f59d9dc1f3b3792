"""The closing summary: what happened, and what to try next."""

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from alh.analysis.verdict import Finding, Outcome, Signal, Verdict
from alh.durations import format_duration
from alh.report.wording import kind, printable, ranked_types, request_counts, type_figures

_TYPES_SHOWN = 8
_FINDINGS_SHOWN = 20


def plain(text: str, style: str = "") -> Text:
    """Text from users and servers, shown as it is: neither markup nor terminal control codes."""
    return Text(printable(text), style)


def finding_line(finding: Finding) -> Text:
    heading = f"ALERT at {format_duration(finding.alerted_at_s)} ({kind(finding)}) "
    return Text.assemble((heading, "bold red"), plain(finding.message))


def types_table(verdict: Verdict) -> Table:
    alerted = {finding.prompt_type for finding in verdict.findings}
    ranked = ranked_types(verdict)
    has_sentinels = any(summary.sentinel_baseline for summary in verdict.types.values())
    headings = ["requests", "AL", "hit rate", *(["sentinel AL"] if has_sentinels else [])]
    table = Table("type", box=box.SIMPLE_HEAD, show_edge=False, caption_justify="left")
    for heading in headings:
        table.add_column(heading, justify="right")
    for name in ranked[:_TYPES_SHOWN]:
        figures = type_figures(verdict.types[name])
        table.add_row(plain(name), *map(figures.get, headings), style="red" if name in alerted else None)
    if len(ranked) > _TYPES_SHOWN:
        table.caption = f" and {len(ranked) - _TYPES_SHOWN} more types"
    return table


def print_summary(verdict: Verdict) -> None:
    console = Console(highlight=False)
    if verdict.types:
        console.print(types_table(verdict))
        console.line()
    if verdict.requests.sent:
        console.print(request_counts(verdict))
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
    standing = [finding for finding in verdict.findings if finding.resolved_at_s is None]
    lines += [Text(f"Next: {step}") for step in dict.fromkeys(map(_next_step, standing))]
    if verdict.verdict is Outcome.INCONCLUSIVE:
        lines.append(Text("Next: remove the cause above, and try again."))
    for line in lines:
        console.print(line, soft_wrap=True)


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
