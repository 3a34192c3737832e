"""A document as one HTML page that opens offline."""

import base64
import gc
import hashlib
import math
import re
from collections.abc import Sequence
from functools import cache
from importlib import import_module
from importlib.resources import files
from itertools import count, groupby
from types import ModuleType

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup, escape
from rich.cells import cell_len

from redan.core.text import escape_controls, percent
from redan.report.document import NEXT_STEPS, Block, Breakdown, Chart, Document, Figures, TextTable

# A table's least width is estimated in ems, for a wide font: of a character, and of a cell's padding.
_CHARACTER, _PADDING = 0.64, 1.1
# A longer word may be split, as it fits no column. A column of sentences needs this many characters.
_LONGEST_WORD, _SENTENCE = 50, 16
# The characters that fit one column of a card: see cards.css.
_CARD_COLUMN = 10
# A browser would break these at a hyphen: options, and numbers such as 1e-06.
_HYPHENATED = re.compile(r"--[a-z][\w-]*|\b[\d.]+e-\d+")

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
    """The page may load nothing, and may run only its own script."""
    style, script = (
        files("redan.report").joinpath("templates", name).read_text("utf-8")
        for name in ("page.css", "page.js")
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
        prose=_prose,
        zip=zip,
        layout=_layout,
        slider_stops=_slider_stops,
        next_steps=NEXT_STEPS,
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


def _prose(text: str) -> Markup:
    return Markup(_HYPHENATED.sub(r"<code>\g<0></code>", str(escape(escape_controls(text)))))


def _layout(table: TextTable) -> tuple[int, list[str]]:
    """The ems that the table needs for every word to stay whole, and each column's classes in page.css."""
    width = 0.0
    classes = []
    columns = zip(table.head, *(row for row in table.rows if len(row) == len(table.head)), strict=True)
    for (head, *cells), numeric in zip(columns, table.numeric, strict=True):
        word = max((cell_len(word) for cell in cells for word in escape_controls(cell).split()), default=0)
        longest = max(map(len, cells), default=0)
        whole = longest <= _CARD_COLUMN or longest <= word <= _SENTENCE
        least = max(longest if whole else word, *map(len, head.split()), min(longest // 2, _SENTENCE))
        width += _CHARACTER * min(least, _LONGEST_WORD) + _PADDING
        kinds = {
            "n": numeric,
            "whole": whole,
            "wide": (word if numeric else longest) > _CARD_COLUMN,
            "split": word > _LONGEST_WORD,
        }
        classes.append(" ".join(name for name, applies in kinds.items() if applies))
    return math.ceil(width), classes


def _slider_stops(block: Breakdown) -> list[object]:
    return [
        (escape_controls(caption), counts, [percent(count, sum(counts)) for count in counts])
        for caption, counts in block.stops
    ]


def _first_screen(lead: Sequence[Block]) -> dict[str, object]:
    """The first chart has text beside it. Figures and tables need the whole width, above it or below."""
    at = next((at for at, block in enumerate(lead) if _is_chart(block)), None)
    if at is None:
        return {"above": lead, "chart": None, "beside": [], "below": []}
    places: dict[str, list[Block]] = {"above": [], "beside": [], "below": []}
    for place, block in enumerate(lead):
        if isinstance(block, Figures | Breakdown | TextTable):
            places["above" if place < at or isinstance(block, Figures) else "below"].append(block)
        elif place != at:
            places["below" if _is_chart(block) else "beside"].append(block)
    return {"chart": lead[at], **places}


def _is_chart(block: Block) -> bool:
    return isinstance(block, Chart)
