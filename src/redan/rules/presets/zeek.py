"""The preset for Zeek's conn.log, and for TON_IoT, which has its counts under other names."""

import numpy as np

from redan.data.flows.sensors import SIDES, TCP_HEADERS, TON_IOT, UDP_HEADERS
from redan.data.flows.zeek import TIMED_FIELDS
from redan.data.table import BaseTable
from redan.rules.presets.conversation import GET_BYTES, GET_PACKETS, SEND_BYTES, Conversation, with_totals
from redan.rules.presets.flow_rules import (
    HOLD,
    SEND_PACKETS,
    FlowRulesBuilder,
    cells_of,
    feature_columns,
    frozen_columns,
    holds,
    indicators,
    named,
)
from redan.rules.presets.units import check_units
from redan.rules.schema import Action, Rules

_EDITS = {
    "duration": HOLD,
    "orig_pkts": SEND_PACKETS,
    "orig_bytes": SEND_BYTES,
    "resp_pkts": GET_PACKETS,
    "resp_bytes": GET_BYTES,
}
_IS_TCP, _IS_ATTEMPT = {"tcp", "6"}.__contains__, {"s0", "rej"}.__contains__
_FIXED = (
    "ts", "uid", "id.orig_h", "id.orig_p", "id.resp_h", "id.resp_p", "proto", "ip_proto", "service",
    "conn_state", "history", "missed_bytes", "local_orig", "local_resp", "tunnel_parents", "vlan",
    "inner_vlan", "orig_l2_addr", "resp_l2_addr", "community_id",
    "src_port", "dst_port", "dns_*", "ssl_*", "http_*", "weird_*",
)  # fmt: skip


def zeek(table: BaseTable, *, both_ends: bool) -> Rules:
    """The rules for Zeek's connections."""
    features = feature_columns(table)
    fallbacks = {"duration": "between(0, 1e6)"} | dict.fromkeys(TON_IOT, "between(0, 1e12)")
    # Other tables have a `src_bytes` too, but none with TON_IoT's meaning.
    aliases = named(features, TON_IOT) if named(table.columns or features, ["src_ip_bytes"]) else {}
    check_units("zeek", table, aliases)
    columns = aliases | named(features, fallbacks.keys())
    tcp = holds(table, "proto", _IS_TCP)
    refused = holds(table, "conn_state", "rej".__eq__)
    flow = Conversation(sizes="payload", both_ends=both_ends, tcp=tcp, refused=refused)
    terms = {
        "tcp": tcp or "between(0, 1)",
        "header": f"{UDP_HEADERS} + {TCP_HEADERS - UDP_HEADERS} * tcp",
        "handshake_only": f"tcp * ({holds(table, 'conn_state', _IS_ATTEMPT) or 0})",
    }
    builder = FlowRulesBuilder("zeek", table, columns, fallbacks, terms)
    edits = {key: edit for key, edit in _EDITS.items() if both_ends or key != "resp_bytes"}
    derived = {} if both_ends else flow.allow_replies(builder)
    hides_payload = _hides_payload(table, columns)
    if hides_payload or any(columns.get(key) in table.gaps for key in TIMED_FIELDS):
        derived |= _grow_from_unset(builder, edits, hides_payload)
    for key, edit in edits.items():
        if key not in derived:
            builder.allow_growth(key, edit)
    with_totals(builder)
    for side in SIDES:
        derived[f"{side}_ip_bytes"] = f"{side}_ip_bytes + more_{side}_bytes + header * more_{side}_pkts"
    fixed = frozen_columns(table, [*_FIXED, columns.get("resp_bytes", "resp_bytes")])
    return builder.build(derived=derived, constraints=flow.constraints(), fixed=fixed, needed=_EDITS)


def _grow_from_unset(
    builder: FlowRulesBuilder, edits: dict[str, Action], hides_payload: bool
) -> dict[str, str]:
    """Make actions of the edits to duration and payload, and give the formulas of those three columns.

    Zeek logs them only once time has elapsed. A connection that is held open therefore gets numbers for its
    unset cells, and its byte counts then include any payload that it had already sent.
    """
    for key in TIMED_FIELDS:
        if key in edits:
            builder.add_action(f"more_{key}", edits[key])
        # `when` takes its last operand if the test is missing, so this reads an unset cell as 0.
        builder.terms[f"logged_{key}"] = f"when({key}, {key}, 0)"
        builder.terms[f"new_{key}"] = f"logged_{key} + more_{key}"
    formulas = {"duration": "when(more_duration, new_duration, duration)"}
    for side in SIDES:
        key = f"{side}_bytes"
        was_logged = f"logged_duration + logged_{key}"
        value = f"new_{key}"
        if hides_payload:
            beyond_headers = f"max({side}_ip_bytes - header * {side}_pkts, 0)"
            value += f" + when({was_logged} + handshake_only, 0, between(0, {beyond_headers}))"
        formulas[key] = f"when(more_duration + ({was_logged}) * more_{key}, {value}, {key})"
    return formulas


def _hides_payload(table: BaseTable, columns: dict[str, str]) -> bool:
    """Whether a row that may be malicious has payload in its IP bytes that Zeek has not logged as payload."""
    tcp, attempt = indicators(table, "proto", _IS_TCP), indicators(table, "conn_state", _IS_ATTEMPT)
    for side in SIDES:
        keys = ("duration", f"{side}_bytes", f"{side}_ip_bytes", f"{side}_pkts")
        for chunk in table.chunks() if columns.keys() >= set(keys) else ():
            duration, payload, ip_bytes, packets = cells_of(chunk, *(columns[key] for key in keys))
            is_tcp = sum(cells_of(chunk, *tcp), np.zeros(len(chunk))) > 0
            is_attempt = sum(cells_of(chunk, *attempt), np.zeros(len(chunk))) > 0
            hides = ~(duration > 0) & ~(payload > 0) & ~(is_tcp & is_attempt)
            hides &= ip_bytes > np.where(is_tcp, TCP_HEADERS, UDP_HEADERS) * packets
            if (hides if chunk.y is None else hides[chunk.y == 1]).any():
                return True
    return False
