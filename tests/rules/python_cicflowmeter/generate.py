"""Meter synthetic flows with the Python cicflowmeter, before and after the preset's actions.

Its releases need other versions of NumPy and Python than the tests have, so their output is stored. With a
release on the path, run from the folder `tests`: python -m rules.python_cicflowmeter.generate
"""

import gzip
import tempfile
from importlib.metadata import version
from pathlib import Path

import numpy as np
import polars as pl
from cicflowmeter.flow_session import FlowSession
from scapy.all import rdpcap
from support.captures import TCP, UDP, Connection, Segment, write_capture


def metered(connections, folder):
    FlowSession.output_mode, FlowSession.output = "csv", str(folder / "flows.csv")
    is_recent = hasattr(FlowSession, "flush_flows")
    session = FlowSession(output_mode="csv", output=FlowSession.output) if is_recent else FlowSession()
    for packet in rdpcap(str(write_capture(folder / "flows.pcap", connections))):
        (session.process if is_recent else session.on_packet_received)(packet)
    session.garbage_collect(None)
    del session.output_writer
    return pl.read_csv(folder / "flows.csv", infer_schema_length=None).sort("src_port")


def main():
    rng = np.random.default_rng(0)
    before, after, actions = [], [], []
    for number in range(40):
        times = np.cumsum([0, *10 ** rng.uniform(-4, 0.8, number % 8)]).round(6)
        old = [Segment(at, not at or rng.random() < 0.6, int(rng.choice([0, 300, 90]))) for at in times]
        count = int(rng.integers(5))
        delay = round(10 ** rng.uniform(-3, 0.9), 3) * count
        payload, padding = (int(size) for size in rng.integers(200, size=2) * rng.integers(2, size=2))
        new = [packet._replace(payload=packet.payload + padding * packet.forward) for packet in old]
        new += [Segment(times[-1] + delay * (k + 1) / count, True, payload) for k in range(count)]
        before.append(Connection(old, 20_000 + number, proto=TCP if number % 3 else UDP))
        after.append(before[-1]._replace(packets=new))
        actions.append((float(delay), count, payload * (count > 0), padding))
    with tempfile.TemporaryDirectory() as folder:
        frames = metered(before, Path(folder)), metered(after, Path(folder))
    both = pl.concat(frames, how="vertical_relaxed")
    both = both.hstack(pl.DataFrame(actions * 2, ["delay", "packets", "payload", "padding"], orient="row"))
    text = gzip.compress(both.write_csv().encode(), mtime=0)
    (Path(__file__).parent / f"{version('cicflowmeter')}.csv.gz").write_bytes(text)


if __name__ == "__main__":
    main()
