"""The report as one HTML file, with no script and nothing to fetch."""

import math
import shlex
from collections.abc import Mapping, Sequence
from datetime import UTC, datetime
from importlib.resources import files
from itertools import islice

import jinja2
import msgspec
import yaml
from msgspec.structs import asdict

from alh import __version__
from alh.durations import format_duration
from alh.model.records import COLD_CACHE_EVENTS, RunInfo
from alh.model.verdict import CoverageState, Verdict
from alh.report import wording
from alh.report.charts import Charts, chart_style, load_chart, position_bars
from alh.report.coverage import coverage_lines, other_notes, reasons
from alh.report.page import Page
from alh.report.panels import Colour, acceptance_by_position, overall_panels, sentinel_panel, type_panel
from alh.report.timeline import Timeline

_MOST_CHARTS = 6  # of each kind
_MOST_TILES = 120
_MOST_MARKS = 50
_MOST_DETAILS = 30  # for each state of coverage


def render_html(
    verdict: Verdict, timeline: Timeline, runs: Sequence[RunInfo], settings: Mapping[str, object]
) -> str:
    names = wording.ranked_types(verdict)
    start = timeline.started_at or 0.0
    in_order = sorted([*timeline.events, *timeline.restarts], key=lambda event: event.observed_at)
    events = [(event.observed_at - start, event.kind, event.message) for event in in_order]
    marks_s = [time_s for time_s, kind, _ in events if kind in COLD_CACHE_EVENTS][:_MOST_MARKS]
    type_panels = list(islice(filter(None, (type_panel(n, timeline, verdict) for n in names)), _MOST_TILES))
    sentinel_panels = list(
        islice(filter(None, (sentinel_panel(n, timeline, verdict) for n in names)), _MOST_CHARTS)
    )
    with chart_style():
        return _template("report").render(
            verdict=verdict,
            run=runs[0] if runs else None,
            started=timeline.started_at and f"{datetime.fromtimestamp(start, UTC):%Y-%m-%d %H:%M} UTC",
            length_s=timeline.bins.end_s,
            coverage=coverage_lines(verdict),
            coverage_details=[
                line
                for state in (CoverageState.CHECKED, CoverageState.NOT_APPLICABLE)
                for line in reasons(verdict.coverage, state)[:_MOST_DETAILS]
            ],
            notes=other_notes(verdict),
            names=names,
            alerted={finding.prompt_type for finding in verdict.findings},
            charts=Charts(timeline.bins.end_s, marks_s),
            has_marks=bool(marks_s),
            type_panels=type_panels,
            most_charts=_MOST_CHARTS,
            sentinel_panels=sentinel_panels,
            overall_panels=overall_panels(timeline, verdict),
            positions=acceptance_by_position(timeline.bins),
            events=events,
            events_left_out=timeline.event_count - len(timeline.events),
            configuration=_configuration(runs, settings),
        )


def render_page(page: Page) -> str:
    with chart_style():
        plots = [
            (plot, *load_chart(plot)) for plot in page.plots if any(curve.points for curve in plot.curves)
        ]
    return _template("page").render(page=page, plots=plots)


def _configuration(runs: Sequence[RunInfo], settings: Mapping[str, object]) -> str:
    sections = {
        f"run {number}" if len(runs) > 1 else "run": asdict(run)
        | {"engine_command": shlex.join(run.engine_command)}
        for number, run in enumerate(runs, 1)
    }
    plain = msgspec.to_builtins({**sections, **settings})
    return yaml.safe_dump(plain, sort_keys=False, allow_unicode=True, width=math.inf)


def _template(name: str) -> jinja2.Template:
    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters.update(duration=format_duration, text=wording.printable)
    folder = files("alh.report")
    return environment.from_string(
        folder.joinpath(f"{name}.html.jinja").read_text("utf-8"),
        {
            "stylesheet": folder.joinpath("report.css").read_text("utf-8"),
            "wording": wording,
            "position_bars": position_bars,
            "Colour": Colour,
            "version": __version__,
        },
    )
