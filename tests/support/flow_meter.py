"""Flow meters over synthetic packets, to check the presets against: a small CICFlowMeter, and Argus."""

from dataclasses import dataclass

import numpy as np

from support.captures import UDP, Connection, Segment, argus_records, write_capture


@dataclass(frozen=True)
class Packet:
    time: float
    forward: bool
    size: int
    header: int


def random_packets(rng):
    count = rng.integers(1, 14)
    times = np.cumsum([0, *np.round(10 ** rng.uniform(1, 7, count - 1))])
    return [
        Packet(
            time, k == 0 or rng.random() < 0.6, int(rng.choice([0, rng.integers(900)])), rng.choice([20, 32])
        )
        for k, time in enumerate(times)
    ]


def attacked(packets, delay, count, payload, padding):
    """The packets after the preset's four actions."""
    header, end = min(p.header for p in packets if p.forward), packets[-1].time
    old = [Packet(p.time, p.forward, p.size + padding * p.forward, p.header) for p in packets]
    return old + [Packet(end + 1e6 * delay * (k + 1) / count, True, payload, header) for k in range(count)]


def _statistics(prefix, values):
    values = np.array(values if len(values) else [0.0], float)
    spread = values.std(ddof=1) if len(values) > 1 else 0.0
    found = {"min": values.min(), "max": values.max(), "mean": values.mean(), "std": spread}
    return {f"{prefix}_{name}": value for name, value in found.items()}


def _bulks(packets, forward):
    """Runs of four or more packets with payload one way, with no pause over 1 s and none the other way."""
    runs = [[]]
    for packet in (p for p in packets if p.size):
        if packet.forward != forward or (runs[-1] and packet.time - runs[-1][-1].time > 1e6):
            runs.append([])
        if packet.forward == forward:
            runs[-1].append(packet)
    runs = [run for run in runs if len(run) >= 4]
    if not runs:
        return 0, 0, 0
    size, seconds = sum(p.size for run in runs for p in run), sum(r[-1].time - r[0].time for r in runs) / 1e6
    return size // len(runs), sum(map(len, runs)) // len(runs), size // seconds


def measure(packets, original):
    """One TCP flow's record, as the published 2017 files have it or as the corrected ones do."""
    times, duration, count = np.array([p.time for p in packets]), packets[-1].time, len(packets)
    sizes, gaps = [p.size for p in packets] + [packets[0].size] * original, np.diff(times)
    rate = 1e6 / duration if duration else np.nan
    record = {"protocol": 6, "flow_duration": duration, "total_tcp_flow_time": duration}
    record |= (
        _statistics("pkt_len", sizes) | _statistics("flow_iat", gaps) | _statistics("idle", gaps[gaps > 5e6])
    )
    ends = np.flatnonzero(gaps > 5e6)
    periods = times[ends] - times[np.r_[0, ends + 1][: len(ends)]]
    record |= _statistics("active", periods[periods > 0])
    for way, forward in (("fwd", True), ("bwd", False)):
        own = [p for p in packets if p.forward == forward]
        total, apart = sum(p.size for p in own), np.diff([p.time for p in own])
        record |= _statistics(f"{way}_pkt_len", [p.size for p in own]) | _statistics(f"{way}_iat", apart)
        record |= {
            f"tot_{way}_pkts": len(own),
            f"totlen_{way}_pkts": total,
            f"{way}_iat_tot": apart.sum(),
            f"{way}_header_len": sum(p.header for p in own),
            f"{way}_pkts_s": len(own) * np.nan_to_num(rate),
            f"{way}_seg_size_avg": record[f"{way}_pkt_len_mean"],
            f"subflow_{way}_pkts": len(own) // (1 if original else count),
            f"subflow_{way}_byts": total // (1 if original else count),
        }
        names = (f"{way}_byts_b_avg", f"{way}_pkts_b_avg", f"{way}_blk_rate_avg")
        record |= dict(zip(names, (0, 0, 0) if original else _bulks(packets, forward), strict=True))
    back, ahead = record["tot_bwd_pkts"], record["tot_fwd_pkts"]
    return record | {
        "flow_byts_s": sum(p.size for p in packets) * rate,
        "flow_pkts_s": count * rate,
        "pkt_len_var": record["pkt_len_std"] ** 2,
        "pkt_size_avg": sum(sizes) / count,
        "down_up_ratio": back // ahead if original else back / ahead,
        "ack_flag_cnt": 0 if original else count - 1,
        "fwd_act_data_pkts": sum(p.forward and p.size > 0 for p in packets[1:]),
        "fwd_seg_size_min": min(p.header for p in packets if p.forward),
    }


def argus_file(folder, flows):
    """Meter synthetic UDP flows with the real Argus, from a capture file: nothing is sent.

    Each flow lists its packets as (seconds, whether from the source, bytes of payload).
    """
    connections = [
        Connection([Segment(*packet) for packet in flow], 20_000 + number, 9999, UDP)
        for number, flow in enumerate(flows)
    ]
    return argus_records(write_capture(folder / "flows.pcap", connections))
