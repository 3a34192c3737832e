"""Synthetic logs of the sensors that do not install, written as their makers document them."""

import json
from datetime import UTC, datetime
from functools import reduce
from operator import or_

from redan.data.flows.sensors import bits_of_letters
from support.captures import START, TCP, Connection, Segment

VPC_DEFAULT = (
    "version account-id interface-id srcaddr dstaddr srcport dstport protocol packets bytes start end action "
    "log-status"
)
SCANNER = "198.51.100.7"


def probe(at, port, source_port=61_000):
    """A half-open probe. The first ports are closed, and later ones open or filtered."""
    answer = [Segment(at + 0.002, False, 0, "RA")]
    if port == 35:
        answer = [Segment(at + 0.002, False, 0, "SA"), Segment(at + 0.004, True, 0, "R")]
    return Connection([Segment(at, True, 0, "S"), *answer * (port < 38)], source_port, port, source=SCANNER)


def visit(at, number):
    steps = [(True, 0, "S"), (False, 0, "SA"), (True, 0, "A"), (True, 200, "PA"), (False, 900, "PA")]
    steps += [(True, 0, "FA"), (False, 0, "FA"), (True, 0, "A")]
    packets = [Segment(at + 0.01 * step, *packet) for step, packet in enumerate(steps)]
    return Connection(packets, 50_000 + number, 443, target=f"203.0.113.{number + 1}")


def side(flow, forward):
    """One side's packets, bytes of IP and TCP flags."""
    own = [packet for packet in flow.packets if packet.forward == forward]
    flags = reduce(or_, (bits_of_letters(packet.flags) for packet in own), 0) if flow.proto == TCP else 0
    return len(own), sum(map(flow.ip_size, own)), flags


def suricata(connections):
    def time(packet):
        return datetime.fromtimestamp(START + packet.seconds, UTC).strftime("%Y-%m-%dT%H:%M:%S.%f+0000")

    events = []
    for number, flow in enumerate(connections):
        first, last = flow.packets[0], flow.packets[-1]
        (sent, sent_bytes, flags), (got, got_bytes, got_flags) = side(flow, True), side(flow, False)
        event = {"timestamp": time(last), "flow_id": 2**50 + number, "event_type": "flow"}
        event |= {"src_ip": flow.source, "src_port": flow.source_port, "dest_ip": flow.target}
        event |= {"dest_port": flow.port, "proto": "TCP" if flow.proto == TCP else "UDP"}
        event["flow"] = {"pkts_toserver": sent, "pkts_toclient": got}
        event["flow"] |= {"bytes_toserver": sent_bytes + 14 * sent, "bytes_toclient": got_bytes + 14 * got}
        event["flow"] |= {
            "start": time(first),
            "end": time(last),
            "age": int(last.seconds) - int(first.seconds),
        }
        if flow.proto == TCP:
            event["tcp"] = {"tcp_flags_ts": f"{flags:02x}", "tcp_flags_tc": f"{got_flags:02x}", "syn": True}
        # An alert repeats its flow's counts.
        events += [event | {"event_type": "alert"}] * (number % 5 == 0) + [event]
    events.insert(1, {"timestamp": events[0]["timestamp"], "event_type": "stats", "stats": {"a": "b" * 9000}})
    return "".join(json.dumps(event, separators=(",", ":")) + "\n" for event in events).encode()


def vpc(connections, fields=VPC_DEFAULT):
    common = {"version": 2, "account-id": "012345678901", "interface-id": "eni-0a1b", "start": START}
    records = [common | {"end": START + 60, "log-status": "NODATA"}]
    for flow in connections:
        ends = [(flow.source, flow.source_port), (flow.target, flow.port)]
        for forward in (False, True):
            packets, size, flags = side(flow, forward)
            (source, source_port), (target, port) = ends if forward else ends[::-1]
            record = {"srcaddr": source, "srcport": source_port, "dstaddr": target, "dstport": port}
            record |= {"protocol": flow.proto, "packets": packets, "bytes": size, "action": "ACCEPT"}
            record |= {"start": START + int(flow.packets[0].seconds), "log-status": "OK"}
            # Only FIN, SYN, RST and the ACK of a SYN-ACK are recorded.
            record["tcp-flags"] = flags & 7 | 16 * (not forward and flags & 2 > 0)
            record["end"] = START + int(flow.packets[-1].seconds)
            records += [common | record] * (packets > 0)
    lines = (" ".join(str(record.get(name, "-")) for name in fields.split()) for record in records)
    return "".join(f"{line}\n" for line in (fields, *lines)).encode()


def two_way(connections, header):
    """A table with these names for both times in ms, the ends, the duration, and each side's counts."""
    lines = [header]
    for flow in connections:
        start, end = flow.packets[0].seconds, flow.packets[-1].seconds
        ends = flow.source, flow.source_port, flow.target, flow.port, flow.proto
        cells = (
            round(1000 * (START + start)),
            round(1000 * (START + end)),
            *ends,
            round(end - start, 6),
            *side(flow, True),
            *side(flow, False),
        )
        lines.append(",".join(map(str, cells)))
    return "".join(f"{line}\n" for line in lines).encode()
