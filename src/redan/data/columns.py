"""Whether a loose column is an identifier, numbers or text, judged over every chunk of it."""

from collections.abc import Callable

import polars as pl

from redan.core.errors import InputError
from redan.data import roles
from redan.data.cells import is_number, to_numbers, to_text
from redan.data.features import Features, dressed_count, stray_text


class Column:
    """`see` each chunk, then `settle`, then `add` each chunk to its features.

    A flow layout names its features itself, and which of them are `text`. Only a file's text is trimmed.
    """

    def __init__(self, in_layout: bool, text: bool, trim: bool) -> None:
        self.in_layout, self.text, self.trim = in_layout, text, trim
        self.identifier = False
        self.head: pl.Series | None = None
        self.rows = self.numbers = self.bad = self.dressed = 0
        self.stray: InputError | None = None
        self.values: set[str | None] = set()

    def see(self, column: pl.Series, where: Callable[[int], str]) -> None:
        if not self.in_layout and (self.head is None or len(self.head) < roles.HEAD):
            more = column.drop_nulls().head(roles.HEAD)
            self.head = more if self.head is None else pl.concat([self.head, more])
            sure = len(self.head) >= roles.HEAD or column.dtype.is_nested() or column.dtype == pl.Object
            self.identifier = sure and roles.is_identifier(self.head)
        if self.identifier or (is_number(column.dtype) and not self.text):
            return
        self.rows += len(column)
        declared = column.dtype in (pl.Categorical, pl.Enum)
        if not self.text:
            numbers, bad = to_numbers(column)
            self.numbers, self.bad = self.numbers + numbers.count(), self.bad + int(bad.sum())
            if bad.any():
                self.text, self.dressed = declared, self.dressed + dressed_count(column, bad)
                self.stray = self.stray or stray_text(column, bad, where)
        if self.text or declared or len(self.values) <= roles.MOST_VALUES:
            distinct = self._text(column).unique()
            self.values.update(distinct if self.text or declared else distinct.head(roles.MOST_VALUES + 1))

    def settle(self) -> None:
        """Numbers with stray text among them are an error."""
        self.identifier = self.head is not None and roles.is_identifier(self.head)
        if self.identifier or self.text or self.stray is None:
            return
        if self.numbers + self.dressed >= self.bad - self.dressed:
            raise self.stray
        self.text, self.identifier = True, roles.too_varied(len(self.values), self.rows)

    def add(self, features: Features, column: pl.Series) -> None:
        if self.text:
            features.add_text(self._text(column), {value or "" for value in self.values})
        else:
            numbers = to_numbers(column)[0]
            features.add_numbers(numbers.cast(pl.Float32) if column.dtype == pl.Float32 else numbers)

    def _text(self, column: pl.Series) -> pl.Series:
        return to_text(column).str.strip_chars() if self.trim else to_text(column)
