"""The network that a scanner probes, as an interface and as a simulator that sends no packet."""

from enum import IntEnum
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from redan.core.arrays import Bools
from redan.scan import probes
from redan.scan.probes import PORT_SHARES, SCANNER, TARGET, Port
from redan.scan.records import OneOrEach, Records, Service, address
from redan.scan.traffic import START

# The five probes of the paper "Adversarial RL for Port-Scan Evasion", numbered as in `Probe`,
# and two things that a knowing scanner also sends.
# CONNECT is a SYN from the system's own stack, which completes the handshake where the port is open.
# COVER is an ordinary visit to a web server that the source has not met before. It probes nothing.
SendKind = IntEnum("SendKind", "SYN SYN_ACK FIN NULL XMAS CONNECT COVER", start=0)
KIND_NAMES = ("SYN", "SYN-ACK", "FIN", "NULL", "Xmas", "connect", "cover")
# A target's ports are numbered from 1 to this, or further if the scan is longer.
PORTS = 1024
# Linux's range of source ports.
FIRST_EPHEMERAL_PORT = 32_768
EPHEMERAL_PORTS = 28_232

_CONNECT, _COVER = int(SendKind.CONNECT), int(SendKind.COVER)
_FIRST_WEB_SERVER = address("198.18.0.0")
# The bytes of TCP options in a SYN from the system's own stack.
_SYN_OPTIONS = 20
# For each kind: whether silence, and whether a reply, leaves one state of the port possible.
_RESOLVES = np.array([[1, 1], [1, 0], [0, 1], [0, 1], [0, 1], [1, 1], [0, 0]], bool)


def resolves(kind: int, records: Records) -> Bools:
    """Whether each of `records`, of probes of this `kind`, leaves only one of open, closed and filtered.

    So a SYN always resolves its port; FIN, NULL and Xmas only a closed one; SYN-ACK only a filtered one.
    """
    return _RESOLVES[kind, (records["resp_pkts"] > 0).view(np.uint8)]


def port_states(rng: np.random.Generator, ports: int = PORTS) -> NDArray[np.intp]:
    """A random target: the `Port` of each number from 0 to `ports`."""
    return np.searchsorted(np.cumsum(PORT_SHARES[:-1]), rng.random(ports + 1), "right")


class Network(Protocol):
    """One target host, and a sensor that sees what is sent to it. `Simulator` is one; the lab is another."""

    def reset(self, rng: np.random.Generator) -> None:
        """Begin an episode on a target whose ports are drawn anew, as by `port_states(rng)`."""

    def probe(self, source: int, port: int, kind: int, payload: int, delay: float) -> Records:
        """Wait, send one probe, and give the sensor's record of it as an array of one.

        `source` numbers the scanner's addresses from 0, `payload` is in bytes, and `delay` in seconds.
        `kind` is a `SendKind`. The paper's moves use only those that are also a `Probe`.
        """


class Simulator:
    """A `Network` in which nothing is sent. With several `hosts`, the ports are scattered among them."""

    def __init__(self, ports: int = PORTS, hosts: int = 1) -> None:
        self._ports = max(ports, PORTS)
        self._hosts = hosts

    def reset(self, rng: np.random.Generator) -> None:
        """As `Network.reset`."""
        self.states = port_states(rng, self._ports)
        self._sent = int(rng.integers(2**15))
        self._microseconds = 0

    def probe(
        self, source: OneOrEach, port: OneOrEach, kind: OneOrEach, payload: OneOrEach, delay: OneOrEach
    ) -> Records:
        """As `Network.probe`. With an array for each argument, it gives the records of as many calls."""
        clock = self._microseconds + np.rint(delay * 1e6).cumsum()
        serial = self._sent + np.arange(len(clock))
        self._microseconds = clock[-1]
        self._sent += len(clock)
        # Multiplying by a prime scatters consecutive numbers over the source ports, hosts and sizes.
        origin = {
            "ts": START + clock / 1e6,
            "source": SCANNER + source,
            "source_port": FIRST_EPHEMERAL_PORT + serial * 7_919 % EPHEMERAL_PORTS,
        }
        state = self.states[port]
        # What the system's stack sends starts as an empty SYN, which is kind 0.
        is_crafted = kind < _CONNECT
        target = TARGET + port * 61 % self._hosts
        records = probes.probe(
            kind * is_crafted, state, payload * is_crafted, port=port, target=target, **origin
        )
        if is_crafted is True or np.all(is_crafted):
            return records

        from_stack = np.logical_not(is_crafted)
        is_cover = np.broadcast_to(kind == _COVER, len(records))
        records["orig_ip_bytes"] += _SYN_OPTIONS * from_stack
        # The sizes of a visit vary as a browser's do, from an eighth of the usual to eight times.
        size = 2.0 ** (serial * 5 % 7 - 3)
        connections = probes.connection(
            port=np.where(is_cover, 443, port),
            target=np.where(is_cover, _FIRST_WEB_SERVER + serial, target),
            service=np.where(is_cover, int(Service.SSL), int(Service.NONE)),
            sent=np.where(is_cover, np.round(700 * size), payload),
            received=np.where(is_cover, np.round(6_000 * size), 0),
            duration=np.where(is_cover, 0.6 * size, 0.002),
            **origin,
        )
        completes = is_cover | (from_stack & (state == Port.OPEN))
        records[completes] = connections[completes]
        return records
