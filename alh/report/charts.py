"""Draws panels as SVG with matplotlib. No user's text enters a drawing: titles and keys are HTML."""

import base64
import io
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import cycle

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import (
    EngFormatter,
    Formatter,
    FuncFormatter,
    MaxNLocator,
    MultipleLocator,
    NullFormatter,
    PercentFormatter,
)

from alh.report.page import Plot
from alh.report.panels import Colour, Panel

_TICK_STEPS_S = (1, 5, 15, 30, 60, 120, 300, 900, 1800, 3600, 7200, 10_800, 21_600, 43_200, 86_400)
_MOST_ALERT_MARKS = 10
# The least that an AL axis spans on each side of the baseline, so that noise does not look like a slide.
_CHART_MARGIN = 0.08
_TILE_MARGIN = 0.15
_CURVE_COLOURS = (Colour.MAIN, Colour.SECOND, "#1d7f4e", "#7a4fb3", "#1b2330", "#2aa1b3")
_WIDEST_LINEAR = 100  # times, from the least latency to the greatest


@contextmanager
def chart_style() -> Iterator[None]:
    """The same look whatever the user's matplotlibrc says."""
    with matplotlib.rc_context():
        matplotlib.rcdefaults()
        matplotlib.rcParams.update(
            {
                "svg.fonttype": "none",
                "svg.hashsalt": "alh",
                "font.size": 8.5,
                "font.sans-serif": ["Arial", "Liberation Sans", "DejaVu Sans"],
                "axes.spines.top": False,
                "axes.spines.right": False,
                "axes.spines.left": False,
                "axes.edgecolor": "#c5ccd6",
                "axes.grid": True,
                "axes.grid.axis": "y",
                "axes.axisbelow": True,
                "axes.formatter.useoffset": False,
                "grid.color": "#e9edf2",
                "xtick.color": "#c5ccd6",
                "xtick.labelcolor": "#5a6472",
                "ytick.labelcolor": "#5a6472",
                "ytick.left": False,
            }
        )
        yield


class Charts:
    """Draws over one run's time axis. Axes are slow to make, so each size is made once and reused."""

    def __init__(self, end_s: float, marks_s: Sequence[float]) -> None:
        self._marks_s = marks_s
        self._chart = _new_axes()
        self._tile = Figure(figsize=(1.6, 0.6)).add_axes((0, 0, 1, 1))
        self._tile.set_axis_off()
        end_s = max(end_s, 1.0)
        for axes in (self._chart, self._tile):
            axes.set_xlim(0, end_s * 1.02)
        step_s = next((s for s in _TICK_STEPS_S if end_s / s <= 6.5), np.ceil(end_s / 6 / 86_400) * 86_400)
        self._chart.xaxis.set_major_locator(MultipleLocator(step_s))
        self._chart.xaxis.set_major_formatter(FuncFormatter(lambda seconds, _: _clock(seconds)))

    def chart(self, panel: Panel) -> str:
        self._chart.yaxis.set_major_formatter(_formatter(panel.unit))
        return self._draw(self._chart, panel, _CHART_MARGIN)

    def tile(self, panel: Panel) -> str:
        return self._draw(self._tile, panel, _TILE_MARGIN)

    def _draw(self, axes: Axes, panel: Panel, margin: float) -> str:
        for artist in (*axes.lines, *axes.patches):
            artist.remove()
        for line in panel.lines:
            values = line.series.values
            if line.style == "diamonds":
                axes.plot(line.series.times_s, values, "D", color=line.colour, markersize=4, zorder=3)
                continue
            known = np.pad(np.isfinite(values), 1)
            axes.plot(
                line.series.times_s,
                values,
                color=line.colour,
                linestyle=(0, (3, 1.5)) if line.style == "dashed" else "-",
                linewidth=1.4 if axes is self._chart else 1.1,
                marker="o",
                markersize=2.6 if axes is self._chart else 1.8,
                markeredgewidth=0,
                # A point with no neighbour has no line to show it.
                markevery=list(known[1:-1] & ((len(values) < 30) | ~(known[:-2] | known[2:]))),
            )
        if panel.baseline:
            axes.axhline(panel.baseline, color=Colour.MUTED, linewidth=0.8, zorder=1.8)
        for mark_s in self._marks_s if axes is self._chart else ():
            axes.axvline(mark_s, color=Colour.MUTED, linewidth=0.9, linestyle=":")
        for alert in panel.alerts[:_MOST_ALERT_MARKS]:
            axes.axvline(alert.alerted_at_s, color=Colour.ALERT, linewidth=1.1)
        if panel.alerts and (first := panel.alerts[0]).onset_s is not None:
            axes.axvspan(first.onset_s, first.alerted_at_s, color=Colour.ALERT, alpha=0.07, linewidth=0)
        axes.set_ylim(*_limits(panel, margin))
        return _data_url(axes)


def position_bars(shares: Mapping[str, Sequence[float]]) -> str:
    axes = _new_axes()
    for offset, colour, values in zip(
        (-0.19, 0.19), (Colour.MUTED, Colour.MAIN), shares.values(), strict=False
    ):
        axes.bar(np.arange(1, len(values) + 1) + offset, values, width=0.36, color=colour)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    axes.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    axes.set_ylim(0, 1.03)
    return _data_url(axes)


def load_chart(plot: Plot) -> tuple[str, list[tuple[str, str, str]]]:
    """The drawing, and the label, colour and style of each of its keys."""
    axes, colours, keys = _new_axes(), cycle(_CURVE_COLOURS), []
    for curve in plot.curves:
        if curve.points:
            colour, style = (Colour.MUTED, "dashed") if curve.is_faint else (next(colours), "solid")
            axes.plot(
                *zip(*curve.points, strict=True),
                color=colour,
                linestyle=style,
                linewidth=1.3,
                marker="o",
                markersize=3,
            )
            keys.append((curve.label, str(colour), style))
    if plot.capacity_rps:
        axes.axvline(plot.capacity_rps, color=Colour.ALERT, linewidth=1.1)
        keys.append(("capacity", Colour.ALERT, "upright"))
    values = [value for curve in plot.curves for _, value in curve.points]
    if (
        plot.unit == "s" and max(values) > _WIDEST_LINEAR * min(values) > 0
    ):  # an overload would flatten the rest
        axes.set_yscale("log")
        axes.yaxis.set_minor_formatter(NullFormatter())
    else:
        axes.set_ylim(0, 1.03 if plot.unit == "%" else 1.1 * max(values) or 1)
    axes.set_xlim(0, 1.04 * axes.get_xlim()[1])
    axes.yaxis.set_major_formatter(_formatter(plot.unit))
    return _data_url(axes), keys


def _formatter(unit: str) -> Formatter:
    if unit == "%":
        return PercentFormatter(1, decimals=0)
    return EngFormatter(unit) if unit else FuncFormatter(lambda value, _: f"{value:,.6g}")


def _new_axes() -> Axes:
    axes = Figure(figsize=(4.0, 1.85)).add_axes((0.135, 0.125, 0.83, 0.84))
    axes.yaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 2.5, 5, 10]))
    return axes


def _limits(panel: Panel, margin: float) -> tuple[float, float]:
    if panel.unit == "%":
        return -0.02, 1.03
    values = np.concatenate([line.series.values for line in panel.lines])
    if panel.baseline:
        values = np.append(values, [panel.baseline * (1 - margin), panel.baseline * (1 + margin)])
    low, high = 0.0 if panel.from_zero else np.nanmin(values), np.nanmax(values) or 1.0
    return low - 0.03 * (high - low), high + 0.08 * (high - low)


def _clock(seconds: float) -> str:
    """The two largest units, with no zero part: `90` is `1m30s` and `7200` is `2h`."""
    parts, left = [], round(max(seconds, 0))
    for unit, length in (("d", 86_400), ("h", 3600), ("m", 60), ("s", 1)):
        count, left = divmod(left, length)
        parts += [f"{count}{unit}"] if count else []
    return "".join(parts[:2]) or "0"


def _data_url(axes: Axes) -> str:
    svg = io.BytesIO()
    figure = axes.figure
    assert isinstance(figure, Figure)
    figure.savefig(
        svg, format="svg", transparent=True, metadata=dict.fromkeys(("Date", "Creator", "Format", "Type"))
    )
    return f"data:image/svg+xml;base64,{base64.b64encode(svg.getvalue()).decode()}"
