"""How a delimited file is laid out, judged from its first lines."""

import csv
import io
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import groupby, islice

from redan.core import limits
from redan.core.errors import InputError
from redan.core.text import counted
from redan.data import roles
from redan.data.cells import MISSING
from redan.data.raw_table import clean_names
from redan.data.streams import decode
from redan.data.table import numbered

SEPARATORS = ",\t;| "
SAMPLE_LINES, SAMPLE_BYTES = 60, 2**20
SHORTEST_RUN = 32


@dataclass(frozen=True)
class Dialect:
    separator: str
    names: tuple[str, ...]
    # The header's cells as written, or () where there is none.
    header: tuple[str, ...] = ()
    # The lines above the first row.
    preamble: int = 0
    quoted: bool = True
    # A long run of columns that seem to hold one 0 or 1 each.
    bits: range = range(0)
    notes: tuple[str, ...] = ()

    def records(self, text: str) -> Iterator[tuple[int, list[str]]]:
        """The cells of each record, after the number of lines that it and those before it take."""
        return _records(text, self.separator, self.quoted)


def _records(text: str, separator: str, quoted: bool = True) -> Iterator[tuple[int, list[str]]]:
    lines = io.StringIO(text, newline="\n")
    if quoted and '"' in text:
        reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
        return ((reader.line_num, cells) for cells in reader)
    return enumerate((line.rstrip("\r\n").split(separator) for line in lines), 1)


def sniff(start: bytes, source: str) -> Dialect:
    """Find the separator and the header, past any title, comments and empty rows."""
    text = decode(_sample(start))
    limits.COLUMNS.check(max(map(text.partition("\n")[0].count, SEPARATORS[:-1])), source)
    try:
        readings = [(separator, _filled(text, separator)) for separator in SEPARATORS if separator in text]
        separator, records = max(readings or [(",", _filled(text, ","))], key=lambda each: _fit(*each))
    except csv.Error as error:
        raise InputError(f"{source} is not valid CSV ({error}). Check its quotes and line ends.") from error
    if not records:
        raise InputError(f"{source} is empty. Give a file with a header and rows.")
    width = _usual_width(records)
    limits.COLUMNS.check(width, source)
    at = _header_at(records, width)
    line, cells = records[at]
    body = [row for _, row in records[at + 1 :] if len(row) == width]
    notes = [f"Passed over {counted(at, 'line')} above the table."] if at else []
    if _is_row(cells, body):
        notes.append("The file has no header, so its columns are f0, f1, ...")
        bits = _longest_run([cells, *body])
        return Dialect(separator, numbered(width), preamble=line - 1, bits=bits, notes=tuple(notes))
    if len(cells) == width - 1 and '"' in text:
        cells = ["", *cells]  # R gives its row names no heading.
    names = clean_names([cells[0].removeprefix("# "), *cells[1:]])
    return Dialect(separator, names, tuple(cells), line, bits=_longest_run(body), notes=tuple(notes))


def _sample(start: bytes) -> bytes:
    lines: list[bytes] = []
    size = 0
    for line in islice(io.BytesIO(start), SAMPLE_LINES):
        lines.append(line)
        size += len(line)
        if size > SAMPLE_BYTES and len(lines) > 4:
            break
    return b"".join(lines)


def _filled(text: str, separator: str) -> list[tuple[int, list[str]]]:
    return [(line, cells) for line, cells in _records(text, separator) if any(map(str.strip, cells))]


def _usual_width(records: list[tuple[int, list[str]]]) -> int:
    widths = Counter(len(cells) for _, cells in records)
    return max(widths, key=lambda width: (widths[width], width), default=0)


def _fit(separator: str, records: list[tuple[int, list[str]]]) -> tuple[bool, bool, int, bool, int]:
    """Ranks separators. A comma loses a tie, since decimal commas split every row evenly too."""
    width = _usual_width(records)
    even = sum(len(cells) == width for _, cells in records)
    return width > 1, separator != " ", even, separator in ";\t", width


def _header_at(records: list[tuple[int, list[str]]], width: int) -> int:
    """The first record that is no title. A spreadsheet pads its titles to the table's width."""
    for at, (_, cells) in enumerate(records):
        filled = sum(bool(cell.strip()) for cell in cells)
        comment = cells[0].startswith("#") and len(cells) != width
        if not comment and (filled >= width - 1 > 1 or filled > max(width // 2, min(2, width - 1))):
            return at
    return 0


def _is_row(cells: list[str], body: list[list[str]]) -> bool:
    """Whether the first record is data: it has numbers wherever the rows below it have."""
    if any(roles.key(cell) in roles.LABELS for cell in (cells[0], cells[-1])):
        return False
    numbers = [cell for cell in cells if _is_number(cell)]
    if len(numbers) > 2 and numbers == [str(at) for at in range(len(numbers))]:
        return False  # pandas' default header
    below = body[0] if body else ["0"] * len(cells)
    pairs = zip(cells, below, strict=False)
    return bool(numbers) and all(
        _is_number(cell) or cell.strip().lower() in MISSING for cell, under in pairs if _is_number(under)
    )


def _is_number(cell: str) -> bool:
    try:
        float(cell.replace(",", "."))
    except ValueError:
        return False
    return True


def _longest_run(rows: list[list[str]]) -> range:
    longest, start = range(0), 0
    for plain, run in groupby({"0", "1", "?"}.issuperset(cells) for cells in zip(*rows, strict=False)):
        stop = start + sum(1 for _ in run)
        if plain and stop - start > len(longest):
            longest = range(start, stop)
        start = stop
    return longest if len(longest) >= max(SHORTEST_RUN, start // 2) else range(0)
