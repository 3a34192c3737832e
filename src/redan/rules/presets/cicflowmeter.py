"""The preset for CICFlowMeter: what appending packets, padding and waiting do to each of its columns.

Formulas use the keys of `redan.data.flows.cicflowmeter` for recorded values. Lengths are of payload, times
are in microseconds, and deviations are sample deviations, which are updated through sums of squares.
"""

import numpy as np

from redan.core.arrays import Floats, take_columns, to_dense
from redan.data.flows.cicflowmeter import FEATURES, canonical
from redan.data.table import Table
from redan.rules.presets.flows import PACKETS, SECONDS, Fitting
from redan.rules.schema import Action, Rules

_ACTIONS = [
    Action(name="delay", **SECONDS),
    Action(name="packets", **PACKETS),
    Action(name="payload", price=0.1, integer=True, max=1460.0, says="put {} byte(s) in each new packet"),
    Action(name="padding", price=0.1, integer=True, max=1460.0, says="pad each old packet by {} byte(s)"),
]
_CONSTRAINTS = [
    "1e-6 * packets <= delay <= 120 * packets",
    "payload <= 1460 * packets",
    "fwd_pkt_len_max + padding <= 1460",
    "duration <= 120e6",
]
_TERMS = {
    "tcp": "when(abs(protocol - 6), 0, 1)",
    "were": "tot_fwd_pkts + tot_bwd_pkts",
    "sent": "tot_fwd_pkts + packets",
    "sent_bytes": "totlen_fwd_pkts + tot_fwd_pkts * padding + packets * payload",
    "duration": "flow_duration + 1e6 * delay",
    "added": "max(packets, 1)",
    "gap": "1e6 * delay / added",
    # Forward lengths.
    "longest": "max(fwd_pkt_len_max + padding, payload)",
    "shortest": "when(packets, min(fwd_pkt_len_min + padding, payload), fwd_pkt_len_min + padding)",
    "fwd_apart": "abs(totlen_fwd_pkts / tot_fwd_pkts + padding - payload)",
    "fwd_squares": "fwd_pkt_len_std * fwd_pkt_len_std * (tot_fwd_pkts - 1)"
    " + (tot_fwd_pkts - tot_fwd_pkts * tot_fwd_pkts / sent) * fwd_apart * fwd_apart",
    # Lengths both ways. `counted` of them enter the statistics, and `padded` of those are forward.
    "counted": "were + twice",
    "padded": "tot_fwd_pkts + twice",
    "padded_mean": "pkt_len_mean + padding * (padded / counted)",
    "all_bytes": "counted * padded_mean + packets * payload",
    "apart": "abs(padded_mean - payload)",
    "squares": "pkt_len_std * pkt_len_std * (counted - 1)"
    " + padding * (2 * (tot_bwd_pkts * pkt_len_mean - totlen_bwd_pkts)"
    " + padding * (padded * tot_bwd_pkts / counted))"
    " + (counted - counted * counted / (counted + packets)) * apart * apart",
    "variance": "max(squares, 0) / max(counted + packets - 1, 1)",
    # Gaps between any two packets.
    "gaps": "were - 1",
    "gap_apart": "abs(ratio(flow_duration, gaps) - gap)",
    "gap_squares": "flow_iat_std * flow_iat_std * max(gaps - 1, 0)"
    " + (gaps - gaps * gaps / (gaps + added)) * gap_apart * gap_apart",
    # Gaps between forward packets. The first new one also spans the `wait` since the last old one.
    "fwd_gaps": "tot_fwd_pkts - 1",
    "wait": "max(flow_duration - fwd_iat_tot, 0)",
    "fwd_gap_min": "when(packets - 1, gap, wait + gap)",
    "fwd_gap_apart": "abs(ratio(fwd_iat_tot, fwd_gaps) - gap - wait / added)",
    "fwd_gap_squares": "fwd_iat_std * fwd_iat_std * max(fwd_gaps - 1, 0) + wait * wait * (1 - 1 / added)"
    " + (fwd_gaps - fwd_gaps * fwd_gaps / (fwd_gaps + added)) * fwd_gap_apart * fwd_gap_apart",
    # A gap of over 5 s is idle time, and closes the last active period. The record does not count either
    # kind, but the idle ones fit in the duration (with 1% to spare, for files that round to three digits).
    "idles": "gap - 5e6",
    "most_idles": "max(floor(ratio(1.01 * flow_duration, idle_mean)), 1)",
    "idled": "when(idle_max, between(1, most_idles), 0)",
    "idle_apart": "abs(idle_mean - gap)",
    "idle_squares": "idle_std * idle_std * max(idled - 1, 0)"
    " + added * (1 - added / (idled + added)) * idle_apart * idle_apart",
    "rest": "max(flow_duration - idle_max - active_max, 0)",
    "period": "when(idles, when(most_idles - 1, between(0, rest), rest), 0)",
    "periods": "when(active_max, between(1, most_idles), 0)",
    "period_apart": "abs(active_mean - period)",
    "period_squares": "active_std * active_std * max(periods - 1, 0)"
    " + (1 - 1 / (periods + 1)) * period_apart * period_apart",
    # A bulk is four packets with payload, each within 1 s of the last.
    "with_data": "when(padding, tot_fwd_pkts - 1 + first_counts, fwd_act_data_pkts)"
    " + when(payload, packets, 0)",
    "bulks": "when(with_data - 2, padding + when(gap - 1e6, 0, payload), 0)",
    "closest": "when(packets, min(gap, when(fwd_gaps, fwd_iat_min, gap)), fwd_iat_min)",
    "fwd_fastest": "1e6 * min(sent_bytes, 4 / 3 * longest / max(closest, 1e-6))",
    "bwd_fastest": "1e6 * min(totlen_bwd_pkts, 4 / 3 * bwd_pkt_len_max / max(bwd_iat_min, 1e-6))",
}
_FORMULAS = {
    "flow_duration": "duration",
    "tot_fwd_pkts": "sent",
    "totlen_fwd_pkts": "sent_bytes",
    "flow_byts_s": "(sent_bytes + totlen_bwd_pkts) / (duration / 1e6)",
    "flow_pkts_s": "(were + packets) / (duration / 1e6)",
    "fwd_pkts_s": "ratio(sent, duration / 1e6)",
    "bwd_pkts_s": "ratio(tot_bwd_pkts, duration / 1e6)",
    "fwd_pkt_len_max": "longest",
    "fwd_pkt_len_min": "shortest",
    "fwd_pkt_len_mean": "sent_bytes / sent",
    "fwd_seg_size_avg": "sent_bytes / sent",
    "fwd_pkt_len_std": "sqrt(max(fwd_squares, 0) / max(sent - 1, 1))",
    "pkt_len_max": "max(longest, bwd_pkt_len_max)",
    "pkt_len_min": "when(tot_bwd_pkts, min(shortest, bwd_pkt_len_min), shortest)",
    "pkt_len_mean": "all_bytes / (counted + packets)",
    "pkt_size_avg": "all_bytes / (were + packets)",
    "pkt_len_var": "variance",
    "pkt_len_std": "sqrt(variance)",
    "flow_iat_mean": "duration / (gaps + added)",
    "flow_iat_max": "max(flow_iat_max, gap)",
    "flow_iat_min": "when(gaps, min(flow_iat_min, gap), gap)",
    "flow_iat_std": "sqrt(max(gap_squares, 0) / max(gaps + added - 1, 1))",
    "fwd_iat_tot": "fwd_iat_tot + wait + 1e6 * delay",
    "fwd_iat_mean": "(fwd_iat_tot + wait + 1e6 * delay) / (fwd_gaps + added)",
    "fwd_iat_max": "max(fwd_iat_max, wait + gap)",
    "fwd_iat_min": "when(fwd_gaps, min(fwd_iat_min, fwd_gap_min), fwd_gap_min)",
    "fwd_iat_std": "sqrt(max(fwd_gap_squares, 0) / max(fwd_gaps + added - 1, 1))",
    "fwd_header_len": "fwd_header_len + packets * fwd_seg_size_min",
    "fwd_header_len_1": "fwd_header_len_1 + packets * fwd_seg_size_min",
    "fwd_act_data_pkts": "with_data",
    "total_tcp_flow_time": "total_tcp_flow_time + tcp * 1e6 * delay",
    "idle_max": "when(idles, max(idle_max, gap), idle_max)",
    "idle_min": "when(idles, when(idle_max, min(idle_min, gap), gap), idle_min)",
    "idle_mean": "when(idles, idle_mean + (gap - idle_mean) * (added / (idled + added)), idle_mean)",
    "idle_std": "when(idles, sqrt(max(idle_squares, 0) / max(idled + added - 1, 1)), idle_std)",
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
# Payload in a packet that had none can also cut a backward bulk in two.
_BULKS = {
    f"{way}_{column}": f"when({test}, between(0, {most}), {way}_{column})"
    for way, test, count, size in (
        ("fwd", "bulks", "sent", "sent_bytes"),
        ("bwd", "when(fwd_pkt_len_min, 0, padding * bwd_pkts_b_avg)", "tot_bwd_pkts", "totlen_bwd_pkts"),
    )
    for column, most in (("byts_b_avg", size), ("pkts_b_avg", count), ("blk_rate_avg", f"{way}_fastest"))
}
# The published 2017 and 2018 files count the first packet's length twice, take flags from that packet
# alone and have no bulks. The corrected ones divide their subflow columns by the number of packets.
_EDITIONS = {
    "original": (
        {"twice": "1", "first_counts": "0"},
        {"down_up_ratio": "floor(tot_bwd_pkts / sent)", **{k: _SUBFLOWS[k] for k in list(_SUBFLOWS)[:2]}},
    ),
    "corrected": (
        {"twice": "0", "first_counts": "0"},
        {"down_up_ratio": "tot_bwd_pkts / sent", "ack_flag_cnt": "ack_flag_cnt + tcp * packets", **_BULKS}
        | {key: f"floor({total} / (were + packets))" for key, total in _SUBFLOWS.items()},
    ),
    "unknown": (
        {"twice": "between(0, 1)", "first_counts": "between(0, 1)"},
        {
            "down_up_ratio": "between(floor(tot_bwd_pkts / sent), tot_bwd_pkts / sent)",
            "ack_flag_cnt": "ack_flag_cnt + between(0, tcp * packets)",
            **_BULKS,
        }
        | {key: f"when(delay + padding, between(0, {total}), {key})" for key, total in _SUBFLOWS.items()},
    ),
}
_OTHERWISE = (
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
        "pkt_len_mean": "(totlen_fwd_pkts + totlen_bwd_pkts + twice * between(0, fwd_pkt_len_max)) / counted",
        "pkt_len_std": "between(0, max(fwd_pkt_len_max, bwd_pkt_len_max))",
    }
)


def cicflowmeter(table: Table) -> Rules:
    """The sender appends packets, evenly spread over a delay, and pads the packets that it had sent.

    A cost of 1 buys one second, one packet, and 10 bytes in each packet. New packets have the flow's
    shortest header and no flag but ACK; the flow stays within the meter's 120 s. Every column that
    follows is recomputed. One that the record does not settle is a range, written `between`.
    """
    names = {key: name for name in reversed(table.names) if (key := canonical(name))}
    terms, formulas = _EDITIONS[_edition(table, names)]
    otherwise = _OTHERWISE | ({"pkt_len_std": "sqrt(pkt_len_var)"} if "pkt_len_var" in names else {})
    flow = Fitting("cicflowmeter", table, names, otherwise, _TERMS | terms, actions=list(_ACTIONS))
    return flow.rules(_FORMULAS | formulas, _CONSTRAINTS)


def _edition(table: Table, names: dict[str, str]) -> str:
    """Which of the meter's editions the rows show. Where they show none, the formulas cover all."""
    if not {"subflow_fwd_pkts", "tot_fwd_pkts", "tot_bwd_pkts"} <= names.keys():
        return "unknown"
    silent, original, corrected = np.all([_signs(chunk, names) for chunk in table.chunks()], axis=0)
    return "unknown" if silent else "original" if original else "corrected" if corrected else "unknown"


def _signs(table: Table, names: dict[str, str]) -> tuple[bool, bool, bool]:
    """Whether these rows tell nothing, whether they fit the original meter, and whether the corrected."""

    def column(key: str) -> Floats:
        return to_dense(take_columns(table.X, np.array([table.position[names[key]]])))[:, 0]

    subflow, forward, backward = map(column, ("subflow_fwd_pkts", "tot_fwd_pkts", "tot_bwd_pkts"))
    telling = (forward + backward > 1) & (forward > 0) & ~np.isnan(subflow)
    counts_flags = "ack_flag_cnt" in names and (column("ack_flag_cnt") > 1).any()
    means = [column(key) for key in ("pkt_len_mean", "pkt_size_avg") if key in names]
    once = len(means) == 2 and np.allclose(means[0], means[1], equal_nan=True)
    return (
        not telling.any(),
        bool((subflow == forward)[telling].all() and not counts_flags),
        bool((subflow == (backward == 0))[telling].all() and once),
    )
