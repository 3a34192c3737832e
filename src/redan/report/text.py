"""A document as lines for a terminal, without its charts. `cli.common.say` prints them."""

from collections.abc import Iterable, Iterator

from rich.cells import cell_len

from redan.core.text import printable
from redan.report.document import Block, Bullets, Command, Document, Facts, Figures, Section, Table

# Of a searchable table, which only the page can search.
_MOST_ROWS = 10


def document_lines(document: Document) -> list[str]:
    """The verdict and everything under it."""
    return lines([document.subject, document.verdict, *document.lead, *document.sections])


def lines(blocks: Iterable[Block]) -> list[str]:
    """The blocks, with an empty line between two. Folded sections are left out."""
    shown = filter(None, (list(_block(block)) for block in blocks))
    return [printable(line).rstrip() for block in shown for line in ("", *block)][1:]


def _block(block: Block) -> Iterator[str]:
    match block:
        case str():
            yield block
        case Figures(items):
            width = max((len(value) for value, _, _ in items), default=0)
            yield from (f"  {value:>{width}}  {label}" for value, label, _ in items)
        case Facts(items):
            width = max([12, *(len(title) for title, _ in items)]) + 2
            yield from (f"{title:<{width}}{text}" for title, text in items)
        case Bullets(items):
            yield from (f"- {text}" for text in items)
        case Table():
            yield from _table(block)
        case Command():
            yield from filter(None, (block.why, f"  {block.line}"))
        case Section(folded=False):
            if body := lines(block.blocks):
                yield from (block.heading, "-" * cell_len(printable(block.heading)), *body)


def _table(table: Table) -> Iterator[str]:
    shown = table.rows[: _MOST_ROWS if table.searchable else None]
    rows = [list(map(printable, row)) for row in (table.head, *shown)]
    full = [row for row in rows if len(row) == len(table.head)]
    widths, numeric = [max(map(cell_len, column)) for column in zip(*full, strict=True)], table.numeric
    if table.caption:
        yield table.caption
    for row in rows:
        if len(row) < len(widths):
            yield "  ".join(row)
            continue
        gaps = [" " * (width - cell_len(cell)) for cell, width in zip(row, widths, strict=False)]
        yield "  ".join(
            gap + cell if right else cell + gap for cell, gap, right in zip(row, gaps, numeric, strict=False)
        )
    if len(shown) < len(table.rows):
        yield f"The report has {len(table.rows) - len(shown):,} more rows."
