"""Charts as inline SVG, by Matplotlib. Axis titles and legends are left to the page, where they wrap."""

import io
import re
import threading
import warnings
from collections.abc import Sequence
from itertools import cycle
from typing import Any

import matplotlib
import numpy as np
from matplotlib import ticker
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.backends.backend_svg import FigureCanvasSVG
from matplotlib.colors import LinearSegmentedColormap, LogNorm, Normalize, to_rgba
from matplotlib.figure import Figure
from matplotlib.font_manager import FontProperties
from matplotlib.textpath import text_to_path
from rich.cells import cell_len

from redan.core.text import escape_controls, shorten
from redan.report.document import Bars, Chart, Heat, Lines, Scale

# In points. It is little wider than a phone, so that text keeps a legible size at every width of page.
WIDTH = 480
# The largest type in the style sheet, in points.
_LARGEST = 15.5
_BAR_HEIGHT = 16
_LABEL_HEIGHT = 28
_SERIES = ("one", "two", "three", "four", "five", "six", "seven", "eight")
# Each of the style sheet's colours is drawn as a stand-in, and swapped for its variable afterwards.
_PAINT = {
    name: f"#0102{at:02x}"
    for at, name in enumerate(("ink", "soft", "line", "good", "doubt", "bad", "quiet", *_SERIES))
}
_STYLE = {
    "svg.fonttype": "none",
    "text.parse_math": False,
    "font.size": 13,
    "font.family": "DejaVu Sans",
    "text.color": _PAINT["ink"],
    "axes.edgecolor": _PAINT["line"],
    "axes.axisbelow": True,
    "axes.facecolor": "none",
    "figure.facecolor": "none",
    "grid.color": _PAINT["line"],
    **{f"axes.spines.{side}": False for side in ("left", "right", "top")},
    **{f"{axis}tick.labelcolor": _PAINT["soft"] for axis in "xy"},
    **{f"{axis}tick.{kind}.size": 0 for axis in "xy" for kind in ("major", "minor")},
    **{f"{axis}tick.major.pad": 7 for axis in "xy"},
}
# Matplotlib's settings are global.
_drawing = threading.Lock()


def legend(chart: Chart) -> list[tuple[str, str, bool]]:
    """Each series' name, its colour's name, and whether it is dashed."""
    spare = cycle(_SERIES)
    if isinstance(chart, Lines):
        return [(one.name, one.tone or next(spare), one.dashed) for one in chart.series]
    return [(name, next(spare), False) for name, _ in chart.series] if isinstance(chart, Bars) else []


def svg(chart: Chart, salt: str) -> str:
    """The same chart and salt give the same text. Charts on one page need different salts."""
    defaults: Any = {key: value for key, value in matplotlib.rcParamsDefault.items() if key != "backend"}
    with (
        _drawing,
        matplotlib.rc_context(defaults | _STYLE | {"svg.hashsalt": salt}),
        warnings.catch_warnings(),
    ):
        # Of glyphs that the browser's fonts will supply, and of axes with nothing on them.
        warnings.simplefilter("ignore")
        if isinstance(chart, Lines):
            axes = _lines(chart)
        else:
            axes = _bars(chart) if isinstance(chart, Bars) else _heat(chart)
        text = io.StringIO()
        FigureCanvasSVG(axes.figure.figure).print_svg(
            text, metadata=dict.fromkeys(("Creator", "Date", "Format", "Type"))
        )
    drawn = text.getvalue()
    drawn = re.sub(r"<style.*?</style>", "", drawn[drawn.index("<svg") :], flags=re.DOTALL)
    # Text is escaped, so only tags match.
    return re.sub(r"<[^>]+>\s*", lambda tag: _restyle_tag(tag[0]), drawn)


def _restyle_tag(tag: str) -> str:
    """The tag with the style sheet's colours, without ids or fonts, and with numbers cut to two decimals."""
    for name, stand_in in _PAINT.items():
        tag = tag.replace(stand_in, f"var(--{name})")
    tag = re.sub(r'(?<=<g) id="[^"]*"| xmlns(:\w+)?="[^"]*"|font(-family|-size)?: [^;"]*;? ?', "", tag)
    return re.sub(r"(\.\d\d)\d+", r"\1", " ".join(tag.split())) if "transform" not in tag else tag.rstrip()


def _axes(height: float, left: float, right: float = 28, top: float = 12, bottom: float = 30) -> Axes:
    """Axes on a new figure of this height, with these margins. All are in points, 72 to the inch."""
    figure = Figure((WIDTH / 72, height / 72))
    return figure.add_axes(
        (left / WIDTH, bottom / height, 1 - (left + right) / WIDTH, 1 - (top + bottom) / height)
    )


def _lines(chart: Lines) -> Axes:
    axes = _axes(290, left=54)
    step = chart.style == "steps"
    for one, (_, colour, _) in zip(chart.series, legend(chart), strict=True):
        y = np.array(one.y, float)
        paint = _PAINT[colour]
        if one.high is not None:
            low = y if one.low is None else np.array(one.low, float)
            # Between a proof and a bound on it lies what is undecided.
            shade = _PAINT["doubt"] if colour == "good" and one.low is None else paint
            high = np.array(one.high, float)
            axes.fill_between(one.x, low, high, step="post" if step else None, color=shade, alpha=0.22, lw=0)
        if colour == "good" and step:
            axes.fill_between(one.x, y, step="post", color=paint, alpha=0.1, linewidth=0)
        dots = chart.style == "points" or len(y) == 1 or (not step and len(y) <= 12)
        axes.plot(
            one.x,
            y,
            color=paint,
            linewidth=1.6 if one.dashed else 2.4,
            linestyle="" if chart.style == "points" else "--" if one.dashed else "-",
            drawstyle="steps-post" if step else "default",
            marker="o" if dots or step else "",
            # The last step has no length.
            markevery=slice(-1, None) if step else None,
            markersize=4 if chart.style == "lines" else 6,
            clip_on=False,
            zorder=3 if one.dashed else 4,
        )
    axes.set(xscale=_spacing(chart.x_scale), yscale=_spacing(chart.y_scale))
    axes.margins(x=0.04 if chart.style == "points" else 0)
    if chart.y_scale != "log":
        bottom, top = axes.get_ylim()
        floor = bottom if axes.dataLim.ymin < 0 else 0
        whole = chart.y_scale == "share" and (step or 0.5 < axes.dataLim.ymax <= 1)
        axes.set_ylim(floor, 1 if whole else max(top, 0))
    _ticks(axes.xaxis, chart.x_scale, all(float(x).is_integer() for one in chart.series for x in one.x))
    _ticks(axes.yaxis, chart.y_scale)
    axes.grid(axis="y")
    widest = max(_width(_number(tick, chart.y_scale)) for tick in axes.get_yticks())
    area = axes.get_position()
    axes.set_position(area.from_extents(max(10 + widest, 30) / WIDTH, *area.extents[1:]))
    return axes


def _bars(chart: Bars) -> Axes:
    """Each label stands above its bars, where a long one has the whole width."""
    colours = [colour for _, colour, _ in legend(chart)]
    groups = [
        [(values[at], colour) for (_, values), colour in zip(chart.series, colours, strict=True)]
        for at in range(len(chart.labels))
    ]
    # A series with no value for a label leaves no gap there.
    groups = [[bar for bar in group if bar[0] is not None] or group[:1] for group in groups]
    height = max(sum(_LABEL_HEIGHT + _BAR_HEIGHT * len(group) for group in groups), _LABEL_HEIGHT)
    axes = _axes(height + 6, left=2, right=72, top=0, bottom=6)
    top = 0
    axes.set_xscale(_spacing(chart.scale))
    edge = axes.get_yaxis_transform()
    for label, group in zip(chart.labels, groups, strict=True):
        axes.text(0, top + 19, _fit_label(label, WIDTH - 4), transform=edge)
        for at, (value, colour) in enumerate(group):
            length = value or 0
            middle = top + 24 + _BAR_HEIGHT * (at + 0.5)
            axes.barh(middle, length, _BAR_HEIGHT - 3, color=_PAINT[colour])
            axes.annotate(
                "-" if value is None else _number(value, chart.scale),
                (max(length, 0), middle),
                (5, 0),
                "data" if length > 0 or chart.scale != "log" else edge,
                "offset points",
                va="center",
                color=_PAINT["soft"],
            )
        top += _LABEL_HEIGHT + _BAR_HEIGHT * len(group)
    axes.margins(x=0.05 if chart.scale == "log" else 0)
    axes.set_ylim(height, 0)
    axes.set_axis_off()
    return axes


def _heat(chart: Heat) -> Axes:
    rows, columns = ([_fit_label(name, 170) for name in names] for names in (chart.rows, chart.columns))
    values = np.ma.masked_invalid(np.array(chart.values, float).reshape(len(rows), len(columns)))
    left = 10 + max(map(_width, rows), default=0)
    longest = max(map(_width, columns), default=0)
    room = (WIDTH - left - 28) / max(len(columns), 1)
    slanted = longest > 32 and longest > room - 6
    top = 14 + (longest if slanted else 12)
    cells = min(26 * max(len(rows), 1), 620)
    height = top + cells + 54
    axes = _axes(height, left, top=top, bottom=54)
    # One colour at rising opacity suits a light page and a dark one.
    shades = LinearSegmentedColormap.from_list("", [to_rgba(_PAINT["bad"], alpha) for alpha in (0.06, 1)])
    logarithmic = chart.scale == "log" and bool((values > 0).filled(False).any())
    norm = (
        LogNorm()
        if logarithmic
        else Normalize(min(values.filled(0).min(initial=0), 0), values.filled(0).max(initial=0) or 1)
    )
    mesh = axes.pcolormesh(values, cmap=shades, norm=norm, linewidth=0)
    axes.set_xticks(
        *_thin_labels(columns, room / (18 if slanted else longest + 6)), rotation=90 if slanted else 0
    )
    axes.set_yticks(*_thin_labels(rows, cells / max(len(rows), 1) / 18))
    axes.xaxis.tick_top()
    axes.invert_yaxis()
    key = axes.figure.add_axes((left / WIDTH, 28 / height, 1 - (left + 28) / WIDTH, 10 / height))
    bar = axes.figure.colorbar(
        mesh, key, orientation="horizontal", values=norm.inverse(np.linspace(0, 1, 21))
    )
    bar.outline.set_visible(False)
    _ticks(key.xaxis, chart.scale if logarithmic or chart.scale == "share" else "linear")
    return axes


def _width(text: str) -> float:
    """In points, at the largest type. The font at hand is a wide one, but lacks CJK."""
    drawn = text_to_path.get_text_width_height_descent(text, FontProperties(size=_LARGEST), ismath=False)[0]
    return max(drawn, 0.5 * _LARGEST * cell_len(text))


def _fit_label(label: str, room: float) -> str:
    text = shorten(escape_controls(label), 80)
    while (width := _width(text)) > room:
        text = shorten(text, int(len(text) * room / width))
    return text


def _thin_labels(labels: Sequence[str], fit: float) -> tuple[Sequence[float], Sequence[str]]:
    """Every label, or every few where only the share `fit` of them has room."""
    every = int(np.ceil(1 / fit))
    return [at + 0.5 for at in range(0, len(labels), every)], labels[::every]


def _spacing(scale: Scale) -> str:
    return "log" if scale == "log" else "linear"


def _ticks(axis: Axis, scale: Scale, whole: bool = False) -> None:
    low, high = sorted(axis.get_view_interval())
    if scale == "log" and high > 20 * low:
        axis.set_major_locator(ticker.LogLocator(numticks=6))
    else:
        axis.set_major_locator(
            ticker.MaxNLocator(5, steps=[1, 2, 2.5, 5, 10], integer=whole and scale != "share")
        )
    axis.set_minor_locator(ticker.NullLocator())
    axis.set_major_formatter(lambda value, _: _number(value, scale))


def _number(value: float, scale: Scale) -> str:
    if scale == "share":
        return f"{100 * value:.{2 if abs(value) < 0.1 else 3 if value <= 0.999 else 6}g}%"
    if abs(value) >= 1e15:
        return f"{value:.2g}"
    for least, unit, letter in ((1e12, 1e12, "T"), (1e9, 1e9, "G"), (1e6, 1e6, "M"), (1e4, 1e3, "k")):
        if abs(value) >= least:
            return f"{value / unit:.4g}{letter}"
    return f"{value:,.4g}"
