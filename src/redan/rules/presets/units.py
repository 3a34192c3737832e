"""Refusing flow records whose times are not in seconds, or whose sizes are not in bytes."""

from collections.abc import Iterator, Mapping

import numpy as np
import polars as pl

from redan.core.arrays import Floats
from redan.core.errors import InputError
from redan.data import roles
from redan.data.flows.sensors import IP_HEADER
from redan.data.flows.times import TimeReader
from redan.data.table import BaseTable
from redan.rules.presets.flow_rules import cells_of
from redan.rules.rounding import decimal_unit

# Each count of bytes that includes headers, with its count of packets.
_PACKETS = {"TotBytes": "TotPkts", "orig_ip_bytes": "orig_pkts", "resp_ip_bytes": "resp_pkts"}
_BYTES = (*_PACKETS, "SrcBytes", "DstBytes", "orig_bytes", "resp_bytes")
# Each rate, with the total that it spreads over the duration.
_RATES = {"Rate": "TotPkts", "SrcRate": "SrcPkts", "PktsPerSec": "TotPkts", "BytesPerSec": "TotBytes"}
_KEYS = (*_BYTES, *_PACKETS.values(), *_RATES, "SrcPkts", "Load", "Dur", "duration", "StartTime", "LastTime")
# So many different sizes are not all multiples of 8 by chance.
_MANY_SIZES = 20
# Argus's rates leave out one packet, so they are off by a small factor. Other units are off by 60 or more.
_MOST_DISAGREEMENT = 20
# Meters end a flow after minutes of silence, so few flows average more seconds than this between packets.
_LONGEST_GAP = 1000
_FEW_FLOWS = 0.01


def check_units(preset: str, table: BaseTable, aliases: Mapping[str, str] | None = None) -> None:
    """Raise InputError if the first rows, in columns that are features or not, show other units.

    `aliases` are the table's own names for Zeek's columns.
    """
    chunk = table.first_chunk()
    names = {roles.key(name): name for name in (*table.side_names, *table.names)}
    names |= {roles.key(key): name for key, name in (aliases or {}).items()}
    cells: dict[str, Floats] = {}
    for key in _KEYS:
        if (name := names.get(roles.key(key))) in chunk.position:
            cells[key] = next(cells_of(chunk, name))
        elif name and chunk.side is not None:
            written = TimeReader().seconds(chunk.side[name]) if key.endswith("Time") else chunk.side[name]
            cells[key] = written.cast(pl.Float64, strict=False).to_numpy()
    with np.errstate(all="ignore"):
        for key, sign in (*_signs_in_sizes(cells), *_signs_in_times(cells)):
            raise InputError(
                f"The {preset} preset needs seconds and bytes, but in {table.source}, "
                f"{names[roles.key(key)]!r} {sign}. Give the meter's own values, or write rules in these "
                "units, starting from `redan rules DATA --preset none`, and pass them as --rules."
            )


def _signs_in_sizes(cells: Mapping[str, Floats]) -> Iterator[tuple[str, str]]:
    """The keys of the sizes that are not in bytes, each with what shows it."""
    for key in (key for key in _BYTES if key in cells):
        sizes = np.unique(cells[key][cells[key] > 0])
        if len(sizes) >= _MANY_SIZES and not (sizes % 8).any():
            yield key, "is always a multiple of 8, as a count of bits is"
        if len(sizes) and np.mean(sizes != sizes.round()) > 0.9:
            yield key, "has fractions, as kilobytes and scaled values do"
        if (packets := _PACKETS.get(key, "")) in cells and _typical(cells[key] / cells[packets]) < IP_HEADER:
            yield key, "is too small for the headers of the flows' packets"


def _signs_in_times(cells: Mapping[str, Floats]) -> Iterator[tuple[str, str]]:
    """The duration's key with each sign that it is not in seconds."""
    key = "Dur" if "Dur" in cells else "duration"
    if key not in cells or cells.keys().isdisjoint((*_PACKETS.values(), *_RATES, "Load", "LastTime")):
        return
    duration = cells[key]
    implied = {rate: cells[n] / cells[rate] for rate, n in _RATES.items() if cells.keys() >= {rate, n}}
    if cells.keys() >= {"Load", "TotBytes"}:
        implied["Load"] = 8 * cells["TotBytes"] / cells["Load"]
    if cells.keys() >= {"StartTime", "LastTime"}:
        implied["LastTime"] = cells["LastTime"] - cells["StartTime"]
    for source, elapsed in implied.items():
        if abs(np.log(factor := _typical(duration / elapsed))) > np.log(_MOST_DISAGREEMENT):
            yield key, f"is about {factor:.2g} times the seconds that {source} implies"
    # Both meters write six decimals of a second, which leaves three of a millisecond.
    packets = sum(cells.get(count, 0) for count in _PACKETS.values())
    gaps = (duration / (packets - 1))[(duration > 0) & (packets > 1)]
    if np.sum(gaps > _LONGEST_GAP) > _FEW_FLOWS * len(gaps) and decimal_unit(duration) >= 1e-3:
        yield key, "has few decimals and is too long for the flows' packets, as milliseconds are"


def _typical(ratios: Floats) -> float:
    """The median of the ratios that are finite and positive, or NaN if none is."""
    ratios = ratios[np.isfinite(ratios) & (ratios > 0)]
    return float(np.median(ratios)) if len(ratios) else np.nan
