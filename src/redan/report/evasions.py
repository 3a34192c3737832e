"""An audit's evasions in words, from its rows. No function here holds more rows than it shows."""

import json
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from redan.core.text import printable, shortened
from redan.report.document import Table
from redan.report.folder import Record

# Together they keep a page under 10 MB, even if every character needs escaping.
MOST_ROWS, MOST_CHARACTERS = 1_000, 1_000
HEAD = ("row", "cost", "what the attacker does")
# A row's own status stands before its edits, whose names could be anything.
_EVADED = re.compile(rb'[^}]*?"status": ?"(\w+)"')


def shown(record: Record) -> list[int]:
    """The positions, among the evaded rows, of those that the page lists: all, or an even spread."""
    evaded = record["summary"]["evaded"]
    return [at * evaded // min(evaded, MOST_ROWS) for at in range(min(evaded, MOST_ROWS))]


def read(path: Path, record: Record, every: bool = False) -> Iterator[Record]:
    """The rows of a rows.jsonl that the page lists, or `every` evaded one."""
    wanted, rows, evaded = set(shown(record)), 0, 0
    with path.open("rb") as file:
        for line in file:
            rows += 1
            if (status := _EVADED.match(line)) and status[1] == b"evaded":
                if every or evaded in wanted:
                    yield json.loads(line)
                evaded += 1
    if (rows, evaded) != (record["summary"]["malicious"], record["summary"]["evaded"]):
        raise ValueError("rows.jsonl does not have the rows that result.json counts")


def table(record: Record, rows: Iterable[Record]) -> Table:
    """The cheapest first."""
    ordered = sorted(_worded(record, rows, MOST_CHARACTERS), key=lambda row: row[1])
    evaded = record["summary"]["evaded"]
    caption = (
        f"All {evaded:,}, the cheapest first."
        if len(ordered) == evaded
        else f"This table lists {len(ordered):,} of the {evaded:,} evasions, spread evenly over the data, "
        "and searches only those. All are in rows.jsonl."
    )
    cells = [(str(row), f"{cost:.4g}", says) for row, cost, says in ordered]
    return Table(HEAD, cells, f"{caption} The model itself confirmed each one. Rows count from 0.", True)


def csv_lines(record: Record, rows: Iterable[Record]) -> Iterator[str]:
    """A cell starts with a verb, never with a name, so that no spreadsheet reads a formula in it."""
    yield ",".join(HEAD)
    for row, cost, says in _worded(record, rows):
        # Some spreadsheets split at semicolons, whatever the quotes say.
        cell = re.sub(r';(?=[ "]*[-=+@])', ";'", says).replace('"', '""')
        yield f'{row:d},{cost:.10g},"{cell}"'


def _worded(record: Record, rows: Iterable[Record], most: int = 2**62) -> Iterator[tuple[int, float, str]]:
    rules = record["rules"]
    binary = {name for entry in rules["features"] if entry["binary"] for name in entry["names"]}
    derived = rules.get("derived", {})

    def word(name: str, value: float | str) -> str:
        if name in binary:
            return f"{'add' if value else 'remove'} {name}"
        return f"set {name} to {value if isinstance(value, str) else format(value, '.10g')}"

    for row in rows:
        says = ", ".join(word(name, value) for name, value in row["edits"].items() if name not in derived)
        yield row["row"], row["upper"], shortened(printable(says), most)
