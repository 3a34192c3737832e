"""Synthetic packets as capture files, and real flow meters run on those files.

Meters only read the file. softflowd exports its records to a collector on loopback that the test starts.
"""

import os
import shutil
import socket
import struct
import subprocess
import sys
import time
from typing import NamedTuple

import pytest

from redan.data.flows.sensors import bits_of_letters

START = 1_700_000_000
TCP, UDP = 6, 17


class Segment(NamedTuple):
    """One packet of a connection."""

    seconds: float
    forward: bool
    payload: int = 0
    flags: str = "A"


class Connection(NamedTuple):
    packets: list
    source_port: int
    port: int = 999
    proto: int = TCP
    source: str = "192.0.2.1"
    target: str = "192.0.2.2"

    def ip_size(self, packet):
        return packet.payload + (40 if self.proto == TCP else 28)


def write_capture(path, connections):
    frames = []
    for flow in connections:
        ends = [(socket.inet_aton(flow.source), flow.source_port), (socket.inet_aton(flow.target), flow.port)]
        sent = {True: 1000, False: 5000}
        for packet in flow.packets:
            (source, source_port), (target, port) = ends if packet.forward else ends[::-1]
            if flow.proto == TCP:
                numbers = sent[packet.forward], sent[not packet.forward] * ("A" in packet.flags)
                flags = 0x5000 | bits_of_letters(packet.flags)
                header = struct.pack("!HHIIHHI", source_port, port, *numbers, flags, 60_000, 0)
                sent[packet.forward] += packet.payload + bool({"S", "F"} & set(packet.flags))
            else:
                header = struct.pack("!HHHH", source_port, port, 8 + packet.payload, 0)
            ethernet = b"\2\0" + target + b"\2\0" + source + b"\x08\0"
            ip = struct.pack("!BBHHHBBH", 0x45, 0, flow.ip_size(packet), 1, 0, 64, flow.proto, 0)
            frame = ethernet + ip + source + target + header + bytes(packet.payload)
            frames.append((START * 10**6 + round(1e6 * packet.seconds), frame))
    capture = [struct.pack("=IHHiIII", 0xA1B2C3D4, 2, 4, 0, 0, 65535, 1)]
    for microseconds, frame in sorted(frames, key=lambda pair: pair[0]):
        capture += [struct.pack("=IIII", *divmod(microseconds, 10**6), len(frame), len(frame)), frame]
    path.write_bytes(b"".join(capture))
    return path


def program(name):
    return shutil.which(name, path=f"{os.environ['PATH']}{os.pathsep}/usr/sbin") or pytest.skip(
        f"needs {name}"
    )


def output_of(*command):
    environment = os.environ | {"TZ": "UTC"}
    return subprocess.run(command, check=True, capture_output=True, timeout=120, env=environment).stdout


def argus_records(capture):
    records = capture.with_suffix(".argus")
    records.unlink(missing_ok=True)
    # -A and -Z add payload and packet sizes, -S keeps each flow in one record, and -P 0 listens on no port.
    output_of(program("argus"), "-X", "-P", "0", "-A", "-Z", "-J", "-S", "3600", "-r", capture, "-w", records)
    return records


def argus(capture, fields="stime dur proto saddr sport daddr dport state pkts spkts bytes sbytes"):
    options = ["-X", "-n", "-u", "-Z", "b", "-c", ",", "-L0"]
    return output_of(program("ra"), *options, "-r", argus_records(capture), "-s", *fields.split(), "-", "ip")


def nfdump(capture, *options):
    softflowd, nfcapd, folder = program("softflowd"), program("nfcapd"), capture.with_suffix(".netflow")
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    with socket.socket(type=socket.SOCK_DGRAM) as free:
        free.bind(("127.0.0.1", 0))
        port = str(free.getsockname()[1])
    command = [nfcapd, "-b", "127.0.0.1", "-p", port, "-w", folder]
    collector = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    try:
        wait_until(lambda: any(folder.iterdir()))
        # Without `-c none`, softflowd waits on its control socket.
        export = [
            "-n",
            f"127.0.0.1:{port}",
            "-v",
            "10",
            "-A",
            "milli",
            "-d",
            "-c",
            "none",
            "-p",
            folder / "pid",
        ]
        output_of(softflowd, "-r", capture, *export)
        wait_until(lambda: not queued_at(int(port)))
    finally:
        collector.terminate()
        collector.wait(timeout=30)
    return output_of(program("nfdump"), "-r", *folder.glob("nfcapd.2*"), "-o", "csv", *options)


def queued_at(port):
    """Whether datagrams still wait for the collector."""
    with open("/proc/net/udp") as sockets:
        rows = [line.split() for line in sockets]
    return any(row[1].endswith(f":{port:04X}") and not row[4].endswith(":00000000") for row in rows)


def wait_until(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def nfstream(capture, statistics=True):
    pytest.importorskip("nfstream")
    out = capture.with_suffix(".nfstream")
    options = f"statistical_analysis={statistics}, n_meters=1, n_dissections=0"
    code = f"import nfstream, sys; nfstream.NFStreamer(sys.argv[1], {options}).to_csv(sys.argv[2])"
    output_of(sys.executable, "-c", code, capture, out)
    return out.read_bytes()
