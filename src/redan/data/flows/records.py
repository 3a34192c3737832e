"""The fields that flow records of every layout share: counts, ports, start times and source addresses."""

import re
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np
import polars as pl

from redan.data.cells import is_missing, is_number, to_numbers, to_text
from redan.data.features import as_numbers
from redan.data.raw_table import RawTable
from redan.data.table import HOST, TIME

_TIME_FORMATS = (
    "%Y-%m-%d %H:%M:%S%.f",
    "%Y-%m-%d %H:%M:%S%.f%#z",
    "%Y-%m-%d %H:%M",
    "%d-%m-%Y %I:%M:%S %p",
    "%d-%m-%Y %H:%M:%S%.f",
    "%d-%m-%Y %H:%M",
)
_ISO_TIME = re.compile(r"\d{4}[-/]\d\d[-/]\d\d[T ]\d\d:\d\d:\d\d(?:\.\d{1,6})?(Z|[+-]\d\d:?\d\d|)")
# As seconds, a larger time would be after the year 5000, so it is in milliseconds.
_MAX_SECONDS = 1e11


@dataclass(frozen=True)
class PreparedFlows:
    """One chunk of flow records, with the columns that their layout adds."""

    raw: RawTable
    # The columns that are features, in order.
    features: tuple[str, ...]
    # The place of the first record whose time cannot be read, if there is one.
    first_untimed: str | None = None
    # The records of a Zeek file that have an unset duration or byte count.
    unset_rows: int = 0
    # Whether times on a 12-hour clock with no AM or PM were moved to the afternoon.
    assumed_afternoon: bool = False

    def with_origin(self, time: pl.Series | None, host: pl.Series | None) -> "PreparedFlows":
        """These records with the `TIME` and `HOST` columns, each only if every row has a value."""
        origin = {TIME: time, HOST: None if host is None else trim_text(host)}
        complete = [
            cells.alias(name) for name, cells in origin.items() if cells is not None and not cells.has_nulls()
        ]
        own = [cells for cells in self.raw.frame if cells.name not in origin]
        raw = replace(self.raw, frame=pl.DataFrame([*own, *complete]))
        untimed = [] if time is None else time.is_null().arg_true().head(1).to_list()
        return replace(self, raw=raw, first_untimed=raw.where(untimed[0]) if untimed else None)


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


def seconds(cells: pl.Series) -> pl.Series:
    """Times as seconds since 1970, to the microsecond; null where unreadable. Dates are year or day first."""
    iso = _ISO_TIME.fullmatch(cells[0] or "") if cells.dtype == pl.String and len(cells) else None
    # NumPy is many times quicker than Polars, but takes no zone and fails as a whole on one stray cell.
    if iso and (cells.str.len_bytes() == iso.end()).all(ignore_nulls=False):
        zone = iso[1]
        text = np.frombuffer(cells.str.join("").item().encode().replace(b"/", b"-"), f"S{iso.end()}")
        offset = int(zone[0] + "1") * (3600 * int(zone[1:3]) + 60 * int(zone[-2:])) if zone[1:] else 0
        with suppress(ValueError):
            times = text.astype(f"S{iso.start(1)}").astype("datetime64[us]")
            if cells.str.ends_with(zone).all() and (times >= np.datetime64("1900")).all():
                return pl.Series(cells.name, (times.astype(np.int64) - 10**6 * offset) / 1e6)
    return _seconds_in_any_form(cells)


def _seconds_in_any_form(cells: pl.Series) -> pl.Series:
    plain = to_numbers(cells)[0].to_numpy()
    micros = np.round(plain * np.where(plain > _MAX_SECONDS, 1e3, 1e6))
    micros[np.isinf(micros)] = np.nan
    if np.isnan(micros).any():
        text = to_text(cells).str.strip_chars().str.replace_many(["/", "T"], ["-", " "])
        for pattern in _TIME_FORMATS:
            if not (unread := np.isnan(micros)).any():
                break
            times = text.filter(unread).str.to_datetime(pattern, time_unit="us", strict=False)
            # A four-digit year is not enforced by the format, and 7-7-17 must not become the year 7.
            micros[unread] = (
                times.dt.epoch("us").cast(pl.Float64).set(times.dt.year() < 1900, None).to_numpy()
            )
    return pl.Series(cells.name, micros / 1e6, nan_to_null=True)


def start_times(raw: RawTable, name: str | None) -> pl.Series | None:
    """The `seconds` of a column, or None if the table lacks it."""
    cells = column(raw, name)
    return None if cells is None else seconds(cells)
