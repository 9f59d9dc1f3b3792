"""Writes a fault as `repro.py`, which needs only Python, and `report.md`, which is ready to paste into a tracker."""

import json
import platform
import re
import shlex
from importlib.resources import files
from pathlib import Path
from pprint import pformat

from alh import __version__
from alh.files.whole_file import whole_file
from alh.fuzz.bench import Bench
from alh.fuzz.cases import Case, Feature
from alh.fuzz.confirm import Fault
from alh.fuzz.oracles import Json
from alh.fuzz.player import DRAIN, ON_HEADERS, ON_SENDING

REPORT_NAME, SCRIPT_NAME = "report.md", "repro.py"
TITLES = {
    "text": "Wrong text",
    "steps": "Drafts are rejected that should be accepted",
    "hits": "Wrong prefix-cache hits",
    "usage": "Wrong usage counts",
    "form": "A malformed response",
    "blocks": "KV blocks stay in use when idle",
    "errors": "A valid request fails",
    "liveness": "Requests hang",
}
_SCRIPT_REQUESTS = 1500  # that all the attempts may add up to
_LEAST_ATTEMPTS, _MOST_ATTEMPTS = 3, 30
_LISTED = 20
_HEAD = '''"""Shows a fault that `alh fuzz` found: python repro.py URL

Exits 1 if the fault shows, 0 if it does not, and 3 if the schedule cannot be played. It needs Python 3.10 and no
package. An API key comes from ALH_API_KEY. The schedule is `FAULT`, at the end.
"""
'''
_TAIL = """
if __name__ == "__main__":
    try:
        sys.exit(main(sys.argv[1:], FAULT))
    except Exception as failure:  # Python's own status, 1, would say that the fault showed
        print(f"The script failed: {failure!r}", file=sys.stderr)
        sys.exit(3)
"""


def features_of(fault: Fault) -> list[Feature]:
    return sorted({feature for case in fault.cases for feature in case.features})


def headline(fault: Fault) -> str:
    count, features = len(fault.cases), features_of(fault)
    using = f" with {', '.join(features)}" if features and count <= _LISTED else ""
    return f"{TITLES[fault.violation.oracle]}, in {count:,} request{'s' * (count > 1)}{using}"


def recurrence(fault: Fault) -> str:
    if not fault.replays:
        return "It could not be replayed from a clean state, so the schedule is all that was sent."
    where = "on a restarted engine" if fault.needs_restart else "under a fresh cache salt"
    return f"It showed in {fault.shown} of {fault.replays} replays {where}."


def write_up(fault: Fault, bench: Bench, seed: int, folder: Path) -> None:
    requests = bench.requests(fault.cases, fault.only)
    for name, text in (
        (SCRIPT_NAME, _script(fault, bench, requests)),
        (REPORT_NAME, _report(fault, bench, requests, seed)),
    ):
        with whole_file(folder / name) as stream:
            stream.write(text.encode(errors="replace"))


def _script(fault: Fault, bench: Bench, requests: list[Json]) -> str:
    """The very code that judged the run, so that the two cannot disagree."""
    sources = [files("alh.fuzz").joinpath(name).read_text("utf-8") for name in ("oracles.py", "player.py")]
    code = "\n\n".join(re.sub(r"^from alh\..*\n", "", source, flags=re.M) for source in sources)
    is_steady = fault.shown == fault.replays > 1
    most = _MOST_ATTEMPTS // 3 if is_steady else _MOST_ATTEMPTS
    attempts = max(_LEAST_ATTEMPTS, min(most, _SCRIPT_REQUESTS // len(requests)))
    settings = pformat({"oracle": fault.violation.oracle, "attempts": attempts, "server": bench.facts})
    schedule = "".join(f"    {json.loads(json.dumps(request))!r},\n" for request in requests)
    return f'{_HEAD}\n{code}\n\nFAULT = {settings}\nFAULT["schedule"] = [\n{schedule}]\n{_TAIL}'


def _report(fault: Fault, bench: Bench, requests: list[Json], seed: int) -> str:
    fit, violation = bench.fit, fault.violation
    process = fit.server.process
    setting = {
        "server": fit.survey.version or "unknown version",
        "model": fit.server.model.id,
        "command": shlex.join(process.command.printable_argv) if process else "not launched by alh",
        "patches": ", ".join(bench.patches) or "none",
        "cache": json.dumps(fit.survey.metrics.cache_config),
        "found by": f"alh {__version__} fuzz, seed {seed}, on {platform.platform()}",
    }
    subject = "The server" if violation.index is None else f"Request {violation.index + 1}"
    rows = [_row(number, *pair) for number, pair in enumerate(zip(fault.cases, requests, strict=True), 1)]
    more = [f"\nand {len(rows) - _LISTED:,} more, which are in the script."] * (len(rows) > _LISTED)
    parts = [
        f"# {headline(fault)}",
        "## Environment",
        _fenced("\n".join(f"{name}: {value}" for name, value in setting.items())),
        "## Expected and got",
        f"{subject} broke the {violation.oracle} oracle.",
        _fenced(f"Expected: {violation.expected}\nGot:      {violation.got}"),
        "## To reproduce",
        f"Start the server, and run the attached script. It exits 1 if the fault shows. {recurrence(fault)} "
        f"It was first seen in a schedule of {fault.found_in:,} requests.",
        _fenced(f"python {SCRIPT_NAME} http://127.0.0.1:8000"),
        "\n".join(
            ["| # | Leaves | Prompt | `max_tokens` | With |", "|--:|---|---|--:|---|", *rows[:_LISTED], *more]
        ),
    ]
    if violation.index is not None:
        parts += [f"{subject}'s body:", _fenced(json.dumps(requests[violation.index]["body"]))]
    return "\n\n".join(parts) + "\n"


def _row(number: int, case: Case, request: Json) -> str:
    if number == 1 or case.wait == DRAIN:
        leaves = "on an idle server"
    else:
        leaves = f"after chunk {case.wait} of the last, or its end" if case.wait else "right behind the last"
    if Feature.RESET in case.features:
        return f"| {number} | {leaves} | | | a reset of the prefix cache |"
    traits = [str(feature) for feature in sorted(case.features - {Feature.CANCEL})]
    if (chunks := request.get("hang_up")) is not None:
        stage = {ON_SENDING: "once it is sent", ON_HEADERS: "at the headers"}.get(
            chunks, f"after chunk {chunks}"
        )
        traits.append(f"a hang-up {stage}")
    text = case.text
    prompt = f"{len(text.prompt):,} words, {text.prefix_words:,} of them prefix {text.prefix % 0x10000:04x}"
    return f"| {number} | {leaves} | {prompt} | {request['body']['max_tokens']} | {', '.join(traits)} |"


def _fenced(text: str) -> str:
    """A server's words cannot close the fence."""
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}\n{text}\n{fence}"
