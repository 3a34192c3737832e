"""The presets for Argus and Zeek: how each column of a record follows when a flow is prolonged and padded."""

from collections.abc import Iterable, Sequence

import numpy as np

from redan.core.errors import InputError, listing
from redan.data import roles
from redan.data.flows.zeek import TIMED_FIELDS
from redan.data.table import BaseTable, indicator
from redan.rules.presets.flow_rules import HOLD, SEND_PACKETS, FlowRulesBuilder, cells_of, feature_columns
from redan.rules.presets.units import check_units
from redan.rules.schema import Action, Rules

_SEND_BYTES = Action(name="bytes", price=0.01, integer=True, says="send {} more byte(s)")
_GET_BYTES = _SEND_BYTES.model_copy(update={"says": "get {} more byte(s) back"})
_GET_PACKETS = SEND_PACKETS.model_copy(update={"says": "get {} more packet(s) back"})
# Argus's preset grows the packets of both sides as one count. This says how many of them the responder sends.
_SPLIT_PACKETS = SEND_PACKETS.model_copy(update={"says": "let the responder send {} of those packet(s)"})

_ARGUS_EDITS = {"Dur": HOLD, "TotPkts": SEND_PACKETS, "SrcBytes": _SEND_BYTES, "DstBytes": _GET_BYTES}
_ARGUS_SIDES = ("Src", "Dst")
# The columns of `ra` that follow from the totals. Its rates leave out one packet, since n packets span n - 1
# gaps.
_ARGUS_FORMULAS = {
    "BytesPerSec": "new_TotBytes / new_Dur",
    "PktsPerSec": "new_TotPkts / new_Dur",
    "BytesPerPkt": "new_TotBytes / new_TotPkts",
    "Rate": "ratio(new_TotPkts - 1, new_Dur)",
    # Statistics of the durations of merged records. A record that is not merged has only its own.
    **dict.fromkeys(("RunTime", "Mean", "Sum", "Min", "Max"), "new_Dur"),
}


def _argus_side_formulas(side: str) -> dict[str, str]:
    """The formulas for the columns of one side, "Src" or "Dst". A frame has at least 42 bytes of headers."""
    added, packets = f"more_{side}Bytes", f"new_{side}Pkts"
    payload = f"{side[0]}AppBytes"
    mean, largest, smallest = (f"{side[0].lower()}{name}PktSz" for name in ("Mean", "Max", "Min"))
    # A side that sent nothing has no largest or smallest packet, which `when(x, x, 0)` reads as 0.
    return {
        f"{side}Pkts": packets,
        f"{side}Rate": f"ratio(max({packets} - 1, 0), new_Dur)",
        f"{side}Load": f"ratio({side}_bits, new_Dur)",
        mean: f"ratio(new_{side}Bytes, {packets})",
        payload: f"{payload} + between(0, max({added} - 42 * more_{side}Pkts, 0))",
        largest: f"when({added}, when({largest}, {largest}, 0) + between(0, {added}), {largest})",
        smallest: f"when({added}, between(0, when({smallest}, {smallest}, 0) + {added}), {smallest})",
    }


# The columns that also depend on which side sends the new packets.
_ARGUS_SIDE_FORMULAS = {
    "Load": "ratio(Src_bits + Dst_bits, new_Dur)",
    "TotAppByte": "TotAppByte + between(0, max(more_SrcBytes + more_DstBytes - 42 * more_TotPkts, 0))",
    **_argus_side_formulas("Src"),
    **_argus_side_formulas("Dst"),
}
_ARGUS_FIXED = (
    "StartTime", "SrcId", "Rank", "Seq", "Offset", "Trans", "StdDev", "Cause", "Flgs", "Proto", "Dir",
    "State", "Inode", "SrcAddr", "DstAddr", "Sport", "Dport", "SrcMac", "DstMac", "SrcOui", "DstOui", "sTos",
    "dTos", "sDSb", "dDSb", "sCo", "dCo", "sTtl", "dTtl", "sHops", "dHops", "sMpls", "dMpls", "sAS", "dAS",
    "iAS", "sVlan", "dVlan", "sVid", "dVid", "sVpri", "dVpri", "SrcWin", "DstWin", "SrcTCPBase", "DstTCPBase",
    "TcpRtt", "SynAck", "AckDat", "TcpOpt", "Loss", "SrcLoss", "DstLoss", "Retrans", "SrcRetra", "DstRetra",
    "SrcGap", "DstGap",
)  # fmt: skip
# These change with the edits in ways that the record does not bound.
_ARGUS_UNDESCRIBED = (
    "LastTime", "IdleTime", "PCRatio", "pLoss", "pSrcLoss", "pDstLoss", "pRetran", "pSrcRetr", "pDstRetr",
    "sIpId", "dIpId", "NStrok", "sNStrok", "dNStrok", "SIntPkt", "SIntPktAct", "SIntPktIdl", "SIntPktMax",
    "SIntPktMin", "DIntPkt", "DIntPktAct", "DIntPktIdl", "DIntPktMax", "DIntPktMin", "SrcJitter", "SrcJitAct",
    "SrcJitIdl", "DstJitter", "DstJitAct", "DstJitIdl",
)  # fmt: skip

_ZEEK_EDITS = {
    "duration": HOLD,
    "orig_pkts": SEND_PACKETS,
    "orig_bytes": _SEND_BYTES,
    "resp_pkts": _GET_PACKETS,
    "resp_bytes": _GET_BYTES,
}
_ZEEK_SIDES = ("orig", "resp")
_ZEEK_FIXED = (
    "ts", "uid", "id.orig_h", "id.orig_p", "id.resp_h", "id.resp_p", "proto", "ip_proto", "service",
    "conn_state", "history", "missed_bytes", "local_orig", "local_resp", "tunnel_parents", "vlan",
    "inner_vlan", "orig_l2_addr", "resp_l2_addr", "community_id",
)  # fmt: skip
# The bytes of IPv4 and transport headers in a packet with no options.
_UDP_HEADER, _TCP_HEADER = 28, 40


def _named(columns: Iterable[str], keys: Iterable[str]) -> dict[str, str]:
    """The column for each key that has one. Case and punctuation do not count."""
    by_key = {roles.key(name): name for name in columns}
    return {key: by_key[roles.key(key)] for key in keys if roles.key(key) in by_key}


def _frozen(table: BaseTable, keys: Sequence[str]) -> list[str]:
    """The columns of these keys, and their 0/1 columns from `pandas.get_dummies`, such as `proto_tcp`."""
    features, prefixes = feature_columns(table), tuple(f"{key.lower()}_" for key in keys)
    dummies = [name for name in features if name.lower().startswith(prefixes) and name in table.position]
    return [
        *_named(features, keys).values(),
        *(name for name in dummies if table.zero_one[table.position[name]]),
    ]


def argus(table: BaseTable) -> Rules:
    """A bot and its controller hold a flow open, add packets and add bytes each way. Nothing shrinks.

    A cost of 1 buys one second, one packet and 100 bytes each way. Every added packet carries at least
    42 bytes of headers, packets average at most 1,514 bytes, and a flow that lasts has two packets.
    Addresses, ports, the protocol, the state and the other header fields are frozen.
    """
    check_units("argus", table)
    features = feature_columns(table)
    if undescribed := _named(features, _ARGUS_UNDESCRIBED):
        raise InputError(
            f"The argus preset cannot tell how {listing(undescribed.values())} would follow an attacker's "
            "edits. Write the preset out with `redan rules DATA > rules.toml`, give each of those columns a "
            "formula or a range under [derived], and pass the file as --rules."
        )
    columns = _named(features, [*_ARGUS_EDITS, "TotBytes", *_ARGUS_FORMULAS, *_ARGUS_SIDE_FORMULAS])
    splits_packets = not columns.keys().isdisjoint(_ARGUS_SIDE_FORMULAS)
    if splits_packets:
        columns = _named(table.side_names, ("SrcPkts", "DstPkts")) | columns
    builder = FlowRulesBuilder("argus", table, columns, _argus_fallbacks(set(columns)))
    for key, edit in _ARGUS_EDITS.items():
        builder.allow_growth(key, edit)
    if {"SrcBytes", "DstBytes"} <= columns.keys():
        total_bytes = "new_SrcBytes + new_DstBytes"
    else:
        total_bytes = "TotBytes + more_SrcBytes + more_DstBytes"
    builder.terms["new_TotBytes"] = f"`{columns['TotBytes']}`" if "TotBytes" in columns else total_bytes
    constraints = [
        "42 * more_TotPkts <= more_SrcBytes + more_DstBytes",
        "new_TotBytes <= 1514 * new_TotPkts",
        "when(new_Dur, 2, 1) <= new_TotPkts",
    ]
    if splits_packets:
        builder.add_action("more_DstPkts", _SPLIT_PACKETS)
        builder.terms["more_SrcPkts"] = "more_TotPkts - more_DstPkts"
        constraints.append("more_DstPkts <= more_TotPkts")
        for side in _ARGUS_SIDES:
            size, count = f"new_{side}Bytes", f"new_{side}Pkts"
            builder.terms[count] = f"{side}Pkts + more_{side}Pkts"
            builder.terms[f"{side}_bits"] = f"8 * ({size} - floor(ratio({size}, {count})))"
            constraints += [f"42 * more_{side}Pkts <= more_{side}Bytes", f"{size} <= 1514 * {count}"]
    return builder.build(
        derived={"TotBytes": total_bytes} | _ARGUS_FORMULAS | _ARGUS_SIDE_FORMULAS,
        constraints=constraints,
        fixed=_frozen(table, _ARGUS_FIXED),
        needed=("Dur", "TotPkts", "SrcBytes"),
    )


def _argus_fallbacks(present: set[str]) -> dict[str, str]:
    """What is known of each count, should the table lack it, from the columns that are `present`."""
    fallbacks = {
        "Dur": "between(0, 3600)",
        "TotPkts": "between(1, 1e9)",
        "SrcBytes": "between(0, 1e12)",
        "DstBytes": "between(0, 1e12)",
        "TotBytes": "SrcBytes + DstBytes",
        "SrcPkts": "when(DstBytes, between(min(SrcBytes, 1), TotPkts - 1), TotPkts)",
        "DstPkts": "when(DstBytes, between(1, TotPkts), 0)",
    }
    for key, total, rate in (
        ("Dur", "TotPkts", "PktsPerSec"),
        ("Dur", "TotBytes", "BytesPerSec"),
        ("TotPkts", "TotBytes", "BytesPerPkt"),
    ):
        if {total, rate} <= present:
            fallbacks[key] = f"when({rate}, {total} / {rate}, 0)"
    for key, other in (("SrcPkts", "DstPkts"), ("DstPkts", "SrcPkts")):
        if other in present:
            fallbacks[key] = f"TotPkts - {other}"
    if {"SrcPkts", "DstPkts"} <= present:
        fallbacks["TotPkts"] = "SrcPkts + DstPkts"
    return fallbacks


def zeek(table: BaseTable) -> Rules:
    """The originator holds a connection open and adds packets and payload; so does a responder that answered.

    A cost of 1 buys one second, and one packet and 100 bytes each way. Added packets have plain IPv4
    headers, payload averages at most 1,460 bytes a packet, and a connection that lasts has two packets.
    Addresses, ports, the protocol, the service, the state, the history and missed_bytes are frozen.
    """
    check_units("zeek", table)
    features = feature_columns(table)
    tcp = _indicators(table, "proto", {"tcp", "6"})
    attempt = _indicators(table, "conn_state", {"s0", "rej"})
    fallbacks = {"duration": "between(0, 1e6)"}
    for side in _ZEEK_SIDES:
        fallbacks |= {f"{side}_{count}": "between(0, 1e12)" for count in ("pkts", "bytes", "ip_bytes")}
    columns = _named(features, fallbacks)
    terms = {
        "tcp": _sum_of(tcp) if "proto" in table.categories else "between(0, 1)",
        "header": f"{_UDP_HEADER} + {_TCP_HEADER - _UDP_HEADER} * tcp",
        "handshake_only": f"tcp * ({_sum_of(attempt)})",
    }
    builder = FlowRulesBuilder("zeek", table, columns, fallbacks, terms)
    derived: dict[str, str] = {}
    hides_payload = _hides_payload(table, columns, tcp, attempt)
    has_unset = any(columns.get(key) in table.gaps for key in TIMED_FIELDS)
    if has_unset or hides_payload:
        derived |= _grow_from_unset(builder, hides_payload)
    for key, edit in _ZEEK_EDITS.items():
        if key not in derived:
            builder.allow_growth(key, edit)
    constraints = [
        "when(new_duration, 2, 0) <= new_orig_pkts + new_resp_pkts",
        "more_resp_pkts <= 1e9 * resp_pkts",
    ]
    for side in _ZEEK_SIDES:
        derived[f"{side}_ip_bytes"] = f"{side}_ip_bytes + more_{side}_bytes + header * more_{side}_pkts"
        constraints.append(f"new_{side}_bytes <= 1460 * new_{side}_pkts")
    fixed = _frozen(table, _ZEEK_FIXED)
    return builder.build(derived=derived, constraints=constraints, fixed=fixed, needed=_ZEEK_EDITS)


def _grow_from_unset(builder: FlowRulesBuilder, hides_payload: bool) -> dict[str, str]:
    """Make actions of the edits to duration and payload, and give the formulas of those three columns.

    Zeek logs them only once time has elapsed. A connection that is held open therefore gets numbers for its
    unset cells, and its byte counts then include any payload that it had already sent.
    """
    for key in TIMED_FIELDS:
        builder.add_action(f"more_{key}", _ZEEK_EDITS[key])
        # `when` takes its last operand if the test is missing, so this reads an unset cell as 0.
        builder.terms[f"logged_{key}"] = f"when({key}, {key}, 0)"
        builder.terms[f"new_{key}"] = f"logged_{key} + more_{key}"
    formulas = {"duration": "when(more_duration, new_duration, duration)"}
    for side in _ZEEK_SIDES:
        key = f"{side}_bytes"
        was_logged = f"logged_duration + logged_{key}"
        value = f"new_{key}"
        if hides_payload:
            beyond_headers = f"max({side}_ip_bytes - header * {side}_pkts, 0)"
            value += f" + when({was_logged} + handshake_only, 0, between(0, {beyond_headers}))"
        formulas[key] = f"when(more_duration + ({was_logged}) * more_{key}, {value}, {key})"
    return formulas


def _hides_payload(table: BaseTable, columns: dict[str, str], tcp: list[str], attempt: list[str]) -> bool:
    """Whether a row that may be malicious has payload in its IP bytes that Zeek has not logged as payload."""
    for side in _ZEEK_SIDES:
        keys = ("duration", f"{side}_bytes", f"{side}_ip_bytes", f"{side}_pkts")
        for chunk in table.chunks() if columns.keys() >= set(keys) else ():
            duration, payload, ip_bytes, packets = cells_of(chunk, *(columns[key] for key in keys))
            is_tcp = sum(cells_of(chunk, *tcp), np.zeros(len(chunk))) > 0
            is_attempt = sum(cells_of(chunk, *attempt), np.zeros(len(chunk))) > 0
            hides = ~(duration > 0) & ~(payload > 0) & ~(is_tcp & is_attempt)
            hides &= ip_bytes > np.where(is_tcp, _TCP_HEADER, _UDP_HEADER) * packets
            if (hides if chunk.y is None else hides[chunk.y == 1]).any():
                return True
    return False


def _indicators(table: BaseTable, column: str, values: set[str]) -> list[str]:
    """The features which say that a text column holds one of these values, in any case."""
    known = table.categories.get(column, ())
    return [indicator(column, value) for value in known if value.strip().lower() in values]


def _sum_of(features: list[str]) -> str:
    return " + ".join(f"old(`{name}`)" for name in features) or "0"
