"""An audit's evasions in words, from its rows. No function here holds more rows than it shows."""

import math
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from redan.core.text import escape_controls, shorten
from redan.report.document import TextTable
from redan.report.folder import damage_error, parse_json, read_errors, validate_record
from redan.report.records import AuditRecord, EvadedRow
from redan.report.rules import edit_in_words, entries

# With the limit on the packed rows, they keep a page under 10 MB, even if every character needs escaping.
MOST_ROWS = 1_000
MOST_CHARACTERS = 400
HEAD = ("row", "cost", "what the attacker does")
# A row's own status stands before its edits, whose names could be anything.
_STATUS = re.compile(rb'[^}]*?"status": ?"(\w+)"')


def listed_positions(record: AuditRecord) -> list[int]:
    """The positions, among the evaded rows, of those that the page lists: all, or an even spread."""
    evaded = record["summary"]["evaded"]
    return [at * evaded // min(evaded, MOST_ROWS) for at in range(min(evaded, MOST_ROWS))]


def lines_of(path: Path) -> Iterator[bytes]:
    with read_errors(path), path.open("rb") as file:
        yield from file


def read(path: Path, record: AuditRecord, every: bool = False) -> Iterator[EvadedRow]:
    """The rows of a rows.jsonl that the page lists, or `every` evaded one."""
    wanted = set(listed_positions(record))
    rows = evaded = 0
    for line in lines_of(path):
        rows += 1
        if (status := _STATUS.match(line)) and status[1] == b"evaded":
            if every or evaded in wanted:
                yield validate_record(parse_json(line, path), EvadedRow, path)
            evaded += 1
    if (rows, evaded) != (record["summary"]["malicious"], record["summary"]["evaded"]):
        raise damage_error(path, "it does not have the rows that result.json counts")


def table(record: AuditRecord, rows: Iterable[EvadedRow], packed_rows: str = "") -> TextTable:
    """The cheapest first."""
    ordered = sorted(
        ((row, cost, shorten(says, MOST_CHARACTERS)) for row, cost, says in _describe(record, rows)),
        key=lambda evasion: evasion[1],
    )
    evaded = record["summary"]["evaded"]
    caption = (
        f"All {evaded:,}, the cheapest first."
        if len(ordered) == evaded
        else f"This table lists {len(ordered):,} of the {evaded:,} evasions, spread evenly over the data. "
        "Words are sought in those alone, and a row's number in all rows."
    )
    cells = [(str(row), f"{cost:.4g}", says) for row, cost, says in ordered]
    caption = f"{caption} The model itself confirmed each one." if evaded else "No evasion was found."
    return TextTable(HEAD, cells, f"{caption} Rows count from 0.", searchable=True, packed_rows=packed_rows)


def csv_lines(record: AuditRecord, rows: Iterable[EvadedRow]) -> Iterator[str]:
    """No spreadsheet reads a formula in any cell."""
    yield ",".join(HEAD)
    for row, cost, says in _describe(record, rows):
        # Some spreadsheets split at semicolons, whatever the quotes say.
        cell = re.sub(r'(^|;)(?=[ "]*[-=+@])', r"\1'", says).replace('"', '""')
        yield f'{row:d},{cost:.10g},"{cell}"'


def _describe(record: AuditRecord, rows: Iterable[EvadedRow]) -> Iterator[tuple[int, float, str]]:
    """Each row's number, the cost of its evasion, and its edits in words. Derived columns are left out."""
    rules = {name: entry for entry in entries(record["rules"]) for name in entry["names"]}
    actions = {action["name"] for action in record["rules"].get("actions", ())}
    derived = record["rules"].get("derived", {})

    def word(name: str, row: EvadedRow) -> str:
        entry, new, old = rules.get(name), row["edits"][name], row.get("old", {}).get(name)
        if entry and entry["binary"] and not isinstance(new, str):
            return edit_in_words(entry, name, math.nan, new or 0)
        if not entry or old is None or new is None or isinstance(old, str) or isinstance(new, str):
            was = f" from {_cell(old)}" if "old" in row else ""
            return f"set {name}{was} to {_cell(new)}"
        said = edit_in_words(entry, name, old, new)
        column = f"{name} " if entry.get("says") else ""
        return said if name in actions else f"{said} ({column}from {_cell(old)} to {_cell(new)})"

    for row in rows:
        says = ", ".join(word(name, row) for name in row["edits"] if name not in derived)
        yield row["row"], row["upper"], escape_controls(says)


def _cell(value: float | str | None) -> str:
    return "empty" if value is None else value if isinstance(value, str) else f"{value:,.10g}"
