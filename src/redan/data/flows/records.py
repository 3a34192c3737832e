"""The fields that flow records of every layout share: counts, ports, start times and source addresses."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Self

import polars as pl

from redan.data.cells import is_missing, is_number, to_text
from redan.data.features import as_numbers
from redan.data.flows.times import DateOrder, TimeReader
from redan.data.raw_table import RawTable
from redan.data.table import HOST, TIME


@dataclass(frozen=True)
class PreparedFlows:
    """One chunk of flow records, with the columns that their layout adds."""

    raw: RawTable
    # The columns that are features, in order.
    features: tuple[str, ...]
    # Why the times cannot be used, if some cannot be read.
    untimed: str | None = None
    # What comes first in dates that end in the year.
    date_order: DateOrder | None = None
    # The records of a Zeek file that have an unset duration or byte count.
    unset_rows: int = 0
    # Whether times on a 12-hour clock with no AM or PM were moved to the afternoon.
    assumed_afternoon: bool = False

    def with_origin(self, time: str | None, host: str | None, usual: DateOrder | None = None) -> Self:
        """These records with `TIME` and `HOST` from the named columns, each only if every row has a value."""
        reader, written, hosts = TimeReader(usual), column(self.raw, time), column(self.raw, host)
        times = None if written is None else reader.seconds(written)
        origin = {TIME: times, HOST: None if hosts is None else trim_text(hosts)}
        complete = [
            cells.alias(name) for name, cells in origin.items() if cells is not None and not cells.has_nulls()
        ]
        own = [cells for cells in self.raw.frame if cells.name not in origin]
        raw = replace(self.raw, frame=pl.DataFrame([*own, *complete]))
        unread = [] if times is None else times.is_null().arg_true().head(1).to_list()
        untimed = reader.doubt or (f"{raw.where(unread[0])}, has none that can be read" if unread else None)
        return replace(self, raw=raw, untimed=untimed, date_order=reader.order)


def column(raw: RawTable, name: str | None) -> pl.Series | None:
    """A column as it was given, or None if the table has none of that name."""
    if name is None or name not in raw.columns:
        return None
    return raw.spill([name]).frame[name]


def numeric_column(raw: RawTable, name: str) -> pl.Series:
    """A column that must hold numbers, as Float64. It is all null if the table lacks it."""
    cells = column(raw, name)
    if cells is None:
        return pl.repeat(None, len(raw), dtype=pl.Float64, eager=True).alias(name)
    return as_numbers(cells, raw.where).fill_nan(None)


def with_columns(raw: RawTable, columns: Iterable[pl.Series]) -> RawTable:
    """The table with these columns added, or put in place of those that have their names."""
    new = {cells.name: cells for cells in columns}
    raw = raw.spill(new)
    kept = {cells.name: cells for cells in raw.frame}
    return replace(raw, frame=pl.DataFrame(list((kept | new).values())))


def with_text_as_numbers(raw: RawTable, names: Iterable[str]) -> RawTable:
    """The table with those of these columns that hold text as numbers. Other columns keep their type."""
    text = [name for name in names if name in raw.frame and not is_number(raw.frame.schema[name])]
    return with_columns(raw, (numeric_column(raw, name) for name in text))


def with_numeric_ports(raw: RawTable, names: Iterable[str | None]) -> RawTable:
    """The table with those of these port columns that it has as integers."""
    found = (column(raw, name) for name in names)
    return with_columns(raw, (ports(cells) for cells in found if cells is not None))


def trim_text(cells: pl.Series) -> pl.Series:
    """Text without its padding, null where it is unset."""
    text = to_text(cells).str.strip_chars()
    # Addresses and ports repeat, so each is looked up once.
    unset = text.unique().to_frame().filter(is_missing(pl.first())).to_series().drop_nulls()
    return text.set(text.is_in(unset.implode()), None) if len(unset) else text


def ports(cells: pl.Series) -> pl.Series:
    """Ports as integers, from decimal or hexadecimal. A column with service names stays text."""
    port = to_text(cells).cast(pl.Int64, strict=False)
    others = (port.is_null() & cells.is_not_null()).arg_true()
    rest = _ports_in_any_form(cells.gather(others))
    return port.scatter(others, rest) if rest.dtype == pl.Int64 else _ports_in_any_form(cells)


def _ports_in_any_form(cells: pl.Series) -> pl.Series:
    text = trim_text(cells)
    decimal = text.str.strip_suffix(".0").cast(pl.Int64, strict=False)
    port = decimal.fill_null(text.str.extract(r"^0[xX](\w+)$").str.to_integer(base=16, strict=False))
    return port if port.null_count() == text.null_count() else port.cast(pl.String).fill_null(text)
