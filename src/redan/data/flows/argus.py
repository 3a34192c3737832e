"""Argus bidirectional flows, as in CTU-13's binetflow files."""

import re

import polars as pl

from redan.data.flows.records import frame_of, marked, numbers, ports, seconds, with_frame, words
from redan.data.raw_table import RawTable

FEATURES = ("Dur", "TotPkts", "SrcBytes", "DstBytes", "TotBytes", "BytesPerSec", "PktsPerSec", "BytesPerPkt")
_COUNTS = {"Dur", "TotPkts", "TotBytes", "SrcBytes"}
_WORDS = ("Proto", "SrcAddr", "Dir", "DstAddr", "State")
FIELDS = (*FEATURES, *_WORDS, "StartTime", "Sport", "Dport")
RATIOS = {
    "BytesPerSec": ("TotBytes", "Dur"),
    "PktsPerSec": ("TotPkts", "Dur"),
    "BytesPerPkt": ("TotBytes", "TotPkts"),
}
_CLASS = re.compile(r"flow=(?:From-|To-)?(Botnet|Normal|Background)", re.IGNORECASE)


def matches(sheet: RawTable) -> bool:
    """Records with their protocol or addresses, or a table of just the eight features."""
    columns = set(sheet.columns)
    records = sum(name in sheet.frame for name in _WORDS) > 1
    return columns >= _COUNTS and (records or set(sheet.block_names) == set(FEATURES))


def family(label: str) -> str:
    found = _CLASS.match(label)
    return found[1].title() if found else label


def records(sheet: RawTable) -> pl.DataFrame:
    """The records under Argus's own names: counts as numbers, ports as integers, blanks as null."""
    frame = frame_of(sheet)
    return frame.with_columns(
        *numbers(frame, FEATURES, sheet),
        *(ports(frame[name]) for name in ("Sport", "Dport") if name in frame),
        *(words(frame[name]) for name in _WORDS if name in frame),
    )


def prepare(sheet: RawTable) -> tuple[RawTable, tuple[str, ...]]:
    """Add the derived features. One that the input has is kept, since a model may have been fitted on it."""
    frame = records(sheet)
    derived = {"DstBytes": pl.col("TotBytes") - pl.col("SrcBytes")} | {
        name: pl.when(pl.col(below) != 0).then(pl.col(above) / pl.col(below))
        for name, (above, below) in RATIOS.items()
    }
    frame = frame.with_columns(**{name: formula for name, formula in derived.items() if name not in frame})
    sheet = with_frame(sheet, frame).noting(
        "Argus flows: the features are duration, packets, bytes and their rates. "
        "A flow of no duration has no rate per second."
    )
    time = seconds(frame["StartTime"]) if "StartTime" in frame else None
    return marked(sheet, time, frame.get_column("SrcAddr", default=None)), FEATURES
