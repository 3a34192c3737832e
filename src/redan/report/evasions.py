"""An audit's evasions in words, from its rows. No function here holds more rows than it shows."""

import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from redan.core.text import escape_controls, shorten
from redan.report.document import TextTable
from redan.report.folder import damage_error, parse_json, read_errors, validate_record
from redan.report.records import AuditRecord, EvadedRow

# Together they keep a page under 10 MB, even if every character needs escaping.
MOST_ROWS = 1_000
MOST_CHARACTERS = 1_000
HEAD = ("row", "cost", "what the attacker does")
# A row's own status stands before its edits, whose names could be anything.
_STATUS = re.compile(rb'[^}]*?"status": ?"(\w+)"')


def listed_positions(record: AuditRecord) -> list[int]:
    """The positions, among the evaded rows, of those that the page lists: all, or an even spread."""
    evaded = record["summary"]["evaded"]
    return [at * evaded // min(evaded, MOST_ROWS) for at in range(min(evaded, MOST_ROWS))]


def read(path: Path, record: AuditRecord, every: bool = False) -> Iterator[EvadedRow]:
    """The rows of a rows.jsonl that the page lists, or `every` evaded one."""
    wanted = set(listed_positions(record))
    rows = evaded = 0
    with read_errors(path), path.open("rb") as file:
        for line in file:
            rows += 1
            if (status := _STATUS.match(line)) and status[1] == b"evaded":
                if every or evaded in wanted:
                    yield validate_record(parse_json(line, path), EvadedRow, path)
                evaded += 1
    if (rows, evaded) != (record["summary"]["malicious"], record["summary"]["evaded"]):
        raise damage_error(path, "it does not have the rows that result.json counts")


def table(record: AuditRecord, rows: Iterable[EvadedRow]) -> TextTable:
    """The cheapest first."""
    ordered = sorted(
        ((row, cost, shorten(says, MOST_CHARACTERS)) for row, cost, says in _describe(record, rows)),
        key=lambda evasion: evasion[1],
    )
    evaded = record["summary"]["evaded"]
    caption = (
        f"All {evaded:,}, the cheapest first."
        if len(ordered) == evaded
        else f"This table lists {len(ordered):,} of the {evaded:,} evasions, spread evenly over the data, "
        "and searches only those. All are in rows.jsonl."
    )
    cells = [(str(row), f"{cost:.4g}", says) for row, cost, says in ordered]
    caption += " The model itself confirmed each one. Rows count from 0."
    return TextTable(HEAD, cells, caption, searchable=True)


def csv_lines(record: AuditRecord, rows: Iterable[EvadedRow]) -> Iterator[str]:
    """A cell starts with a verb, never with a name, so that no spreadsheet reads a formula in it."""
    yield ",".join(HEAD)
    for row, cost, says in _describe(record, rows):
        # Some spreadsheets split at semicolons, whatever the quotes say.
        cell = re.sub(r';(?=[ "]*[-=+@])', ";'", says).replace('"', '""')
        yield f'{row:d},{cost:.10g},"{cell}"'


def _describe(record: AuditRecord, rows: Iterable[EvadedRow]) -> Iterator[tuple[int, float, str]]:
    """Each row's number, the cost of its evasion, and its edits in words. Derived columns are left out."""
    binary = {name for entry in record["rules"]["features"] if entry["binary"] for name in entry["names"]}
    derived = record["rules"].get("derived", {})

    def word(name: str, value: float | str | None) -> str:
        if name in binary:
            return f"{'add' if value else 'remove'} {name}"
        if value is None:
            return f"empty {name}"
        return f"set {name} to {value if isinstance(value, str) else format(value, '.10g')}"

    for row in rows:
        says = ", ".join(word(name, value) for name, value in row["edits"].items() if name not in derived)
        yield row["row"], row["upper"], escape_controls(says)
