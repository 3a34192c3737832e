"""Excel workbooks. The first sheet with a table is rewritten as CSV, for that parser."""

import re
import zipfile
from pathlib import Path

import polars as pl

from redan.core.compression import check_unpacked
from redan.core.errors import InputError, first_line, require

# The engine holds every cell of a sheet's rectangle, however empty, in this many bytes.
_BYTES_PER_CELL = 32


def is_workbook(path: Path) -> bool:
    with zipfile.ZipFile(path) as archive:
        return "xl/workbook.xml" in archive.namelist()


def first_sheet(path: Path) -> tuple[bytes, tuple[str, ...]]:
    """The sheet as CSV with a line for each of its rows, and a note if the workbook has other sheets."""
    # The engine of `polars.read_excel`, which itself fails on whole numbers beyond 2**63.
    fastexcel = require("fastexcel", str(path))
    _check_size(path)
    try:
        workbook = fastexcel.read_excel(path.read_bytes())
        names = workbook.sheet_names
        # A cover sheet has one column at most.
        name = next((name for name in names if workbook.load_sheet(name, header_row=None).width > 1), 0)
        shown, numbers = (
            workbook.load_sheet(name, header_row=None, skip_rows=0, dtypes=kind).to_polars()
            for kind in ("string", "float")
        )
    except fastexcel.FastExcelError as error:
        raise InputError(f"{path} is a damaged spreadsheet ({first_line(error)}). Save it again.") from error
    # As text, a number keeps only nine decimals.
    cells = pl.DataFrame(
        exact.cast(pl.String).zip_with((text.cast(pl.Float64, strict=False) != exact).fill_null(False), text)
        for text, exact in zip(shown, numbers, strict=True)
    )
    notes = (f"Of the workbook's sheets, only {name or names[0]!r} is read.",) if len(names) > 1 else ()
    return cells.write_csv(include_header=False).encode(), notes


def _check_size(path: Path) -> None:
    """Refuse a workbook that unpacks to too much, or in which a far cell would fill the memory."""
    size = path.stat().st_size
    with zipfile.ZipFile(path) as archive:
        check_unpacked(sum(member.file_size for member in archive.infolist()), size, path)
        for sheet in (archive.read(name) for name in archive.namelist() if "worksheets/" in name):
            height = max(map(int, re.findall(rb' r="[A-Z]*(\d{1,9})"', sheet)), default=0)
            width = max(map(_column_number, set(re.findall(rb' r="([A-Z]{1,6})\d', sheet))), default=0)
            check_unpacked(_BYTES_PER_CELL * height * width, size, path)


def _column_number(letters: bytes) -> int:
    """1 for A, and 27 for AA."""
    return sum((letter - ord("A") + 1) * 26**place for place, letter in enumerate(reversed(letters)))
