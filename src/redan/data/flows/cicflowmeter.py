"""The layout of CICFlowMeter's flows, under all the spellings that its versions and data sets use."""

import re
from dataclasses import replace
from functools import lru_cache

import polars as pl

from redan.data.cells import to_text
from redan.data.flows.records import (
    PreparedFlows,
    column,
    with_columns,
    with_numeric_ports,
    with_text_as_numbers,
)
from redan.data.raw_table import RawTable
from redan.data.table import TIME

_SERIES = ("flow_iat", "fwd_iat", "bwd_iat", "pkt_len", "fwd_pkt_len", "bwd_pkt_len", "active", "idle")
_DIRECTIONS = ("fwd", "bwd")
IDENTIFIERS = ("id", "flow_id", "src_ip", "src_port", "dst_ip", "dst_port", "timestamp")
# The keys are the CSE-CIC-IDS2018 names in snake case.
FEATURES = (
    "protocol",
    "flow_duration",
    "flow_byts_s",
    "flow_pkts_s",
    *(f"{series}_{statistic}" for series in _SERIES for statistic in ("min", "max", "mean", "std")),
    *(
        pattern.format(way)
        for way in _DIRECTIONS
        for pattern in (
            "tot_{}_pkts", "totlen_{}_pkts", "{}_iat_tot", "{}_psh_flags", "{}_urg_flags", "{}_rst_flags",
            "{}_header_len", "{}_pkts_s", "{}_seg_size_avg", "{}_byts_b_avg", "{}_pkts_b_avg",
            "{}_blk_rate_avg", "subflow_{}_pkts", "subflow_{}_byts", "init_{}_win_byts", "{}_act_data_pkts",
            "{}_seg_size_min",
        )
    ),
    *(f"{flag}_flag_cnt" for flag in ("fin", "syn", "rst", "psh", "ack", "urg", "ece")),
    "cwe_flag_count",
    "pkt_len_var",
    "down_up_ratio",
    "pkt_size_avg",
    "fwd_header_len_1",  # the 2017 files hold this column twice
    "icmp_code",
    "icmp_type",
    "total_tcp_flow_time",
    "total_connection_flow_time",
    *(f"{way}_tcp_retrans_count" for way in (*_DIRECTIONS, "total")),
)  # fmt: skip

_REQUIRED = {"flow_duration", "tot_fwd_pkts", "tot_bwd_pkts", "totlen_fwd_pkts", "totlen_bwd_pkts"}
_DAY = 24 * 3600
_START_OF_WORK = 8 * 3600

# One spelling for each word of a column's name.
_ABBREVIATIONS = {
    "forward": "fwd", "backward": "bwd", "source": "src", "destination": "dst", "total": "tot",
    "packet": "pkt", "packets": "pkt", "pkts": "pkt", "bytes": "byts", "length": "len", "totlen": "tot len",
    "variance": "var", "count": "cnt", "cwr": "cwe", "average": "avg", "segment": "seg", "bulk": "b",
    "blk": "b", "of": "",
}  # fmt: skip


def _words(name: str) -> tuple[str, ...]:
    """The abbreviated words of a name, sorted. Spellings differ only in abbreviations and word order."""
    words = re.findall(r"[a-z]+|\d+", name.lower())
    return tuple(sorted(" ".join(_ABBREVIATIONS.get(word, word) for word in words).split()))


_KEYS = {_words(key): key for key in (*IDENTIFIERS, *FEATURES)}


@lru_cache(maxsize=4096)
def canonical_key(name: str) -> str | None:
    """The snake_case key of a CICFlowMeter column in any spelling, or None for any other name."""
    return _KEYS.get(_words(name))


def matches(raw: RawTable) -> bool:
    """Whether these are CICFlowMeter's flows."""
    return len(raw.columns) <= 2 * len(_KEYS) and _REQUIRED.issubset(map(canonical_key, raw.columns))


def prepare(raw: RawTable, from_file: bool) -> PreparedFlows:
    """Choose the features, which keep the input's order, and read the flows' times."""
    features = tuple(name for name in raw.columns if canonical_key(name) in FEATURES)
    names = {canonical_key(name): name for name in raw.columns}
    if from_file:
        raw = with_numeric_ports(raw, [names.get("src_port"), names.get("dst_port")])
    raw = with_text_as_numbers(raw, features)
    # The meter writes the day first.
    flows = PreparedFlows(raw, features).with_origin(names.get("timestamp"), names.get("src_ip"), "day")
    written, time = column(raw, names.get("timestamp")), flows.raw.frame.get_column(TIME, default=None)
    if written is None or time is None or not _lacks_afternoon(written, time):
        return flows
    time += (time % _DAY < _START_OF_WORK) * (_DAY / 2)
    return replace(flows, raw=with_columns(flows.raw, [time]), assumed_afternoon=True)


def _lacks_afternoon(written: pl.Series, time: pl.Series) -> bool:
    """Whether the times have no AM or PM. The published sets cover working hours, and write 15:30 as 3:30."""
    bare = to_text(written).str.contains(r"^\s*\d+/\d+/\d{4} (0?[1-9]|1[0-2]):[\d:]+\s*$").all()
    return bare and (time % _DAY < _START_OF_WORK).any()
