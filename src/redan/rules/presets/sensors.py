"""The presets for meters that count each side's packets and bytes: a small table for each format."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

import numpy as np

from redan.core.errors import InputError, listing
from redan.data.flows import sensors
from redan.data.flows.sensors import ACK, ETHERNET_HEADER, FLAGS, RST, SIDES, UDP_HEADERS, SensorFormat
from redan.data.table import BaseTable
from redan.rules.presets import conversation as follows
from redan.rules.presets import nprobe
from redan.rules.presets.conversation import GET_PACKETS, SEND_BYTES, Conversation
from redan.rules.presets.flow_rules import (
    SEND_PACKETS,
    FlowRulesBuilder,
    cells_of,
    feature_columns,
    frozen_columns,
    holds,
)
from redan.rules.presets.units import check_units
from redan.rules.schema import Rules

_COUNTS = ("duration", "orig_pkts", "orig_bytes", "resp_pkts", "resp_bytes")
_IDENTITY = ("ts", "uid", "source", "target", "source_port", "port", "proto", "orig_flags", "resp_flags")
# So few rows with packets too small for their headers are taken for faults of the meter.
_FEW_ROWS = 0.01


@dataclass(frozen=True)
class _Format:
    """The columns that a sensor writes beside its counts. A `*` ends a prefix."""

    formulas: Mapping[str, str] = field(default_factory=dict)
    fixed: str = ""
    # Whether its duration is a whole number.
    whole_duration: bool = False


def _nfstream_formulas(scope: str) -> dict[str, str]:
    gaps = {f"{name}_piat_ms": follows.if_retimed(scope) for name in ("min", "mean", "stddev", "max")}
    # The attacker may repeat a SYN, and a closed port its reset.
    added = f"tcp * more_{scope}_pkts"
    flags = {
        f"{flag}_packets": f"own + when(appended, {added if flag == 'ack' else 0}, between(0, {added}))"
        for flag in ("syn", "ack", "psh", "rst")
    }
    seen = f"when(more_duration + more_{scope}_pkts, own + between(0, new_duration), own)"
    sizes = {"min_ps": follows.smallest_size, "mean_ps": follows.mean_size, "max_ps": follows.largest_size}
    formulas = gaps | flags | {name: formula(scope) for name, formula in sizes.items()}
    formulas |= {"stddev_ps": follows.size_deviation(scope), "last_seen_ms": seen}
    if scope == "resp":
        formulas["first_seen_ms"] = "own + between(0, more_duration)"
    if scope != "flow":
        return formulas | {"duration_ms": follows.if_retimed(scope, least="own")}
    totals = {"packets": "new_flow_pkts", "bytes": "new_flow_bytes", "last_seen_ms": "own + more_duration"}
    return formulas | totals | {"mean_piat_ms": "ratio(new_duration, new_flow_pkts - 1)"}


def _unsw_formulas(side: str, end: str) -> dict[str, str]:
    mean = follows.mean_size(side)
    return {
        f"{end}load": follows.argus_load(side),
        **dict.fromkeys(
            (f"{end}mean", f"{end}meansz"), f"between(floor({mean} + 0.499), floor({mean} + 0.5))"
        ),
        **dict.fromkeys(
            (f"{end}inpkt", f"{end}intpkt"), follows.if_retimed(side, "own + 1000 * new_duration")
        ),
        # Its jitter can be many times a flow's duration.
        f"{end}jit": follows.if_retimed(side, "1e9"),
    }


FORMATS = {
    "suricata": _Format(fixed="app_proto flow.state flow.reason flow.alerted tcp.*", whole_duration=True),
    "nfdump": _Format(fixed="fwd stos dtos in out sas das smk dmk dir svln dvln flows"),
    "vpc": _Format(
        {"end": "own + more_duration"}, "version account-id action log-status", whole_duration=True
    ),
    "nfstream": _Format(
        {
            f"{prefix}_{name}": formula
            for scope, prefix in zip(("flow", *SIDES), sensors.NFSTREAM_SCOPES, strict=True)
            for name, formula in _nfstream_formulas(scope).items()
        },
        "expiration_id ip_version vlan_id tunnel_id application_* src2dst_first_seen_ms "
        + " ".join(f"{prefix}_{flag}_packets" for prefix in sensors.NFSTREAM_SCOPES for flag in FLAGS),
        whole_duration=True,
    ),
    "nf-v2": _Format(nprobe.FORMULAS, "L7_PROTO TCP_* ICMP_* DNS_* FTP_* Dataset", whole_duration=True),
    "unsw-nb15": _Format(
        {
            "rate": follows.argus_rate("flow"),
            "Ltime": "own + between(0, more_duration + min(1e6 * more_duration, 1))",
        }
        | _unsw_formulas("orig", "s")
        | _unsw_formulas("resp", "d"),
        "service state sttl dttl sloss dloss swin dwin stcpb dtcpb tcprtt synack ackdat trans_depth "
        "response_body_len res_bdy_len ct_* is_*",
    ),
}


def preset(name: str, table: BaseTable, *, both_ends: bool) -> Rules:
    """The rules for the records of the sensor of this name."""
    forms = [sensor for sensor in sensors.SENSORS if sensor.name == name]
    sensor = max(forms, key=lambda sensor: len(sensor.in_spelling_of(feature_columns(table)).columns))
    return rules_for(sensor, table, both_ends=both_ends)


def rules_for(sensor: SensorFormat, table: BaseTable, *, both_ends: bool) -> Rules:
    """The rules for a sensor's records. The sensor may be a user's mapping."""
    form = FORMATS.get(sensor.name, _Format())
    found = sensor.in_spelling_of(feature_columns(table)).columns
    columns = {key: found[key] for key in _COUNTS if key in found}
    needed = [key for key in _COUNTS if key in sensor.columns]
    if sensor.is_mapping and (absent := [sensor.columns[key] for key in needed if key not in found]):
        raise InputError(f"{table.source} has no feature {listing(absent)}. Correct it in {sensor.name}.")
    check_units(sensor.name, table, {key: name for key, name in columns.items() if key.endswith("bytes")})
    refusal, refused = (
        holds(
            table,
            found.get(f"{side}_flags"),
            lambda text: sensor.flag_bits(text) & ~ACK == RST,
            (RST, RST | ACK),
        )
        for side in SIDES
    )
    if found.keys() >= {"resp_rst", "resp_syn", "resp_psh"}:
        resets, *others = (f"old(`{found[f'resp_{flag}']}`)" for flag in ("rst", "syn", "psh"))
        refused = f"when({' + '.join(others)}, 0, {resets})"
    flow = Conversation(
        sizes=_sizes_shown(sensor, table, columns),
        both_ends=both_ends,
        tcp=holds(table, found.get("proto"), {"tcp", "6"}.__contains__, (6,)),
        refused=refused,
        is_refusal=refusal if sensor.one_way else None,
    )
    keys = (*_COUNTS, *form.formulas)
    builder = FlowRulesBuilder(sensor.name, table, columns, dict.fromkeys(keys, "between(0, 1e12)"))
    builder.terms["tcp"] = flow.tcp or "between(0, 1)"
    if sensor.name == "nf-v2":
        builder.terms |= nprobe.terms(table)
    builder.allow_growth("duration", follows.hold(sensor.time_unit, whole=form.whole_duration))
    builder.allow_growth("orig_pkts", SEND_PACKETS)
    builder.allow_growth("orig_bytes", SEND_BYTES)
    derived = {}
    if "resp_pkts" in sensor.columns:
        builder.allow_growth("resp_pkts", GET_PACKETS)
        derived = flow.allow_replies(builder)
    else:
        flow = replace(flow, both_ends=False)
        builder.terms |= {
            f"{term}resp_{count}": "0" for term in ("", "new_", "more_") for count in ("pkts", "bytes")
        }
    follows.with_totals(builder)
    constraints = flow.constraints()
    if sensor.one_way:
        # softflowd gives a lone packet's record the duration of its whole connection.
        constraints = [text for text in constraints if "more_duration" not in text]
    if "resp_pkts" not in sensor.columns:
        constraints = [text for text in constraints if "more_resp_pkts" not in text]
    fixed = [sensor.columns[key] for key in (*_IDENTITY, "resp_bytes") if key in sensor.columns]
    return builder.build(
        derived=derived | builder.formulas_for(form.formulas),
        constraints=constraints,
        fixed=frozen_columns(table, [*fixed, *form.fixed.split()]),
        needed=needed,
    )


def _sizes_shown(sensor: SensorFormat, table: BaseTable, columns: Mapping[str, str]) -> str:
    """What the bytes include. Rows with small packets show a meter that was set to count fewer headers."""
    if not {"orig_bytes", "orig_pkts"} <= columns.keys():
        return sensor.sizes
    size, packets = cells_of(table.first_chunk(), columns["orig_bytes"], columns["orig_pkts"])
    if np.mean(size < sensors.IP_HEADER * packets) > _FEW_ROWS:
        return "payload"
    is_small = np.mean(size < (UDP_HEADERS + ETHERNET_HEADER) * packets) > _FEW_ROWS
    return "ip" if is_small and sensor.sizes == "frames" else sensor.sizes
