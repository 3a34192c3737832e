"""The lab's two hosts, joined by a veth pair. This file runs as a script, which `live.py` starts.

The main thread is the scanner and a second thread is the target. Each makes its own network namespace
before it opens any socket, and one virtual cable joins the two. The namespaces have no name and no other
link, so nothing can leave them, and the kernel removes them when this process ends. For an ordinary
user, the privileges come from a user namespace.
"""

import base64
import contextlib
import ctypes
import json
import os
import select
import socket
import struct
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

# Addresses reserved for documentation (RFC 5737).
TARGET = "192.0.2.1"
SOURCES = tuple(f"192.0.2.{last}" for last in range(10, 74))

# Linux's constants that the socket module lacks.
CLONE_NEWNET = 0x40000000
ETH_P_ALL = 3
SOL_PACKET = 263
PACKET_STATISTICS = 6
SO_ATTACH_FILTER = 26
SO_TIMESTAMP = 29
SO_RCVBUFFORCE = 33
ETHERTYPE_IPV4 = b"\x08\x00"
TCP_ACK = 0x10
# Version 2.4, with whole Ethernet frames.
PCAP_HEADER = struct.pack("=IHHiIII", 0xA1B2C3D4, 2, 4, 0, 0, 65535, 1)
# A reply crosses the cable in microseconds. After this much silence, none is coming.
SILENCE_SECONDS = 0.02


def isolate(name: str, *commands: str) -> None:
    """Move this thread to a new network namespace, then `configure` that."""
    if ctypes.CDLL(None, use_errno=True).unshare(CLONE_NEWNET):
        raise OSError(f"cannot make the {name}'s network namespace: {os.strerror(ctypes.get_errno())}")
    configure("link set lo up", *commands)


def configure(*commands: str) -> None:
    """Run commands of `ip` in this thread's network namespace."""
    done = subprocess.run(["ip", "-batch", "-"], input="\n".join(commands), text=True, capture_output=True)
    if done.returncode:
        raise OSError(f"ip failed: {done.stderr.strip()}")


def segment(source: str, source_port: int, port: int, flags: int, payload: int) -> bytes:
    """A TCP segment without options, whose payload is zeros."""
    acknowledged = 1 if flags & TCP_ACK else 0
    header = struct.pack("!HHIIBBH", source_port, port, 1_000, acknowledged, 5 << 4, flags, 1024)
    checksummed = (
        socket.inet_aton(source) + socket.inet_aton(TARGET) + struct.pack("!HH", 6, 20 + payload) + header
    )
    # A ones' complement sum of 16-bit words is the remainder modulo 65,535.
    return header + struct.pack("!HH", -int.from_bytes(checksummed) % 0xFFFF, 0) + bytes(payload)


class VirtualHosts:
    """The scanner and the target. Each public method is a request that the lab can make."""

    def __init__(self) -> None:
        # Its one thread is the target: whatever is submitted to it runs in that namespace.
        self._target = ThreadPoolExecutor(1)
        self._target.submit(isolate, "target").result()
        thread = self._target.submit(threading.get_native_id).result()
        addresses = (f"address add {source}/24 dev scanner" for source in SOURCES)
        cable = f"link add scanner type veth peer name target netns {thread}"
        isolate("scanner", cable, *addresses, "link set scanner up")
        self._target.submit(configure, f"address add {TARGET}/24 dev target", "link set target up").result()
        self._listeners: dict[int, socket.socket] = {}
        self._packets = bytearray()
        self._tap = self._target.submit(socket.socket, socket.AF_PACKET, socket.SOCK_RAW).result()
        self._tap.setsockopt(socket.SOL_SOCKET, SO_TIMESTAMP, 1)
        for option in (socket.SO_RCVBUF, SO_RCVBUFFORCE):
            with contextlib.suppress(PermissionError):
                self._tap.setsockopt(socket.SOL_SOCKET, option, 1 << 25)
        # The interface's name is looked up in the namespace that the socket was made in.
        self._tap.bind(("target", ETH_P_ALL))

    def links(self) -> list[list[list[str]]]:
        """Each host's interfaces and routes."""

        def of_this_thread() -> list[list[str]]:
            routes = json.loads(subprocess.check_output(["ip", "-json", "route"]))
            return [sorted(name for _, name in socket.if_nameindex()), [route["dst"] for route in routes]]

        return [of_this_thread(), self._target.submit(of_this_thread).result()]

    def set_ports(self, opened: list[int], filtered: list[int]) -> None:
        """Set the target's ports. All others are closed."""
        for listener in self._listeners.values():
            listener.close()
        self._listeners = {
            port: self._target.submit(socket.create_server, (TARGET, port)).result()
            for port in opened + filtered
        }
        # A filter of one instruction, "keep 0 bytes", drops a port's packets before TCP sees them.
        program = ctypes.create_string_buffer(struct.pack("HBBI", 6, 0, 0, 0))
        drop_all = struct.pack("HP", 1, ctypes.addressof(program))
        for port in filtered:
            self._listeners[port].setsockopt(socket.SOL_SOCKET, SO_ATTACH_FILTER, drop_all)

    def probe(self, source: int, source_port: int, port: int, flags: int, payload: int) -> None:
        """Send one crafted TCP segment to the target, from the address numbered `source`."""
        with socket.socket(socket.AF_INET, socket.SOCK_RAW, socket.IPPROTO_TCP) as raw:
            raw.bind((SOURCES[source], 0))
            raw.sendto(segment(SOURCES[source], source_port, port, flags, payload), (TARGET, 0))

    def visit(self, source: int, port: int, sent: int, received: int) -> None:
        """An ordinary client's request to an open port, and the reply."""
        with socket.create_connection((TARGET, port), 5, (SOURCES[source], 0)) as client:
            while True:
                server, peer = self._listeners[port].accept()
                with server:
                    # Earlier scans may have left connections in the queue.
                    if peer == client.getsockname():
                        client.sendall(bytes(sent))
                        server.recv(sent, socket.MSG_WAITALL)
                        server.sendall(bytes(received))
                        client.recv(received, socket.MSG_WAITALL)
                        client.shutdown(socket.SHUT_WR)
                        return

    def nmap(self, source: int, kind: str, timing: int, ports: list[int], seconds: int) -> str:
        """nmap's findings in its grepable format (`-oG`)."""
        command = ["nmap", "--privileged", "-n", "-Pn", f"-s{kind}", f"-T{timing}", "-e", "scanner"]
        command += ["-S", SOURCES[source], "--host-timeout", f"{seconds}s", "-p", ",".join(map(str, ports))]
        with ThreadPoolExecutor(1) as pool:
            running = pool.submit(
                subprocess.run, [*command, "-oG", "-", TARGET], text=True, capture_output=True
            )
            while not running.done():
                self._listen()
        if running.result().returncode:
            raise OSError(f"nmap failed: {running.result().stderr.strip()}")
        return running.result().stdout

    def capture(self) -> str:
        """What the target's interface has seen since the last call, as a pcap file in base 64."""
        self._listen()
        _, dropped = struct.unpack("II", self._tap.getsockopt(SOL_PACKET, PACKET_STATISTICS, 8))
        if dropped:
            raise OSError(f"the capture lost {dropped} packets, since the machine is too busy")
        packets, self._packets = self._packets, bytearray()
        return base64.b64encode(PCAP_HEADER + packets).decode()

    def _listen(self) -> None:
        """Keep the IPv4 packets at the target's interface, as pcap records, until it falls silent."""
        while select.select([self._tap], [], [], SILENCE_SECONDS)[0]:
            frame, ((_, _, stamp),), _, _ = self._tap.recvmsg(65535, 64)
            if frame[12:14] == ETHERTYPE_IPV4:
                self._packets += struct.pack("=IIII", *struct.unpack("ll", stamp), len(frame), len(frame))
                self._packets += frame


def serve() -> None:
    """Answer one JSON request a line, until the other end closes."""

    def leave_with_the_lab() -> None:
        # A closed pipe wakes this even while nmap runs, as when the lab is killed.
        poll = select.poll()
        poll.register(sys.stdin, select.POLLHUP)
        poll.poll()
        os._exit(0)

    threading.Thread(target=leave_with_the_lab, daemon=True).start()
    hosts = None
    for line in sys.stdin:
        name, *arguments = json.loads(line)
        try:
            hosts = hosts or VirtualHosts()
            answer = {"value": getattr(hosts, name)(*arguments)}
        except OSError as error:
            answer = {"error": str(error)}
        print(json.dumps(answer), flush=True)


if __name__ == "__main__":
    serve()
