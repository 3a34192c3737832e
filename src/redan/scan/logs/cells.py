"""A log's cells as NumPy arrays: codes, numbers, amounts and IP addresses. No cell raises an error."""

import socket
from collections.abc import Callable

import numpy as np
import polars as pl
from numpy.typing import NDArray

from redan.core import jit
from redan.core.arrays import Bools, Floats, Ints
from redan.data.cells import to_text
from redan.data.values import MISSING
from redan.scan.records import IPV4

# Larger amounts are cut to this, so that sums of them stay finite in float32.
_MAX_AMOUNT = 1e15
_ZERO, _NINE, _DOT = b"09."


def encode(column: pl.Series, code: Callable[[str], int]) -> NDArray[np.int32]:
    """Each cell's `code`, worked out once for each distinct text. An unset cell is the empty text."""
    column = to_text(column).rechunk().fill_null("")
    distinct = column.unique()
    codes = [int(code("" if text.strip() in ("-", "(empty)") else text.strip())) for text in distinct]
    return np.array(codes, np.int32)[column.cast(pl.Enum(distinct)).to_physical().to_numpy()]


def _has_stray_text(column: pl.Series, unparsed: int) -> bool:
    """Whether any of so many `unparsed` cells is something other than empty or the usual dash."""
    if column.dtype != pl.String or unparsed == column.null_count():
        return False
    return unparsed > column.null_count() + (column == "-").sum()


def numbers(column: pl.Series) -> Floats:
    """The cells as numbers; NaN where a cell is none."""
    parsed = column.cast(pl.Float64, strict=False)
    if _has_stray_text(column, parsed.null_count()):
        parsed = parsed.fill_null(column.str.strip_chars().cast(pl.Float64, strict=False))
    return parsed.to_numpy()


def amounts(column: pl.Series, *, whole: bool) -> tuple[Floats, Bools]:
    """The cells as amounts, 0 where unset, and which of them are valid. `whole` ones have no fraction."""
    parsed = numbers(column)
    # To the microsecond, as Zeek's TSV has it and its JSON has not.
    values = np.minimum(np.fmax(parsed, 0), _MAX_AMOUNT).round(6)
    valid = values == np.floor(values) if whole else np.ones(len(values), bool)
    unparsed = np.isnan(parsed)
    if _has_stray_text(column, int(unparsed.sum())):
        valid[unparsed] = encode(column.filter(unparsed), lambda text: text.lower() in MISSING)
    return values, valid


def addresses(column: pl.Series) -> tuple[Ints, Ints, Bools]:
    """The high and the low halves of each cell as an IPv6 address, and which cells are addresses."""
    texts = to_text(column).fill_null("").str.strip_chars()
    joined = np.frombuffer(texts.str.join("").item().encode(), np.uint8)
    low = _parse_ipv4(joined, np.cumsum(texts.str.len_bytes().to_numpy(), dtype=np.int64))
    high = np.zeros_like(low)
    valid = low >= 0
    low += IPV4
    if len(others := np.flatnonzero(~valid)):
        packed = list(map(_pack_ipv6, texts.gather(others)))
        valid[others] = list(map(bool, packed))
        halves = np.frombuffer(b"".join(packed), ">i8")
        ipv6 = others[valid[others]]
        high[ipv6], low[ipv6] = halves[::2], halves[1::2]
    return high, low, valid


def _pack_ipv6(text: str) -> bytes:
    """The 16 bytes of an IPv6 address; none if the text is something else."""
    try:
        return socket.inet_pton(socket.AF_INET6, text)
    except (OSError, ValueError):
        return b""


@jit.kernel
def _parse_ipv4(text: NDArray[np.uint8], ends: Ints) -> Ints:
    """The IPv4 addresses that are written end to end in `text`; -1 for a cell that is something else."""
    values = np.empty(len(ends), np.int64)
    for row in range(len(ends)):
        value = dots = 0
        octet = -1  # No digit yet.
        for at in range(ends[row - 1] if row else 0, ends[row]):
            if _ZERO <= text[at] <= _NINE and octet <= 25:
                octet = 10 * max(octet, 0) + text[at] - _ZERO
            elif text[at] == _DOT and 0 <= octet <= 255:
                value = value * 256 + octet
                octet = -1
                dots += 1
            else:
                dots = 4  # More than any address has.
        values[row] = value * 256 + octet if dots == 3 and 0 <= octet <= 255 else -1
    return values
