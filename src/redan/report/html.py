"""A document as one HTML page that opens offline."""

import base64
import gc
import hashlib
from collections.abc import Sequence
from functools import cache
from importlib import import_module
from importlib.resources import files
from itertools import count, groupby
from types import ModuleType

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup, escape

from redan.core.text import escape_controls
from redan.report.document import Block, Chart, Document, Figures, TextTable

_pages = Environment(
    loader=PackageLoader("redan.report"),
    autoescape=True,
    undefined=StrictUndefined,
    finalize=lambda value: (
        escape_controls(value) if isinstance(value, str) and not isinstance(value, Markup) else value
    ),
    trim_blocks=True,
    lstrip_blocks=True,
)


def page(document: Document) -> str:
    """The page may load nothing, and may run only its own search."""
    style, script = (
        files("redan.report").joinpath("templates", name).read_text("utf-8")
        for name in ("page.css", "search.js")
    )
    numbers = count()

    def drawn(chart: Chart) -> tuple[Markup, list[tuple[str, str, bool]]]:
        charts = _charts()
        return Markup(charts.svg(chart, str(next(numbers)))), charts.legend(chart)

    return _pages.get_template("page.html").render(
        document=document,
        style=Markup(style),
        script=Markup(script),
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        drawn=drawn,
        kind=lambda block: "str" if isinstance(block, str) else type(block).__name__,
        runs=lambda blocks: [(charts, list(run)) for charts, run in groupby(blocks, _is_chart)],
        **_first_screen(document.lead),
    )


def notebook_frame(document: Document) -> str:
    """The page for a notebook's cell. The frame keeps its styles and its script to itself."""
    return (
        f'<iframe title="{escape(escape_controls(document.subject))}" sandbox="allow-scripts" '
        f'style="width:100%;height:720px;border:0;resize:vertical" '
        f'srcdoc="{escape(page(document))}"></iframe>'
    )


@cache
def _charts() -> ModuleType:
    """Matplotlib loads only for a page with a chart, and a third faster with the collector paused."""
    collecting = gc.isenabled()
    gc.disable()
    try:
        return import_module("redan.report.charts")
    finally:
        if collecting:
            gc.enable()


def _first_screen(lead: Sequence[Block]) -> dict[str, object]:
    """The first chart has text beside it. Figures and tables need the whole width, above it or below."""
    at = next((at for at, block in enumerate(lead) if _is_chart(block)), None)
    if at is None:
        return {"above": lead, "chart": None, "beside": [], "below": []}
    places: dict[str, list[Block]] = {"above": [], "beside": [], "below": []}
    for place, block in enumerate(lead):
        if isinstance(block, Figures | TextTable):
            places["above" if place < at or isinstance(block, Figures) else "below"].append(block)
        elif place != at:
            places["below" if _is_chart(block) else "beside"].append(block)
    return {"chart": lead[at], **places}


def _is_chart(block: Block) -> bool:
    return isinstance(block, Chart)
