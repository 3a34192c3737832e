"""Type inference for a column that is not plainly numeric: is it an identifier, numbers or text?"""

from collections.abc import Callable, Mapping

import polars as pl

from redan.core.errors import InputError
from redan.data import roles
from redan.data.cells import is_number, missing_as_null, to_numbers, to_text
from redan.data.features import FeatureBuilder, formatted_numbers, stray_text
from redan.data.values import EMPTY_STRING

# Words among a file's numbers are categories, and no slips, if they fill this many cells and this share.
_MIN_WORDS = 5
_MIN_WORD_SHARE = 0.05


class ColumnProfile:
    """What one column holds, judged over every chunk of it.

    Call `observe` on each chunk, then `decide`, and then `add_to` on each chunk.

    With `in_layout`, a flow layout names it as a feature, so it is no identifier, and `is_text` is that
    layout's word. `parsed` and `from_csv` are as in `BaseTable`.
    """

    def __init__(self, *, in_layout: bool, is_text: bool, parsed: bool, from_csv: bool) -> None:
        self.is_text = is_text
        self.is_identifier = False
        self._in_layout = in_layout
        self._parsed = parsed
        self._from_csv = from_csv
        # The first filled cells, by which an identifier is told.
        self._head: pl.Series | None = None
        # Of the cells held as strings: all of them, the numbers, numbers such as "1,200", and other words.
        self._strings = 0
        self._numbers = 0
        self._formatted = 0
        self._words = 0
        self._first_stray: InputError | None = None
        # Its distinct texts, with None for a missing cell. Too many for features are not all kept.
        self._texts: set[str | None] = set()

    def observe(self, column: pl.Series, where: Callable[[int], str]) -> None:
        """Take in one chunk. `where` gives the place of one of its rows, for messages."""
        if not self._in_layout:
            self._extend_head(column)
        if self.is_identifier or (is_number(column.dtype) and not self.is_text):
            return
        self._strings += len(column)
        self.is_text |= column.dtype in (pl.Categorical, pl.Enum)
        if not self.is_text:
            self._count_numbers(column, where)
        if self.is_text:
            self._texts.update(self._as_text(column).unique())
        elif len(self._texts) <= roles.MAX_CATEGORIES:
            self._texts.update(self._as_text(column).unique().head(roles.MAX_CATEGORIES + 1))

    def decide(self) -> None:
        """Settle the column's kind. Numbers with stray text among them are an error."""
        self.is_identifier = self._head is not None and roles.is_identifier(self._head)
        if self.is_identifier or self.is_text or self._first_stray is None:
            return
        too_varied = roles.too_varied(len(self._texts), self._strings)
        mostly_numbers = self._numbers + self._formatted >= self._words
        many_words = self._words >= max(_MIN_WORDS, _MIN_WORD_SHARE * self._strings)
        looks_like_codes = not too_varied and not self._formatted and (many_words or not self._parsed)
        if mostly_numbers and not looks_like_codes:
            raise self._first_stray
        self.is_text = True
        self.is_identifier = too_varied

    @property
    def holds_numeric_strings(self) -> bool:
        """Whether it is read as numbers although its container states that it holds strings."""
        return self._strings > 0 and not (self._parsed or self.is_text or self.is_identifier)

    def originals(self, stated: Mapping[str, object]) -> dict[str, object]:
        """Its entry in `Table.originals`, given the cells that its container `stated`."""
        cells = dict(stated)
        if "" in self._texts:
            cells[self._empty_string] = ""
        values = self._values
        return {value: cell for value, cell in cells.items() if value in values}

    def add_to(self, features: FeatureBuilder, column: pl.Series) -> None:
        """Add one chunk's features."""
        if not self.is_text:
            numbers = to_numbers(column)[0]
            features.add_numbers(numbers.cast(pl.Float32) if column.dtype == pl.Float32 else numbers)
            return
        text = self._as_text(column)
        if self._empty_string:
            text = text.replace("", self._empty_string)
        features.add_text(text, self._values)

    @property
    def _empty_string(self) -> str:
        """The value of an empty string, which must differ from a missing cell's if both occur."""
        return EMPTY_STRING if self._texts >= {"", None} else ""

    @property
    def _values(self) -> set[str]:
        return {"" if text is None else text or self._empty_string for text in self._texts}

    def _extend_head(self, column: pl.Series) -> None:
        if self._head is not None and len(self._head) >= roles.HEAD_CELLS:
            return
        more = column.drop_nulls().head(roles.HEAD_CELLS)
        self._head = more if self._head is None else pl.concat([self._head, more])
        if len(self._head) >= roles.HEAD_CELLS or column.dtype.is_nested() or column.dtype == pl.Object:
            self.is_identifier = roles.is_identifier(self._head)

    def _count_numbers(self, column: pl.Series, where: Callable[[int], str]) -> None:
        numbers, stray = to_numbers(column)
        self._numbers += numbers.count()
        if stray.any():
            formatted = int(formatted_numbers(to_text(column).filter(stray)).sum())
            self._formatted += formatted
            self._words += int(stray.sum()) - formatted
            self._first_stray = self._first_stray or stray_text(column, stray, where)

    def _as_text(self, column: pl.Series) -> pl.Series:
        return missing_as_null(to_text(column)) if self._from_csv else to_text(column)
