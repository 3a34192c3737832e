"""A document as one page that opens offline."""

import base64
import hashlib
from importlib.resources import files
from itertools import count, groupby
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup, escape

from redan.core.text import printable
from redan.report.document import Chart, Document, Figures

_pages = Environment(
    loader=PackageLoader("redan.report"),
    autoescape=True,
    undefined=StrictUndefined,
    finalize=lambda value: (
        printable(value) if isinstance(value, str) and not isinstance(value, Markup) else value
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
        from redan.report import charts

        return Markup(charts.svg(chart, str(next(numbers)))), charts.legend(chart)

    return _pages.get_template("page.html").render(
        document=document,
        style=Markup(style),
        script=Markup(script),
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        drawn=drawn,
        kind=lambda block: "str" if isinstance(block, str) else type(block).__name__,
        runs=lambda blocks: [(charts, list(run)) for charts, run in groupby(blocks, _is_chart)],
        figures=[block for block in document.lead if isinstance(block, Figures)],
        chart=next(filter(_is_chart, document.lead), None),
    )


def framed(document: Document) -> str:
    """The page for a notebook's cell. The frame keeps its styles and its script to itself."""
    return (
        f'<iframe title="{escape(printable(document.subject))}" sandbox="allow-scripts" '
        f'style="width:100%;height:720px;border:0;resize:vertical" '
        f'srcdoc="{escape(page(document))}"></iframe>'
    )


def _is_chart(block: Any) -> bool:
    return isinstance(block, Chart)
