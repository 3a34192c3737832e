"""A document as GitHub's Markdown, without its charts."""

import html
import re
from collections.abc import Iterable, Iterator, Sequence

from redan.core.text import escape_controls, percent
from redan.report.document import (
    Block,
    Breakdown,
    Bullets,
    Command,
    Document,
    Facts,
    Figures,
    Section,
    TextTable,
)

# What would start markup, a list, a link or an emoji.
_MARKUP = re.compile(r"[\\`*_<>|&~$#]|^[-+=\[]|\](?=[(\[:])|:(?=\S)|(?<=www)\.", re.IGNORECASE)
# GitHub takes at most 65,536 characters in a comment.
_SUMMARY_CHARACTERS = 60_000
_SUMMARY_ROWS = 10


def markdown(document: Document) -> str:
    """The whole document."""
    head = [f"# {_text(document.subject)}", f"**{_text(document.verdict)}**"]
    return "\n\n".join([*head, *_blocks([*_first_screen(document), *document.sections], 2)]) + "\n"


def summary(document: Document) -> str:
    """For a pull request: the first screen, then as many sections as fit, folded and with short tables."""
    first, rest = document.headline
    head = filter(None, [f"### {_text(first)}", _text(rest), f"Redan: {_text(document.subject)}"])
    text = "\n\n".join([*head, *_blocks(_first_screen(document), 4, _SUMMARY_ROWS)])
    for section in document.sections:
        body = "\n\n".join(_blocks(section.blocks, 4, _SUMMARY_ROWS))
        heading = _break_links(html.escape(escape_controls(section.heading), quote=False))
        folded = f"\n\n<details><summary>{heading}</summary>\n\n{body}\n\n</details>"
        if body and len(text) + len(folded) <= _SUMMARY_CHARACTERS:
            text += folded
    return text + "\n"


def _first_screen(document: Document) -> list[Block]:
    facts = [("Warning", warning) for warning in document.warnings]
    if document.badges:
        facts.append(("Judgement", ". ".join(words for words, _ in document.badges) + "."))
    facts += document.brief
    if document.next_step:
        facts.append(("Next step", document.next_step))
    return [Facts(facts), *document.lead] if facts else list(document.lead)


def _blocks(blocks: Iterable[Block], level: int, most: int | None = None) -> Iterator[str]:
    """`level` is that of headings. A table of over twice `most` rows is cut to `most`."""
    for block in blocks:
        match block:
            case str():
                yield _text(block)
            case Figures(items):
                yield "\n".join(f"- **{_text(value)}** {_text(label)}" for value, label, _ in items)
            case Breakdown(parts, [*_, (caption, counts)], others):
                shares = [percent(count, sum(counts)) for count in counts]
                figures = Figures([(share, *part) for share, part in zip(shares, parts, strict=True)])
                yield from _blocks(
                    [caption, figures, *(f"{title}: {words}" for title, words, _ in others)], level
                )
            case Facts(items):
                yield "\\\n".join(f"**{_text(title)}:** {_text(text)}" for title, text in items)
            case Bullets(items):
                yield "\n".join(f"- {_text(text)}" for text in items)
            case TextTable():
                yield from _table(block, most if most and len(block.rows) > 2 * most else None)
            case Command():
                line = escape_controls(block.line)
                fence = "`" * max([2, *map(len, re.findall("`+", line))]) + "`"
                yield f"{_text(block.why)}\n\n{fence}sh\n{line}\n{fence}".lstrip()
            case Section():
                yield f"{'#' * level} {_text(block.heading)}"
                yield from _blocks(block.blocks, level + 1, most)


def _table(table: TextTable, most: int | None) -> Iterator[str]:
    def line(cells: Sequence[str]) -> str:
        return f"| {' | '.join(cells)} |"

    def row(cells: Sequence[str]) -> str:
        if len(cells) == 1 < len(table.head):
            return line([f"**{_text(cells[0])}**", *[""] * (len(table.head) - 1)])
        return line([_text(cell, within=True) for cell in cells])

    rows = table.rows[:most]
    if table.caption:
        yield _text(table.caption)
    rule = line(["--:" if numeric else "---" for numeric in table.numeric])
    yield "\n".join([row(table.head), rule, *map(row, rows)])
    if len(rows) < len(table.rows):
        yield f"The report has {len(table.rows) - len(rows):,} more rows."


def _text(text: str, within: bool = False) -> str:
    """`within` is for text that does not start a line, and so cannot start a list."""
    indent = " " if within else ""
    text = _MARKUP.sub(r"\\\g<0>", indent + escape_controls(text).strip()).lstrip()
    text = text if within else re.sub(r"^(\d+)([.)])(?= |$)", r"\1\\\2", text)
    return _break_links(text)


def _break_links(text: str) -> str:
    """A backslash does not keep GitHub from notifying @someone, or from linking #12."""
    return re.sub(r"@(?=\w)|#(?=\d)", r"\g<0><!-- -->", text)
