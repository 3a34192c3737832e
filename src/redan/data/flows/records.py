"""What flow records of every layout share: typed numbers, ports and times."""

from collections.abc import Iterable
from dataclasses import replace

import numpy as np
import polars as pl

from redan.data.cells import is_missing, to_numbers, to_text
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
# Later than the year 5000 as seconds, so it is milliseconds.
_MILLISECONDS = 1e11


def frame_of(sheet: RawTable) -> pl.DataFrame:
    """Every column of a narrow sheet in one frame."""
    columns = {column.name: column for column in sheet.spill(sheet.block_names).frame}
    return pl.DataFrame([columns[name] for name in sheet.columns])


def with_frame(sheet: RawTable, frame: pl.DataFrame) -> RawTable:
    """The same rows with these columns in place of all its own."""
    return replace(sheet, block=np.empty((len(sheet), 0), np.uint8), block_names=(), frame=frame)


def numbers(frame: pl.DataFrame, names: Iterable[str], sheet: RawTable) -> list[pl.Series]:
    """Those of the named columns that exist, as Float64."""
    return [as_numbers(frame[name], sheet.where).fill_nan(None) for name in names if name in frame]


def words(column: pl.Series) -> pl.Series:
    """Trimmed text, null where it is unset."""
    cell = pl.first()
    return (
        to_text(column).to_frame().select(pl.when(~is_missing(cell)).then(cell.str.strip_chars())).to_series()
    )


def ports(column: pl.Series) -> pl.Series:
    """Ports as integers, from decimal or hexadecimal. A column with service names stays text."""
    text = words(column)
    decimal = text.str.strip_suffix(".0").cast(pl.Int64, strict=False)
    port = decimal.fill_null(text.str.extract(r"^0[xX](\w+)$").str.to_integer(base=16, strict=False))
    return port if port.null_count() == text.null_count() else port.cast(pl.String).fill_null(text)


def seconds(column: pl.Series) -> pl.Series:
    """Times as seconds since 1970, to the microsecond; null where unreadable. Dates are year or day first."""
    plain = to_numbers(column)[0].to_numpy()
    micros = np.round(plain * np.where(plain > _MILLISECONDS, 1e3, 1e6))
    micros[np.isinf(micros)] = np.nan
    if np.isnan(micros).any():
        text = to_text(column).str.strip_chars().str.replace_many(["/", "T"], ["-", " "])
        for form in _TIME_FORMATS:
            if not (left := np.isnan(micros)).any():
                break
            times = text.filter(left).str.to_datetime(form, time_unit="us", strict=False)
            # A four-digit year is not enforced by the format, and 7-7-17 must not become the year 7.
            micros[left] = times.dt.epoch("us").cast(pl.Float64).set(times.dt.year() < 1900, None).to_numpy()
    return pl.Series(column.name, micros / 1e6, nan_to_null=True)


def marked(sheet: RawTable, time: pl.Series | None, host: pl.Series | None) -> RawTable:
    """The sheet with the `TIME` and `HOST` columns, each only if every row has a value."""
    marks = {TIME: time, HOST: None if host is None else words(host)}
    whole = [mark.alias(name) for name, mark in marks.items() if mark is not None and not mark.has_nulls()]
    if time is not None and time.has_nulls():
        sheet = sheet.noting(
            f"Times are not used: {sheet.where(time.is_null().arg_true()[0])}, has none that can be read."
        )
    own = [column for column in sheet.frame if column.name not in marks]
    return replace(sheet, frame=pl.DataFrame([*own, *whole]))
