"""The preset for Argus, whose records count the packets of both sides together."""

from redan.core.errors import InputError, listing
from redan.data.flows.argus import IS_REFUSED, IS_TCP
from redan.data.flows.sensors import SIDES
from redan.data.table import BaseTable
from redan.rules.presets import conversation as follows
from redan.rules.presets.conversation import SEND_BYTES, Conversation
from redan.rules.presets.flow_rules import (
    HOLD,
    SEND_PACKETS,
    FlowRulesBuilder,
    feature_columns,
    frozen_columns,
    named,
)
from redan.rules.presets.units import check_units
from redan.rules.schema import Rules

_SPLIT_PACKETS = SEND_PACKETS.model_copy(update={"says": "let the responder send {} of those packet(s)"})
_COUNTS = {"duration": "Dur", "flow_pkts": "TotPkts", "flow_bytes": "TotBytes"}
_COUNTS |= {"orig_bytes": "SrcBytes", "resp_bytes": "DstBytes"}
_SIDE_COUNTS = {"orig_pkts": "SrcPkts", "resp_pkts": "DstPkts"}
_FORMULAS = {
    "BytesPerSec": "new_flow_bytes / new_duration",
    "PktsPerSec": "new_flow_pkts / new_duration",
    "BytesPerPkt": "new_flow_bytes / new_flow_pkts",
    "Rate": "ratio(new_flow_pkts - 1, new_duration)",
    # Statistics of the durations of merged records. A record that is not merged has only its own.
    **dict.fromkeys(("RunTime", "Mean", "Sum", "Min", "Max"), "new_duration"),
}


def _payload(scope: str) -> str:
    """A frame has at least 42 bytes of headers."""
    return follows.part_of(f"max(more_{scope}_bytes - 42 * more_{scope}_pkts, 0)")


# The columns that also depend on which side sends the new packets.
_SIDE_FORMULAS = {"Load": " + ".join(map(follows.argus_load, SIDES)), "TotAppByte": _payload("flow")} | {
    name: formula(side)
    for side, end in zip(SIDES, ("Src", "Dst"), strict=True)
    for name, formula in {
        f"{end}Rate": follows.argus_rate,
        f"{end}Load": follows.argus_load,
        f"{end[0]}AppBytes": _payload,
        f"{end[0]}MeanPktSz": follows.mean_size,
        f"{end[0]}MaxPktSz": follows.largest_size,
        f"{end[0]}MinPktSz": follows.smallest_size,
    }.items()
}
_FIXED = (
    "StartTime", "SrcId", "Rank", "Seq", "Offset", "Trans", "StdDev", "Cause", "Flgs", "Proto", "Dir",
    "State", "Inode", "SrcAddr", "DstAddr", "Sport", "Dport", "SrcMac", "DstMac", "SrcOui", "DstOui", "sTos",
    "dTos", "sDSb", "dDSb", "sCo", "dCo", "sTtl", "dTtl", "sHops", "dHops", "sMpls", "dMpls", "sAS", "dAS",
    "iAS", "sVlan", "dVlan", "sVid", "dVid", "sVpri", "dVpri", "SrcWin", "DstWin", "SrcTCPBase", "DstTCPBase",
    "TcpRtt", "SynAck", "AckDat", "TcpOpt", "Loss", "SrcLoss", "DstLoss", "Retrans", "SrcRetra", "DstRetra",
    "SrcGap", "DstGap",
)  # fmt: skip
# These change with the edits in ways that the record does not bound.
_UNDESCRIBED = (
    "LastTime", "IdleTime", "PCRatio", "pLoss", "pSrcLoss", "pDstLoss", "pRetran", "pSrcRetr", "pDstRetr",
    "sIpId", "dIpId", "NStrok", "sNStrok", "dNStrok", "SIntPkt", "SIntPktAct", "SIntPktIdl", "SIntPktMax",
    "SIntPktMin", "DIntPkt", "DIntPktAct", "DIntPktIdl", "DIntPktMax", "DIntPktMin", "SrcJitter", "SrcJitAct",
    "SrcJitIdl", "DstJitter", "DstJitAct", "DstJitIdl",
)  # fmt: skip


def argus(table: BaseTable, *, both_ends: bool) -> Rules:
    """The rules for Argus's records."""
    check_units("argus", table)
    features = feature_columns(table)
    if undescribed := named(features, _UNDESCRIBED):
        raise InputError(
            f"The argus preset cannot tell how {listing(undescribed.values())} would follow an attacker's "
            "edits. Write the preset out with `redan rules DATA > rules.toml`, give each of those columns a "
            "formula or a range under [derived], and pass the file as --rules."
        )
    columns = named(features, _COUNTS | _SIDE_COUNTS) | named(features, _FORMULAS.keys())
    reads_sides = bool(named(features, [*_SIDE_COUNTS.values(), *_SIDE_FORMULAS]))
    if reads_sides:
        columns = named(table.side_names, _SIDE_COUNTS) | columns
    tcp, refused = (name if name in (*table.side_names, *features) else None for name in (IS_TCP, IS_REFUSED))
    columns |= {name: name for name in (tcp, refused) if name}
    flow = Conversation(sizes="frames", both_ends=both_ends, tcp=tcp, refused=refused)
    builder = FlowRulesBuilder("argus", table, columns, _fallbacks(set(columns)))
    for key, edit in (("duration", HOLD), ("flow_pkts", SEND_PACKETS), ("orig_bytes", SEND_BYTES)):
        builder.allow_growth(key, edit)
    derived = flow.allow_replies(builder) | {f"{side}_pkts": f"new_{side}_pkts" for side in SIDES}
    if {"orig_bytes", "resp_bytes"} <= columns.keys():
        derived["flow_bytes"] = "new_orig_bytes + new_resp_bytes"
    else:
        derived["flow_bytes"] = "flow_bytes + more_flow_bytes"
    total = f"`{columns['flow_bytes']}`" if "flow_bytes" in columns else derived["flow_bytes"]
    builder.terms["new_flow_bytes"] = total
    builder.terms["more_orig_pkts"] = "more_flow_pkts - more_resp_pkts"
    builder.terms |= {f"new_{side}_pkts": f"{side}_pkts + more_{side}_pkts" for side in SIDES}
    follows.with_totals(builder)
    if both_ends:
        constraints = ["42 * more_flow_pkts <= more_flow_bytes", "new_flow_bytes <= 1514 * new_flow_pkts"]
        constraints += [f"more_resp_bytes <= when({refused}, 66 * more_flow_pkts, 1e12)"] if refused else []
    else:
        constraints = ["flow_bytes + more_orig_bytes <= 1514 * (flow_pkts + more_orig_pkts)"]
    if reads_sides or not both_ends:
        builder.add_action("more_resp_pkts", _SPLIT_PACKETS)
        # A controller that was silent may start to answer.
        constraints += [
            "more_resp_pkts <= more_flow_pkts",
            *flow.constraints("1" if both_ends else "resp_bytes"),
        ]
    else:
        constraints.append("when(new_duration, 2, 0) <= new_flow_pkts")
    return builder.build(
        derived=derived | builder.formulas_for(_FORMULAS | _SIDE_FORMULAS),
        constraints=constraints,
        fixed=frozen_columns(table, (*_FIXED, IS_TCP, IS_REFUSED)),
        needed=("duration", "flow_pkts", "orig_bytes"),
    )


def _fallbacks(present: set[str]) -> dict[str, str]:
    """What is known of each count, should the table lack it, from the columns that are `present`."""
    fallbacks = {
        "duration": "between(0, 3600)",
        "flow_pkts": "between(1, 1e9)",
        "orig_bytes": "between(0, 1e12)",
        "resp_bytes": "between(0, 1e12)",
        "flow_bytes": "orig_bytes + resp_bytes",
        "orig_pkts": "when(resp_bytes, between(min(orig_bytes, 1), flow_pkts - 1), flow_pkts)",
        "resp_pkts": "when(resp_bytes, between(1, flow_pkts), 0)",
    }
    for key, total, rate in (
        ("duration", "flow_pkts", "PktsPerSec"),
        ("duration", "flow_bytes", "BytesPerSec"),
        ("flow_pkts", "flow_bytes", "BytesPerPkt"),
    ):
        if {total, rate} <= present:
            fallbacks[key] = f"when({rate}, {total} / {rate}, 0)"
    for key, other in (("orig_pkts", "resp_pkts"), ("resp_pkts", "orig_pkts")):
        if other in present:
            fallbacks[key] = f"flow_pkts - {other}"
    if {"orig_pkts", "resp_pkts"} <= present:
        fallbacks["flow_pkts"] = "orig_pkts + resp_pkts"
    return fallbacks
