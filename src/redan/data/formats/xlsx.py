"""Excel workbooks. The first sheet with a table is rewritten as CSV, for that parser."""

import zipfile
from functools import partial
from pathlib import Path
from string import ascii_uppercase, digits
from typing import cast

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
        load = partial(workbook.load_sheet, header_row=None, skip_rows=0)
        # A cover sheet has one column at most.
        sheets = (load(name, dtypes="string") for name in names)
        sheet = next((sheet for sheet in sheets if sheet.width > 1), None) or load(0, dtypes="string")
        shown, numbers = sheet.to_polars(), load(sheet.name, dtypes="float").to_polars()
    except fastexcel.FastExcelError as error:
        raise InputError(f"{path} is a damaged spreadsheet ({first_line(error)}). Save it again.") from error
    # As text, a number keeps only nine decimals.
    cells = pl.DataFrame(
        exact.cast(pl.String).zip_with((text.cast(pl.Float64, strict=False) != exact).fill_null(False), text)
        for text, exact in zip(shown, numbers, strict=True)
    )
    notes = (f"Of the workbook's sheets, only {sheet.name!r} is read.",) if len(names) > 1 else ()
    return cells.write_csv(include_header=False).encode(), notes


def _check_size(path: Path) -> None:
    """Refuse a workbook that unpacks to too much, or in which a far cell would fill the memory."""
    size = path.stat().st_size
    with zipfile.ZipFile(path) as archive:
        check_unpacked(sum(member.file_size for member in archive.infolist()), size, path)
        for sheet in (archive.read(name) for name in archive.namelist() if "worksheets/" in name):
            places = pl.Series([sheet.decode("latin-1")]).str.extract_all(r' r="[A-Z]{0,6}[0-9]{1,9}"')[0]
            places = places.str.strip_chars(' r="')
            height = cast(int, places.str.strip_chars(ascii_uppercase).cast(pl.Int64).max() or 0)
            width = max(map(_column_number, places.str.strip_chars(digits).unique()), default=0)
            check_unpacked(_BYTES_PER_CELL * height * width, size, path)


def _column_number(letters: str) -> int:
    """1 for A, and 27 for AA."""
    return sum((ord(letter) - ord("A") + 1) * 26**place for place, letter in enumerate(reversed(letters)))
