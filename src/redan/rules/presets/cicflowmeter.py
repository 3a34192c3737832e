"""The preset for CICFlowMeter: what appending packets, padding and waiting do to each of its columns.

Formulas use the keys of `redan.data.flows.cicflowmeter` for recorded values. Lengths are of payload, and
times are in microseconds. A sample deviation is updated through its sum of squares, by the formula for
pooling two groups: the two sums, plus n1 * n2 / (n1 + n2) times the squared difference of the means (the
`*_shift` terms).
"""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from redan.core.arrays import Floats
from redan.core.errors import InputError
from redan.data.flows.cicflowmeter import FEATURES, canonical_key
from redan.data.table import BaseTable, Table
from redan.rules.presets.flow_rules import HOLD, SEND_PACKETS, FlowRulesBuilder, cells_of, feature_columns
from redan.rules.schema import Action, Rules

_ACTIONS = [
    HOLD,
    SEND_PACKETS,
    Action(name="payload", price=0.1, integer=True, max=1460.0, says="put {} byte(s) in each new packet"),
    Action(name="padding", price=0.1, integer=True, max=1460.0, says="pad each old packet by {} byte(s)"),
]
_CONSTRAINTS = [
    "1e-6 * packets <= delay <= 120 * packets",
    "payload <= 1460 * packets",
    "fwd_pkt_len_max + padding <= fullest",
    "duration <= 120 * second",
]
_TERMS = {
    # The Java meter's conventions: its unit of time, a new packet's length, and sample deviations.
    "second": "1000000",
    "size": "payload",
    "fullest": "1460",
    "ddof": "1",
    "least_gap": "flow_iat_min",
    "most_gap": "flow_iat_max",
    "fwd_span": "fwd_iat_tot",
    "fwd_least_gap": "fwd_iat_min",
    "fwd_most_gap": "fwd_iat_max",
    "tcp": "when(abs(protocol - 6), 0, 1)",
    "old_packets": "tot_fwd_pkts + tot_bwd_pkts",
    "sent": "tot_fwd_pkts + packets",
    "sent_bytes": "totlen_fwd_pkts + tot_fwd_pkts * padding + packets * size",
    "duration": "flow_duration + second * delay",
    "added": "max(packets, 1)",
    "gap": "second * delay / added",
    # Forward lengths.
    "longest": "max(fwd_pkt_len_max + padding, size)",
    "shortest": "when(packets, min(fwd_pkt_len_min + padding, size), fwd_pkt_len_min + padding)",
    "fwd_shift": "abs(totlen_fwd_pkts / tot_fwd_pkts + padding - size)",
    "fwd_squares": "fwd_pkt_len_std * fwd_pkt_len_std * (tot_fwd_pkts - ddof)"
    " + (tot_fwd_pkts - tot_fwd_pkts * tot_fwd_pkts / sent) * fwd_shift * fwd_shift",
    # Lengths both ways. `counted` of them enter the statistics, and `padded` of those are forward.
    "counted": "old_packets + first_twice",
    "padded": "tot_fwd_pkts + first_twice",
    "padded_mean": "pkt_len_mean + padding * (padded / counted)",
    "all_bytes": "counted * padded_mean + packets * size",
    "length_shift": "abs(padded_mean - size)",
    "squares": "pkt_len_std * pkt_len_std * (counted - ddof)"
    " + padding * (2 * (tot_bwd_pkts * pkt_len_mean - totlen_bwd_pkts)"
    " + padding * (padded * tot_bwd_pkts / counted))"
    " + (counted - counted * counted / (counted + packets)) * length_shift * length_shift",
    "variance": "max(squares, 0) / max(counted + packets - ddof, 1)",
    # Gaps between any two packets.
    "gaps": "old_packets - 1",
    "gap_shift": "abs(ratio(flow_duration, gaps) - gap)",
    "gap_squares": "flow_iat_std * flow_iat_std * max(gaps - ddof, 0)"
    " + (gaps - gaps * gaps / (gaps + added)) * gap_shift * gap_shift",
    # Gaps between forward packets. The first new one also spans the `wait` since the last old one.
    "fwd_gaps": "tot_fwd_pkts - 1",
    "wait": "max(flow_duration - fwd_span, 0)",
    "fwd_gap_min": "when(packets - 1, gap, wait + gap)",
    "fwd_gap_shift": "abs(ratio(fwd_span, fwd_gaps) - gap - wait / added)",
    "fwd_gap_squares": "fwd_iat_std * fwd_iat_std * max(fwd_gaps - ddof, 0) + wait * wait * (1 - 1 / added)"
    " + (fwd_gaps - fwd_gaps * fwd_gaps / (fwd_gaps + added)) * fwd_gap_shift * fwd_gap_shift",
    # A gap of over 5 s is idle time, and closes the last active period. The record does not count either
    # kind, but the idle ones fit in the duration (with 1% to spare, for files that round to three digits).
    "goes_idle": "gap - 5e6",
    "most_idles": "max(floor(ratio(1.01 * flow_duration, idle_mean)), 1)",
    "old_idles": "when(idle_max, between(1, most_idles), 0)",
    "idle_shift": "abs(idle_mean - gap)",
    "idle_squares": "idle_std * idle_std * max(old_idles - 1, 0)"
    " + added * (1 - added / (old_idles + added)) * idle_shift * idle_shift",
    "rest": "max(flow_duration - idle_max - active_max, 0)",
    "period": "when(goes_idle, when(most_idles - 1, between(0, rest), rest), 0)",
    "periods": "when(active_max, between(1, most_idles), 0)",
    "period_shift": "abs(active_mean - period)",
    "period_squares": "active_std * active_std * max(periods - 1, 0)"
    " + (1 - 1 / (periods + 1)) * period_shift * period_shift",
    # A bulk is four packets with payload, each within 1 s of the last.
    "with_data": "when(padding, tot_fwd_pkts - 1 + first_counts, fwd_act_data_pkts)"
    " + when(payload, packets, 0)",
    "may_bulk": "when(with_data - 2, padding + when(gap - 1e6, 0, payload), 0)",
    "closest": "when(packets, min(gap, when(fwd_gaps, fwd_iat_min, gap)), fwd_iat_min)",
    "fwd_fastest": "1e6 * min(sent_bytes, 4 / 3 * longest / max(closest, 1e-6))",
    "any_closest": "when(packets, min(gap, when(gaps, flow_iat_min, gap)), flow_iat_min)",
    "any_fastest": "1e6 * min(sent_bytes + totlen_bwd_pkts,"
    " 4 / 3 * max(longest, bwd_pkt_len_max) / max(any_closest, 1e-6))",
    "bwd_fastest": "1e6 * min(totlen_bwd_pkts, 4 / 3 * bwd_pkt_len_max / max(bwd_iat_min, 1e-6))",
}
_FORMULAS = {
    "flow_duration": "duration",
    "tot_fwd_pkts": "sent",
    "totlen_fwd_pkts": "sent_bytes",
    "flow_byts_s": "(sent_bytes + totlen_bwd_pkts) / (duration / second)",
    "flow_pkts_s": "(old_packets + packets) / (duration / second)",
    "fwd_pkts_s": "ratio(sent, duration / second)",
    "bwd_pkts_s": "ratio(tot_bwd_pkts, duration / second)",
    "fwd_pkt_len_max": "longest",
    "fwd_pkt_len_min": "shortest",
    "fwd_pkt_len_mean": "sent_bytes / sent",
    "fwd_seg_size_avg": "sent_bytes / sent",
    "fwd_pkt_len_std": "sqrt(max(fwd_squares, 0) / max(sent - ddof, 1))",
    "pkt_len_max": "max(longest, bwd_pkt_len_max)",
    "pkt_len_min": "when(tot_bwd_pkts, min(shortest, bwd_pkt_len_min), shortest)",
    "pkt_len_mean": "all_bytes / (counted + packets)",
    "pkt_size_avg": "all_bytes / (old_packets + packets)",
    "pkt_len_var": "variance",
    "pkt_len_std": "sqrt(variance)",
    "flow_iat_mean": "duration / (gaps + added)",
    "flow_iat_max": "max(most_gap, gap)",
    "flow_iat_min": "when(gaps, min(least_gap, gap), gap)",
    "flow_iat_std": "sqrt(max(gap_squares, 0) / max(gaps + added - ddof, 1))",
    "fwd_iat_tot": "fwd_span + wait + second * delay",
    "fwd_iat_mean": "(fwd_span + wait + second * delay) / (fwd_gaps + added)",
    "fwd_iat_max": "max(fwd_most_gap, wait + gap)",
    "fwd_iat_min": "when(fwd_gaps, min(fwd_least_gap, fwd_gap_min), fwd_gap_min)",
    "fwd_iat_std": "sqrt(max(fwd_gap_squares, 0) / max(fwd_gaps + added - ddof, 1))",
    "fwd_header_len": "fwd_header_len + packets * fwd_seg_size_min",
    "fwd_header_len_1": "fwd_header_len_1 + packets * fwd_seg_size_min",
    "fwd_act_data_pkts": "with_data",
    "total_tcp_flow_time": "total_tcp_flow_time + tcp * second * delay",
    # The meter adds up the durations of a TCP or UDP connection's flows, and writes 0 for other protocols.
    "total_connection_flow_time": "total_connection_flow_time"
    " + when(total_connection_flow_time, second * delay, between(0, second * delay))",
    "idle_max": "when(goes_idle, max(idle_max, gap), idle_max)",
    "idle_min": "when(goes_idle, when(idle_max, min(idle_min, gap), gap), idle_min)",
    "idle_mean": "when(goes_idle, idle_mean + (gap - idle_mean) * (added / (old_idles + added)), idle_mean)",
    "idle_std": "when(goes_idle, sqrt(max(idle_squares, 0) / max(old_idles + added - 1, 1)), idle_std)",
    "active_max": "max(active_max, period)",
    "active_min": "when(period, when(active_max, min(active_min, period), period), active_min)",
    "active_mean": "when(period, active_mean + (period - active_mean) / (periods + 1), active_mean)",
    "active_std": "when(period, sqrt(period_squares / max(periods, 1)), active_std)",
}
_SUBFLOWS = {
    "subflow_fwd_pkts": "sent",
    "subflow_fwd_byts": "sent_bytes",
    "subflow_bwd_pkts": "tot_bwd_pkts",
    "subflow_bwd_byts": "totlen_bwd_pkts",
}
# The keys of one direction's bulk columns: bytes, packets and bytes a second.
_BULK_KEYS = {
    way: (f"{way}_byts_b_avg", f"{way}_pkts_b_avg", f"{way}_blk_rate_avg") for way in ("fwd", "bwd")
}


def _bulk_ranges(way: str, *, changes: str, limits: tuple[str, str, str]) -> dict[str, str]:
    """Ranges up to `limits` for one direction's bulk columns, where `changes` is positive."""
    pairs = zip(_BULK_KEYS[way], limits, strict=True)
    return {key: f"when({changes}, between(0, {limit}), {key})" for key, limit in pairs}


_FORWARD_BULKS = _bulk_ranges("fwd", changes="may_bulk", limits=("sent_bytes", "sent", "fwd_fastest"))


@dataclass(frozen=True)
class _Edition:
    """The terms and formulas in which one version of the meter differs from the others."""

    # `first_twice` is 1 if the first packet's length enters the statistics twice, and `first_counts` is 1 if
    # that packet counts among those with data.
    terms: Mapping[str, str]
    formulas: Mapping[str, str]


# The published 2017 and 2018 files, which take their flags from the first packet alone and have no bulks.
_ORIGINAL = _Edition(
    terms={"first_twice": "1", "first_counts": "0"},
    formulas={
        "down_up_ratio": "floor(tot_bwd_pkts / sent)",
        "subflow_fwd_pkts": "sent",
        "subflow_fwd_byts": "sent_bytes",
    },
)
# The corrected files, which divide their subflow columns by the number of packets.
_CORRECTED = _Edition(
    terms={"first_twice": "0", "first_counts": "0"},
    formulas={
        "down_up_ratio": "tot_bwd_pkts / sent",
        "ack_flag_cnt": "ack_flag_cnt + tcp * packets",
        **_FORWARD_BULKS,
        # Payload in a forward packet that had none can cut a backward bulk in two.
        **_bulk_ranges(
            "bwd",
            changes="when(fwd_pkt_len_min, 0, padding * bwd_pkts_b_avg)",
            limits=("totlen_bwd_pkts", "tot_bwd_pkts", "bwd_fastest"),
        ),
        **{key: f"floor({total} / (old_packets + packets))" for key, total in _SUBFLOWS.items()},
    },
)
# Ranges that cover those two and the upstream Java meter. That one books the packets of both directions as
# backward bulks, and may record a flow's start time as an idle time, so that `idle_mean` bounds nothing.
_ANY_EDITION = _Edition(
    terms={
        "first_twice": "between(0, 1)",
        "first_counts": "between(0, 1)",
        "most_idles": "floor(1.01 * flow_duration / 5e6) + 1",
        "period": "when(goes_idle, between(0, flow_duration), 0)",
    },
    formulas={
        "down_up_ratio": "between(floor(tot_bwd_pkts / sent), tot_bwd_pkts / sent)",
        "ack_flag_cnt": "ack_flag_cnt + between(0, tcp * packets)",
        **_FORWARD_BULKS,
        **_bulk_ranges(
            "bwd",
            changes="when(old_packets + packets - 3, padding + when(gap - 1e6, 0, payload), 0)",
            limits=("sent_bytes + totlen_bwd_pkts", "old_packets + packets", "any_fastest"),
        ),
        **{key: f"when(delay + padding, between(0, {total}), {key})" for key, total in _SUBFLOWS.items()},
    },
)
# The Python port measures whole frames, takes a population's deviation, and writes 0 for a single gap.
_PYTHON = _Edition(
    terms={
        "first_twice": "0",
        "first_counts": "1",
        "size": "payload + 42 + 12 * tcp",
        "fullest": "1514",
        "ddof": "0",
        "least_gap": "when(gaps - 1, flow_iat_min, flow_duration)",
        "most_gap": "when(gaps - 1, flow_iat_max, flow_duration)",
        "fwd_span": "when(fwd_gaps - 1, fwd_iat_tot, when(fwd_gaps, between(0, flow_duration), 0))",
        "fwd_least_gap": "when(fwd_gaps - 1, fwd_iat_min, fwd_span)",
        "fwd_most_gap": "when(fwd_gaps - 1, fwd_iat_max, fwd_span)",
    },
    formulas={
        **_ORIGINAL.formulas,
        "down_up_ratio": "tot_bwd_pkts / sent",
        "ack_flag_cnt": "ack_flag_cnt + between(0, tcp * packets)",
        **{
            key: f"when({count} + added - 1, {formula}, 0)"
            for prefix, count in (("flow_iat", "gaps"), ("fwd_iat", "fwd_gaps"))
            for key, formula in _FORMULAS.items()
            if key.startswith(prefix)
        },
        # Its releases disagree on what ends a bulk or an active period.
        **{
            key: f"when(packets, between(0, duration), {key})"
            for key in _FORMULAS
            if key.startswith(("idle", "active"))
        },
        **_bulk_ranges("fwd", changes="padding + payload", limits=("sent_bytes", "sent", "1e6 * sent_bytes")),
        **_bulk_ranges(
            "bwd", changes="padding", limits=("totlen_bwd_pkts", "tot_bwd_pkts", "1e6 * totlen_bwd_pkts")
        ),
    },
)
# What is known of each column, should the table lack it.
_FALLBACKS = (
    dict.fromkeys(FEATURES, "between(0, 1e12)")
    | {
        f"{group}_{k}": "between(0, flow_duration)"
        for group in ("flow_iat", "fwd_iat")
        for k in ("min", "max", "std")
    }
    | {f"idle_{k}": "between(0, flow_iat_max)" for k in ("min", "max", "mean", "std")}
    | {f"active_{k}": "between(0, flow_duration)" for k in ("min", "max", "mean", "std")}
    | {
        f"{way}_pkt_len_min": f"between(0, ratio(totlen_{way}_pkts, tot_{way}_pkts))"
        for way in ("fwd", "bwd")
    }
    | {
        f"{way}_pkt_len_max": f"between(ratio(totlen_{way}_pkts, tot_{way}_pkts), totlen_{way}_pkts)"
        for way in ("fwd", "bwd")
    }
    | {
        "protocol": "between(0, 255)",
        "flow_duration": "between(0, 120e6)",
        "tot_fwd_pkts": "between(1, 1e7)",
        "tot_bwd_pkts": "between(0, 1e7)",
        "fwd_iat_tot": "between(0, flow_duration)",
        "fwd_seg_size_min": "between(0, 60)",
        "fwd_act_data_pkts": "between(0, tot_fwd_pkts)",
        "fwd_pkt_len_std": "between(0, fwd_pkt_len_max)",
        "pkt_len_mean": "(totlen_fwd_pkts + totlen_bwd_pkts"
        " + first_twice * between(0, fwd_pkt_len_max)) / counted",
        "pkt_len_std": "between(0, max(fwd_pkt_len_max, bwd_pkt_len_max))",
    }
)
# The columns that show which meter wrote the rows.
_EVIDENCE = (
    *("flow_duration", "flow_pkts_s", "fwd_pkts_s", "flow_byts_s", "subflow_fwd_pkts", "ack_flag_cnt"),
    *("tot_fwd_pkts", "tot_bwd_pkts", "totlen_fwd_pkts", "totlen_bwd_pkts", "pkt_len_mean", "pkt_size_avg"),
    *("fwd_pkt_len_max", "fwd_pkt_len_min", "fwd_pkt_len_std", *_BULK_KEYS["bwd"]),
)
# Units of time other than the microsecond, by the power of ten that makes a second of them.
_TIME_UNITS = {0: "seconds", 3: "milliseconds", 9: "nanoseconds"}
# No port of the meter lets a flow last an hour, and few tables have only flows of under 3,600 microseconds.
_MAX_SECONDS = 3600


def cicflowmeter(table: BaseTable) -> Rules:
    """The sender appends packets, evenly spread over a delay, and pads the packets that it had sent.

    A cost of 1 buys one second, one packet, and 10 bytes in each packet. New packets have the flow's
    shortest header and no flag but ACK; the flow stays within the meter's 120 s. Every column that
    follows is recomputed. One that the record does not settle is a range, written `between`.
    """
    columns = {key: name for name in reversed(table.names) if (key := canonical_key(name))}
    edition = _python_edition(table, columns) or _edition(table, columns)
    fallbacks = _FALLBACKS | ({"pkt_len_std": "sqrt(pkt_len_var)"} if "pkt_len_var" in columns else {})
    terms = {**_TERMS, **edition.terms}
    derived = {**_FORMULAS, **edition.formulas}
    fixed = [name for name in feature_columns(table) if (key := canonical_key(name)) and key not in derived]
    builder = FlowRulesBuilder("cicflowmeter", table, columns, fallbacks, terms, actions=list(_ACTIONS))
    needed = ("flow_duration", "tot_fwd_pkts", "totlen_fwd_pkts")
    return builder.build(derived=derived, constraints=_CONSTRAINTS, fixed=fixed, needed=needed)


def _edition(table: BaseTable, columns: Mapping[str, str]) -> _Edition:
    """The edition that every row fits. Where the rows show none, the formulas cover all."""
    if not {"subflow_fwd_pkts", "tot_fwd_pkts", "tot_bwd_pkts"} <= columns.keys():
        return _ANY_EDITION
    informative = has_lengths = False
    original = True
    corrected = {"pkt_len_mean", "pkt_size_avg"} <= columns.keys()
    for chunk in table.chunks():
        cells = _cells_by_key(chunk, columns)
        subflow, forward, backward = cells["subflow_fwd_pkts"], cells["tot_fwd_pkts"], cells["tot_bwd_pkts"]
        rows = (forward + backward > 1) & (forward > 0) & ~np.isnan(subflow)
        informative |= bool(rows.any())
        counts_flags = "ack_flag_cnt" in cells and (cells["ack_flag_cnt"] > 1).any()
        has_bulks = any((cells[key] > 0).any() for key in _BULK_KEYS["bwd"] if key in cells)
        original &= bool((subflow == forward)[rows].all() and not counts_flags and not has_bulks)
        if corrected:
            # The two means differ if the first packet counts twice, unless every packet is empty.
            same_means = np.allclose(cells["pkt_len_mean"], cells["pkt_size_avg"], equal_nan=True)
            corrected = bool((subflow == (backward == 0))[rows].all() and same_means)
            has_lengths |= bool((cells["pkt_len_mean"] > 0).any())
    if informative and original:
        return _ORIGINAL
    return _CORRECTED if informative and corrected and has_lengths else _ANY_EDITION


def _python_edition(table: BaseTable, columns: Mapping[str, str]) -> _Edition | None:
    """The Python port's edition, if the rows show that meter. Other units of time are refused."""
    cells = _cells_by_key(table.first_chunk(), columns)
    with np.errstate(all="ignore"):
        unit = _other_time_unit(cells)
        is_python = _has_population_variance(cells) or _measures_frames(cells)
    if is_python and unit == "seconds":
        return _Edition({**_PYTHON.terms, "second": "1"}, _PYTHON.formulas)
    if unit:
        raise InputError(
            f"{table.source} gives its times in {unit}, and the cicflowmeter preset needs microseconds. "
            "Write rules for these columns, starting from `redan rules DATA --preset none`, and pass them as "
            "--rules."
        )
    return _PYTHON if is_python else None


def _measures_frames(cells: Mapping[str, Floats]) -> bool:
    """Whether no packet is shorter than a frame's headers, and the columns agree as in no Java edition."""
    pairs = (("pkt_len_mean", "pkt_size_avg"), ("subflow_fwd_pkts", "tot_fwd_pkts"))
    if not cells.keys() >= {"fwd_pkt_len_min", *pairs[0], *pairs[1]} or not (cells["tot_fwd_pkts"] > 1).any():
        return False
    return bool((cells["fwd_pkt_len_min"] >= 42).all()) and all(
        np.allclose(cells[a], cells[b]) for a, b in pairs
    )


def _other_time_unit(cells: Mapping[str, Floats]) -> str | None:
    """The unit of the durations, where the rows show that it is not the microsecond."""
    if "flow_duration" not in cells:
        return None
    duration = cells["flow_duration"]
    for rate, totals in (
        ("flow_pkts_s", ("tot_fwd_pkts", "tot_bwd_pkts")),
        ("fwd_pkts_s", ("tot_fwd_pkts",)),
        ("flow_byts_s", ("totlen_fwd_pkts", "totlen_bwd_pkts")),
    ):
        if cells.keys() >= {rate, *totals}:
            per_second = duration * cells[rate] / sum(cells[total] for total in totals)
            if len(per_second := per_second[np.isfinite(per_second) & (per_second > 0)]):
                return _TIME_UNITS.get(round(np.log10(np.median(per_second))))
    # With no rate to compare, fractions show it: the meter's microseconds are whole numbers.
    lasting = duration[duration > 0]
    is_fraction = np.abs(lasting - np.round(lasting)) > 0.01
    return "seconds" if is_fraction.any() and lasting.max() < _MAX_SECONDS else None


def _has_population_variance(cells: Mapping[str, Floats]) -> bool:
    """Whether the lengths of two forward packets deviate by half their difference, as a population's do."""
    if not cells.keys() >= {"tot_fwd_pkts", "fwd_pkt_len_max", "fwd_pkt_len_min", "fwd_pkt_len_std"}:
        return False
    difference = cells["fwd_pkt_len_max"] - cells["fwd_pkt_len_min"]
    pairs = (cells["tot_fwd_pkts"] == 2) & (difference > 0)
    return bool(
        pairs.any() and np.allclose(cells["fwd_pkt_len_std"][pairs], difference[pairs] / 2, rtol=0.01)
    )


def _cells_by_key(chunk: Table, columns: Mapping[str, str]) -> dict[str, Floats]:
    """The cells of the columns that show which meter wrote the rows."""
    keys = [key for key in _EVIDENCE if key in columns]
    return dict(zip(keys, cells_of(chunk, *(columns[key] for key in keys)), strict=True))
