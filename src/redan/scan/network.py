"""What a scanner sends its probes into, and what their replies tell it. The simulator sends no packet."""

from enum import IntEnum
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from redan.scan import probes
from redan.scan.probes import PORT_SHARES, SCANNER, TARGET, Port
from redan.scan.records import Records, Service, address
from redan.scan.traffic import START

# The paper's five probes, numbered as in `Probe`, and two things that a knowing scanner also sends.
# CONNECT is a SYN from the system's own stack, which completes the handshake where the port is open.
# COVER is an ordinary visit to a web server that the source has not met before. It probes nothing.
Kind = IntEnum("Kind", "SYN SYN_ACK FIN NULL XMAS CONNECT COVER", start=0)
KIND_NAMES = ("SYN", "SYN-ACK", "FIN", "NULL", "Xmas", "connect", "cover")
# A target's ports are numbered from 1 to this, or further if the scan is longer.
PORTS = 1024

_CONNECT, _COVER = int(Kind.CONNECT), int(Kind.COVER)
_WEB, _OPTIONS = address("198.18.0.0"), 20
# For each kind: whether silence, and whether a reply, leaves one state possible.
_TELLS = np.array([[1, 1], [1, 0], [0, 1], [0, 1], [0, 1], [1, 1], [0, 0]], bool)


def resolves(kind: Any, records: Records) -> NDArray[np.bool_]:
    """A port is resolved when the outcome of its probe leaves only one of open, closed and filtered.

    So a SYN always resolves its port; FIN, NULL and Xmas only a closed one; SYN-ACK only a filtered one.
    """
    return _TELLS[kind, (records["resp_pkts"] > 0).view(np.uint8)]


def port_states(rng: np.random.Generator, ports: int = PORTS) -> NDArray[np.intp]:
    """A random target: the `Port` of each number from 0 to `ports`."""
    return np.searchsorted(np.cumsum(PORT_SHARES[:-1]), rng.random(ports + 1), "right")


class Network(Protocol):
    """One target host, and a sensor that sees what is sent to it. `Simulator` is one; the lab is another."""

    def reset(self, rng: np.random.Generator) -> None:
        """Begin an episode on a target whose ports are drawn anew, as by `port_states(rng)`."""

    def probe(self, source: int, port: int, kind: int, payload: int, delay: float) -> Records:
        """Wait `delay` seconds, send from the source of this number (from 0), and give the sensor's record.

        The result is an array of one record. The paper's moves use only the kinds of `Probe`.
        """


class Simulator:
    """With several `hosts`, the ports are scattered among them."""

    def __init__(self, ports: int = PORTS, hosts: int = 1) -> None:
        self._ports, self._hosts = max(ports, PORTS), hosts

    def reset(self, rng: np.random.Generator) -> None:
        self.states = port_states(rng, self._ports)
        self._sent, self._microseconds = int(rng.integers(2**15)), 0

    def probe(self, source: Any, port: Any, kind: Any, payload: Any, delay: Any) -> Records:
        """As `Network.probe`. With an array for each argument, it gives the records of as many calls."""
        clock = self._microseconds + np.rint(delay * 1e6).cumsum()
        number = self._sent + np.arange(len(clock))
        self._microseconds, self._sent = clock[-1], self._sent + len(clock)
        ends = {"ts": START + clock / 1e6, "source": SCANNER + source}
        ends["source_port"] = 32_768 + number * 7_919 % 28_232
        state, whole = self.states[port], kind >= _CONNECT
        records = probes.probe(
            kind * (kind < _CONNECT),
            state,
            payload * (kind < _CONNECT),
            port=port,
            target=TARGET + port * 61 % self._hosts,
            **ends,
        )
        if whole is not False and np.any(whole):
            cover = np.broadcast_to(kind == _COVER, len(records))
            records["orig_ip_bytes"] += _OPTIONS * whole
            # The sizes of a visit vary as a browser's do.
            size = 2.0 ** (number * 5 % 7 - 3)
            visits = probes.connection(
                port=np.where(cover, 443, port),
                target=np.where(cover, _WEB + number, records["target"]),
                service=cover * int(Service.SSL),
                sent=np.where(cover, np.round(700 * size), payload),
                received=cover * np.round(6_000 * size),
                duration=np.where(cover, 0.6 * size, 0.002),
                **ends,
            )
            done = cover | (whole & (state == Port.OPEN))
            records[done] = visits[done]
        return records
