"""The layout of Argus's bidirectional flows, as in the exports of `ra` and CTU-13's binetflow files."""

import re

import polars as pl

from redan.data.cells import to_text
from redan.data.flows.records import (
    PreparedFlows,
    column,
    numeric_column,
    trim_text,
    with_columns,
    with_numeric_ports,
    with_text_as_numbers,
)
from redan.data.raw_table import RawTable
from redan.data.table import BaseTable

FEATURES = ("Dur", "TotPkts", "SrcBytes", "DstBytes", "TotBytes", "BytesPerSec", "PktsPerSec", "BytesPerPkt")
_REQUIRED = {"Dur", "TotPkts", "TotBytes", "SrcBytes"}
_TEXT_FIELDS = ("Proto", "SrcAddr", "Dir", "DstAddr", "State")
FIELDS = (*FEATURES, *_TEXT_FIELDS, "StartTime", "Sport", "Dport")
# Two 0/1 columns that are added for the rules, which need them whether or not a model reads the text.
IS_TCP, IS_REFUSED = "IsTcp", "IsRefused"
_SIGNS = {IS_TCP: ("Proto", r"(?i)^(tcp|6)$"), IS_REFUSED: ("State", r"(?i)_RA?$")}
# The numerator and the denominator of each feature that is a ratio.
RATIOS = {
    "BytesPerSec": ("TotBytes", "Dur"),
    "PktsPerSec": ("TotPkts", "Dur"),
    "BytesPerPkt": ("TotBytes", "TotPkts"),
}
# Exports what Redan reads: numeric ports (-n), Unix times (-u), both sides' TCP flags (-Z b), and CSV with
# one header line (-c, -L0). Without -s, `ra` gives neither the duration nor the bytes of each side.
EXPORT_COMMAND = (
    "ra -s stime dur proto saddr sport daddr dport state pkts spkts bytes sbytes -n -u -Z b -c , -L0"
)
_CTU13_CLASS = re.compile(r"flow=(?:From-|To-)?(Botnet|Normal|Background)", re.IGNORECASE)


def matches(raw: RawTable) -> bool:
    """Whether these are Argus's records with their protocol or addresses, or just the eight features."""
    has_text_fields = sum(name in raw.frame for name in _TEXT_FIELDS) > 1
    return _REQUIRED.issubset(raw.columns) and (has_text_fields or set(raw.block_names) == set(FEATURES))


def family(label: str) -> str:
    """The class of one of CTU-13's labels: Botnet, Normal or Background. Any other label is its own class."""
    found = _CTU13_CLASS.match(label)
    return found[1].title() if found else label


def prepare(raw: RawTable, from_file: bool) -> PreparedFlows:
    """Add the features that the input lacks. A caller's frame that has them all keeps its order."""
    if from_file:
        raw = with_numeric_ports(raw, ("Sport", "Dport"))
    raw = with_text_as_numbers(raw, FEATURES)
    formulas = {"DstBytes": pl.col("TotBytes") - pl.col("SrcBytes")}
    for name, (numerator, denominator) in RATIOS.items():
        formulas[name] = pl.when(pl.col(denominator) != 0).then(pl.col(numerator) / pl.col(denominator))
    features: tuple[str, ...] = FEATURES
    if absent := {name: formula for name, formula in formulas.items() if name not in raw.columns}:
        counts = pl.DataFrame([numeric_column(raw, name) for name in _REQUIRED])
        raw = with_columns(raw, counts.select(**absent))
    elif not from_file:
        features = tuple(name for name in raw.columns if name in FEATURES)
    for name, (field, pattern) in _SIGNS.items():
        if (cells := column(raw, field)) is not None:
            distinct = (text := to_text(cells)).unique()
            signs = trim_text(distinct).str.contains(pattern).cast(pl.UInt8)
            raw = with_columns(raw, [text.replace_strict(distinct, signs, return_dtype=pl.UInt8).alias(name)])
    return PreparedFlows(raw, features).with_origin("StartTime", "SrcAddr")


def unset_columns(table: BaseTable) -> list[int]:
    """The positions of the rates that were added to an Argus table, and that some flow has no value for."""
    added = [name for name in RATIOS if table.layout == "argus" and name not in table.columns]
    return [table.position[name] for name in added if name in table.gaps]
