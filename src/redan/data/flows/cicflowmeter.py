"""CICFlowMeter's flows, under all the spellings that its versions and data sets use."""

import re
from dataclasses import replace
from functools import lru_cache

import polars as pl

from redan.data.cells import to_text
from redan.data.flows.records import marked, numbers, ports, seconds
from redan.data.raw_table import RawTable

_SERIES = ("flow_iat", "fwd_iat", "bwd_iat", "pkt_len", "fwd_pkt_len", "bwd_pkt_len", "active", "idle")
_WAYS = ("fwd", "bwd")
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
        for way in _WAYS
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
)  # fmt: skip

_CORE = {"flow_duration", "tot_fwd_pkts", "tot_bwd_pkts", "totlen_fwd_pkts", "totlen_bwd_pkts"}
_DAY, _MORNING = 24 * 3600, 8 * 3600

_WORDS = {
    "forward": "fwd", "backward": "bwd", "source": "src", "destination": "dst", "total": "tot",
    "packet": "pkt", "packets": "pkt", "pkts": "pkt", "bytes": "byts", "length": "len", "totlen": "tot len",
    "variance": "var", "count": "cnt", "cwr": "cwe", "average": "avg", "segment": "seg", "bulk": "b",
    "blk": "b", "of": "",
}  # fmt: skip


def _words(name: str) -> tuple[str, ...]:
    """The spellings differ only in abbreviations and in the order of their words."""
    words = re.findall(r"[a-z]+|\d+", name.lower())
    return tuple(sorted(" ".join(_WORDS.get(word, word) for word in words).split()))


_KEYS = {_words(key): key for key in (*IDENTIFIERS, *FEATURES)}


@lru_cache(maxsize=4096)
def canonical(name: str) -> str | None:
    """The snake_case key of a CICFlowMeter column in any spelling, or None for any other name."""
    return _KEYS.get(_words(name))


def matches(sheet: RawTable) -> bool:
    return len(sheet.columns) <= 2 * len(_KEYS) and _CORE.issubset(map(canonical, sheet.columns))


def prepare(sheet: RawTable) -> tuple[RawTable, tuple[str, ...]]:
    features = tuple(name for name in sheet.columns if canonical(name) in FEATURES)
    loose = {canonical(column.name): column for column in sheet.frame}
    typed = [ports(loose[key]) for key in ("src_port", "dst_port") if key in loose]
    typed += numbers(sheet.frame, features, sheet)
    sheet = replace(sheet, frame=sheet.frame.with_columns(typed)).noting("CICFlowMeter flows.")
    time = seconds(loose["timestamp"]) if "timestamp" in loose else None
    if time is not None and _lacks_afternoon(loose["timestamp"], time):
        time += (time % _DAY < _MORNING) * (_DAY / 2)
        sheet = sheet.noting(
            "Times are on a 12-hour clock with no AM or PM; those before 8:00 are taken as PM."
        )
    return marked(sheet, time, loose.get("src_ip")), features


def _lacks_afternoon(written: pl.Series, time: pl.Series) -> bool:
    """The published sets cover working hours, and write 15:30 as 3:30."""
    bare = to_text(written).str.contains(r"^\s*\d+/\d+/\d{4} (0?[1-9]|1[0-2]):[\d:]+\s*$").all()
    return bare and (time % _DAY < _MORNING).any()
