"""The times of flow records, from numbers or dates, as seconds since 1970."""

import re
from contextlib import suppress
from typing import Literal

import numpy as np
import polars as pl

from redan.data.cells import to_numbers, to_text

DateOrder = Literal["day", "month"]

_CLOCKS = ("%H:%M:%S%.f", "%H:%M", "%H:%M:%S%.f%#z", "%I:%M:%S%.f %p", "%I:%M %p")
_YEAR_LAST = r"^(\d\d?)[-/.](\d\d?)[-/.](\d{4})\b"
_YEAR_FIRST = {"day": "$3-$2-$1", "month": "$3-$1-$2"}
_ISO_TIME = re.compile(r"\d{4}[-/]\d\d[-/]\d\d[T ]\d\d:\d\d:\d\d(?:\.\d{1,6})?(Z|[+-]\d\d:?\d\d|)")
# As seconds, a larger time would be after the year 5000, so it is in milliseconds.
_MAX_SECONDS = 1e11
# Spreadsheets count days from 1900. These are the years 1982 to 2064.
_SERIAL_DAYS = (30_000, 60_000)
WRITE_YEAR_FIRST = "Write the times as 2024-04-19 15:30:00, or as seconds since 1970."


class TimeReader:
    """Reads the times of one input, and remembers whether its dates start with the day or the month.

    Dates that do not show it follow the `usual` order. With none they are not read, and `doubt` says why.
    """

    def __init__(self, usual: DateOrder | None = None) -> None:
        self._usual = usual
        self.order: DateOrder | None = None
        self.doubt: str | None = None

    def seconds(self, cells: pl.Series) -> pl.Series:
        """The times to the microsecond; null where unreadable."""
        if (times := _uniform_iso_times(cells)) is not None:
            return times
        plain = to_numbers(cells)[0].to_numpy()
        micros = np.round(plain * np.where(plain > _MAX_SECONDS, 1e3, 1e6))
        micros[np.isinf(micros)] = np.nan
        if np.isnan(micros).any():
            text = self._year_first(to_text(cells).str.strip_chars()).str.replace_many(["/", "T"], ["-", " "])
            for clock in _CLOCKS:
                if not (unread := np.isnan(micros)).any():
                    break
                times = text.filter(unread).str.to_datetime(f"%Y-%m-%d {clock}", time_unit="us", strict=False)
                # A four-digit year is not enforced by the format, and 7-7-17 must not become the year 7.
                micros[unread] = (
                    times.dt.epoch("us").cast(pl.Float64).set(times.dt.year() < 1900, None).to_numpy()
                )
        return pl.Series(cells.name, micros / 1e6, nan_to_null=True)

    def _year_first(self, text: pl.Series) -> pl.Series:
        dates = text.str.extract(_YEAR_LAST, 0).drop_nulls().unique().sort()
        pairs = {date: tuple(map(int, re.findall(r"\d+", date)[:2])) for date in dates}
        # Only those who write the day first use dots.
        if not self.order and any(first > 12 or "." in date for date, (first, _) in pairs.items()):
            self.order = "day"
        elif not self.order and any(second > 12 for _, second in pairs.values()):
            self.order = "month"
        self.doubt = None if self.order else self.doubt
        if not self.order and (unclear := [date for date, pair in pairs.items() if pair[0] != pair[1]]):
            self.order = self._usual
            if not self.order:
                self.doubt = f"{unclear[0]!r} may start with the day or with the month"
                return text
        return text.str.replace(_YEAR_LAST, _YEAR_FIRST[self.order or "day"]) if pairs else text


def _uniform_iso_times(cells: pl.Series) -> pl.Series | None:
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
    return None


def spreadsheet_doubt(cells: pl.Series) -> str | None:
    """What a spreadsheet seems to have done to a log's first times, if they are no longer its seconds."""
    days = (numbers := to_numbers(cells)[0]).filter(numbers.is_between(*_SERIAL_DAYS))
    if 2 * len(days) > len(cells):
        return f"the time {days[0]:g} may be seconds, or a spreadsheet's count of days"
    if len(rounded := cells.filter(to_text(cells).str.contains(r"^\d[.,]\d{1,7}E\+"))):
        return f"the time {rounded[0]!r} has lost its last digits, as in a spreadsheet"
    return None
