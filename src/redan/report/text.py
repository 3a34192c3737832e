"""A document as lines for a terminal, without its charts. `cli.common.say` prints them."""

from collections.abc import Iterable, Iterator
from pathlib import Path

from rich.cells import cell_len

from redan.core.text import escape_controls
from redan.report.document import (
    Bullets,
    ColumnLayout,
    Command,
    Document,
    Facts,
    Figures,
    Section,
    TerminalBlock,
    TextTable,
)

# Of a searchable table, which only the page can search.
_MOST_ROWS = 10
# The least width of the titles of facts, so that separate lists of facts line up.
_TITLE_WIDTH = 12


def document_lines(document: Document, page: Path | None = None) -> list[str]:
    """The document's `terminal` blocks, or all of it if it names none, and then the path of its `page`."""
    whole = [document.subject, *document.warnings, document.verdict, *document.lead, *document.sections]
    *blocks, last = document.terminal or whole
    place = Facts([("Report", str(page))] if page else [])
    # The path joins a closing list of facts, and stands apart from anything else.
    return lines([*blocks, [last, place]] if isinstance(last, Facts) else [*blocks, last, place])


def lines(blocks: Iterable[TerminalBlock]) -> list[str]:
    """The blocks, with an empty line between two. Folded sections are left out."""
    shown = filter(None, (list(_block(block)) for block in blocks))
    return [escape_controls(line).rstrip() for block in shown for line in ("", *block)][1:]


def _block(block: TerminalBlock) -> Iterator[str]:
    match block:
        case str():
            yield block
        case list():
            yield from (line for part in block for line in _block(part))
        case Figures(items):
            width = max((len(value) for value, _, _ in items), default=0)
            yield from (f"  {value:>{width}}  {label}" for value, label, _ in items)
        case Facts(items):
            width = max([_TITLE_WIDTH, *(len(title) for title, _ in items)])
            yield from (f"{title:<{width}}  {text}" for title, text in items)
        case Bullets(items):
            yield from (f"- {text}" for text in items)
        case TextTable():
            yield from _table(block)
        case Command():
            yield from filter(None, (block.why, f"  {block.line}"))
        case Section(folded=False):
            if body := lines(block.blocks):
                yield from (block.heading, "-" * cell_len(escape_controls(block.heading)), *body)


def _table(table: TextTable) -> Iterator[str]:
    shown = table.rows[:_MOST_ROWS] if table.searchable else table.rows
    rows = [list(map(escape_controls, row)) for row in (table.head, *shown) if row]
    layout = table.layout or [
        ColumnLayout(gap=2 if at else 0, right=numeric) for at, numeric in enumerate(table.numeric)
    ]
    full = [row for row in rows if len(row) == len(layout)]
    widths = [max(map(cell_len, column)) for column in zip(*full, strict=True)]
    if table.caption:
        yield table.caption
    for row in rows:
        yield "  ".join(row) if len(row) < len(layout) else "".join(map(_pad_cell, row, widths, layout))
    if len(shown) < len(table.rows):
        yield f"The report has {len(table.rows) - len(shown):,} more rows."


def _pad_cell(cell: str, widest: int, column: ColumnLayout) -> str:
    padding = " " * (max(widest, column.width) - cell_len(cell))
    return " " * column.gap + (padding + cell if column.right else cell + padding)
