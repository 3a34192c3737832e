"""Whether a delimited file writes decimals with a point or with a comma."""

from typing import NoReturn

import polars as pl

from redan.core.arrays import Ints
from redan.core.errors import InputError
from redan.data.streams import decode

_DECIMAL_COMMA = r"^\s*[-+]?(\d+|\d{1,3}(\.\d{3})+),\d+([eE][-+]?\d+)?\s*$"
# Numbers in which the comma, or the point, may as well separate thousands.
_COMMA_OR_THOUSANDS = r"^\s*[-+]?[1-9]\d{0,2},\d{3}\s*$"
_POINT_OR_THOUSANDS = r"[-+]?[1-9]\d{0,2}(\.\d{3}){1,2}"
# A number whose point cannot separate thousands, as in 0.125, 2.5 and 1234.567.
_SURE_POINT = r"[-+]?((0|\d{4,})?\.\d+|\d+\.(\d{1,2}|\d{4,})|\d+\.\d+[eE][-+]?\d+)"
_BETWEEN_SEMICOLONS = r'(?m)(?:^|;)[ "]*({})[ "\r]*(?:;|$)'


class DecimalMark:
    """What the chunks of one file show about its decimal mark.

    Semicolons between cells are the custom where the comma is the decimal mark and the point separates
    thousands. In such a file `78.397` is a doubt, unless another of its numbers has a sure decimal point.
    """

    def __init__(self, source: str, separator: str) -> None:
        self.is_comma = False
        self._source = source
        self._separator = separator
        self._has_sure_point = False
        # The line and the text of the first number that is in doubt.
        self._doubt: tuple[int, str] | None = None

    def observe(self, chunk: bytes, lines: Ints) -> None:
        """Look for points in a chunk, whose lines have these numbers."""
        if self._separator != ";" or self._has_sure_point or b"." not in chunk:
            return
        text = pl.Series([decode(chunk)])
        self._has_sure_point = text.str.contains(_BETWEEN_SEMICOLONS.format(_SURE_POINT)).item()
        if self._doubt is None and not self._has_sure_point:
            pattern = _BETWEEN_SEMICOLONS.format(_POINT_OR_THOUSANDS)
            if (offset := text.str.find(pattern).item()) is not None:
                line = lines[min(chunk.count(b"\n", 0, offset), len(lines) - 1)]
                self._doubt = (int(line), text.str.extract(pattern).item())

    def finish(self) -> None:
        """Refuse a doubt that no chunk has settled."""
        if self._doubt is not None and (self.is_comma or not self._has_sure_point):
            self._refuse(*self._doubt)

    def with_points(self, cells: pl.Series, lines: Ints) -> pl.Series:
        """Trimmed cells, a column after another, with any decimal commas turned to points."""
        if self._separator == ",":
            return cells
        has_comma = cells.str.contains(_DECIMAL_COMMA).fill_null(False)
        if not self.is_comma:
            sure = (
                has_comma if self._separator == ";" else has_comma & ~cells.str.contains(_COMMA_OR_THOUSANDS)
            )
            self.is_comma = bool(sure.any())
        if not self.is_comma:
            return cells
        if len(doubtful := cells.str.contains(f"^{_POINT_OR_THOUSANDS}$").arg_true()):
            self._refuse(lines[doubtful[0] % len(lines)], cells[doubtful[0]])
        pointed = cells.str.replace_all(".", "", literal=True).str.replace(",", ".", literal=True)
        return pointed.zip_with(has_comma, cells)

    def _refuse(self, line: int, number: str) -> NoReturn:
        if self.is_comma:
            context = "among numbers with decimal commas"
            remedy = "Save it without thousands separators."
        else:
            context = "between semicolons, and no other number shows its decimal mark"
            remedy = "Save it without thousands separators, and with commas or tabs between its cells."
        raise InputError(
            f"{self._source}, line {line}, has {number!r} {context}, so the point may mark thousands or "
            f"decimals. {remedy}"
        )
