"""Sniffing a delimited file's separator, header and preamble from its first lines."""

import csv
import io
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import groupby, islice
from typing import NamedTuple

from redan.core import limits
from redan.core.errors import InputError
from redan.core.text import plural
from redan.data import roles
from redan.data.raw_table import clean_names
from redan.data.streams import decode
from redan.data.table import default_names
from redan.data.values import MISSING

_SEPARATORS = ",\t;| "
# The sample has this many lines. If they are long, it stops at this size, once it has the fewest.
_SAMPLE_LINES = 60
_SAMPLE_BYTES = 2**20
_MIN_SAMPLE_LINES = 5
# Cutting out a shorter run of 0/1 columns saves no time.
_MIN_BINARY_RUN = 32


class Record(NamedTuple):
    """One row of a delimited file, which may span several lines."""

    # The lines that it and those before it take.
    end_line: int
    cells: list[str]


@dataclass(frozen=True)
class Dialect:
    """How a delimited file is laid out."""

    separator: str
    names: tuple[str, ...]
    # The header's cells as written, or () where there is none.
    header: tuple[str, ...] = ()
    # The number of lines above the first row.
    preamble: int = 0
    # Whether double quotes enclose a cell, or are just characters.
    quoted: bool = True
    # A long run of columns that each hold one 0, 1 or `?` in the sample.
    binary_run: range = range(0)
    notes: tuple[str, ...] = ()

    def records(self, text: str) -> Iterator[Record]:
        """Split some of the file's text."""
        return _records(text, self.separator, self.quoted)


def sniff(start: bytes, source: str, separators: str = _SEPARATORS) -> Dialect:
    """The dialect of the file `source` that starts so, past any title, comments and empty rows."""
    text = decode(_sample(start))
    first_line = text.partition("\n")[0]
    limits.COLUMNS.check(max(map(first_line.count, _SEPARATORS.strip(" "))), source)
    try:
        candidates = [separator for separator in separators if separator in text] or [","]
        splits = {separator: _filled_records(text, separator) for separator in candidates}
    except csv.Error as error:
        raise InputError(f"{source} is not valid CSV ({error}). Check its quotes and line ends.") from error
    separator = max(splits, key=lambda separator: _plausibility(separator, splits[separator]))
    records = splits[separator]
    if not records:
        raise InputError(f"{source} is empty. Give a file with a header and rows.")
    width = _usual_width(records)
    limits.COLUMNS.check(width, source)
    titles = _count_titles(records, width)
    line, cells = records[titles]
    body = [record.cells for record in records[titles + 1 :] if len(record.cells) == width]
    notes = (f"Passed over {plural(titles, 'line')} above the table.",) if titles else ()
    if _is_data(cells, body):
        return Dialect(
            separator,
            names=default_names(width),
            preamble=line - 1,
            binary_run=_longest_binary_run([cells, *body]),
            notes=(*notes, "The file has no header, so its columns are f0, f1, ..."),
        )
    if len(cells) == width - 1 and '"' in text:
        cells = ["", *cells]  # R gives its row names no heading.
    return Dialect(
        separator,
        names=clean_names([cells[0].removeprefix("# "), *cells[1:]]),
        header=tuple(cells),
        preamble=line,
        binary_run=_longest_binary_run(body),
        notes=notes,
    )


def _records(text: str, separator: str, quoted: bool = True) -> Iterator[Record]:
    lines = io.StringIO(text, newline="\n")
    if quoted and '"' in text:
        # Padding is part of a cell, unless it would hide the quotes that follow it.
        reader = csv.reader(lines, delimiter=separator, skipinitialspace=f'{separator} "' in text)
        return (Record(reader.line_num, cells) for cells in reader)
    return (Record(number, line.rstrip("\r\n").split(separator)) for number, line in enumerate(lines, 1))


def _sample(start: bytes) -> bytes:
    lines: list[bytes] = []
    size = 0
    for line in islice(io.BytesIO(start), _SAMPLE_LINES):
        lines.append(line)
        size += len(line)
        if size > _SAMPLE_BYTES and len(lines) >= _MIN_SAMPLE_LINES:
            break
    return b"".join(lines)


def _filled_records(text: str, separator: str) -> list[Record]:
    return [record for record in _records(text, separator) if any(map(str.strip, record.cells))]


def _usual_width(records: list[Record]) -> int:
    widths = Counter(len(record.cells) for record in records)
    return max(widths, key=lambda width: (widths[width], width), default=0)


def _plausibility(separator: str, records: list[Record]) -> tuple[bool, bool, int, bool, int]:
    """A key that ranks separators. A comma loses a tie, since decimal commas split every row evenly too."""
    width = _usual_width(records)
    evenly_split = sum(len(record.cells) == width for record in records)
    return width > 1, separator != " ", evenly_split, separator in ";\t", width


def _count_titles(records: list[Record], width: int) -> int:
    """How many records precede the first that is mostly filled. A spreadsheet pads titles with separators."""
    for at, (_, cells) in enumerate(records):
        filled = sum(bool(cell.strip()) for cell in cells)
        is_comment = cells[0].startswith("#") and len(cells) != width
        all_but_one = width > 2 and filled >= width - 1
        most = filled > max(width // 2, min(2, width - 1))
        if not is_comment and (all_but_one or most):
            return at
    return 0


def _is_data(cells: list[str], body: list[list[str]]) -> bool:
    """Whether the first record is a row and no header: it has numbers wherever the next row has."""
    if any(roles.key(cell) in roles.LABEL_NAMES for cell in (cells[0], cells[-1])):
        return False
    numbers = [cell for cell in cells if _is_number(cell)]
    if len(numbers) > 2 and numbers == [str(at) for at in range(len(numbers))]:
        return False  # pandas' default header
    below = body[0] if body else ["0"] * len(cells)
    above_numbers = [cell for cell, under in zip(cells, below, strict=False) if _is_number(under)]
    return bool(numbers) and all(
        _is_number(cell) or cell.strip().lower() in MISSING for cell in above_numbers
    )


def _is_number(cell: str) -> bool:
    try:
        float(cell.replace(",", "."))
    except ValueError:
        return False
    return True


def _longest_binary_run(rows: list[list[str]]) -> range:
    """The longest run of columns that hold only 0, 1 and `?`, if it is long and at least half of all."""
    longest = range(0)
    start = 0
    for is_binary, run in groupby({"0", "1", "?"}.issuperset(cells) for cells in zip(*rows, strict=False)):
        stop = start + sum(1 for _ in run)
        if is_binary and stop - start > len(longest):
            longest = range(start, stop)
        start = stop
    return longest if len(longest) >= max(_MIN_BINARY_RUN, start // 2) else range(0)
