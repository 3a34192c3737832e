"""Simulated traffic: a small office with the habits that trip scan detectors, and plain scans of it.

All of it is synthetic. The rates and sizes are meant to be plausible, and are fitted to no real network.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from redan.core.arrays import Floats, Ints
from redan.scan.probes import PORT_SHARES, Port, Probe, connection, probe
from redan.scan.records import (
    BENIGN,
    SCAN,
    ConnState,
    OneOrEach,
    Proto,
    Records,
    Service,
    address,
    history_bits,
    in_order,
)

START = 1_767_225_600.0  # 2026-01-01, midnight UTC
HOSTS = 40
_SERVERS = address("10.0.0.10") + np.arange(16)
_NAME_SERVER = _SERVERS[1]
_FIRST_CLIENT = address("10.0.1.1")
_FIRST_SCANNER = address("240.0.0.1")
_FIRST_SITE = address("198.18.0.0")
_SITES = 60_000
_COMMON_PORTS = np.array([22, 25, 80, 110, 139, 143, 443, 445, 631, 993, 1433, 3306, 3389, 5432, 8080, 9100])
_SERVICES = {22: "SSH", 25: "SMTP", 53: "DNS", 80: "HTTP", 123: "NTP", 443: "SSL", 993: "SSL", 8080: "HTTP"}
# How connections that got going end, and the share of each.
_ENDINGS = {ConnState.SF: 0.8, ConnState.RSTO: 0.12, ConnState.RSTR: 0.05, ConnState.S1: 0.03}
_UDP_HEADERS = 28
# Plain detectors know only scans of ordinary speed: the least and most seconds between probes.
PLAIN_DELAYS = (0.0005, 1.0)
# The styles of plain scans, and the share of each.
STYLES = {"syn": 0.4, "connect": 0.2, "sweep": 0.16, "udp": 0.06, "fin": 0.06, "null": 0.06, "xmas": 0.06}
# The bytes of TCP options in a scanner's SYNs. A connect scan goes through the system's own stack.
_SYN_OPTIONS = {"connect": 20, "syn": 4, "sweep": 4}


def benign_records(hours: float = 24, hosts: int = HOSTS, seed: int = 0, start: float = START) -> Records:
    """The office's records, in order of time. The first host is a monitoring poller; one in ten is busy."""
    parts: list[Records] = []
    for number in range(hosts):
        rng = np.random.default_rng([seed, number])
        syn_options = int(rng.choice([0, 4, 12, 20, 20]))
        host = _SimulatedHost(rng, _FIRST_CLIENT + number, start=start, hours=hours, syn_options=syn_options)
        parts += host.poller() if number == 0 else host.client(busy=number % 10 == 1)
    records = in_order(*parts)
    records["label"] = BENIGN
    return records[records["ts"] < start + 3600 * hours]


def scan(
    style: str,
    ports: int = 1000,
    delay: float = 0.01,
    *,
    seed: int = 0,
    start: float = START,
    source: int = _FIRST_SCANNER,
    target: int = int(_SERVERS[0]),
) -> Records:
    """The records of one plain scan.

    Args:
        style: One of `STYLES`.
        ports: The number of probes. A sweep tries one port on as many hosts, from `target` on.
        delay: The mean seconds between probes.
        seed: One seed gives one result.
        start: When it begins, in seconds since 1970.
        source: The scanner's address, from `records.address`.
        target: The address that it scans.
    """
    rng = np.random.default_rng(seed)
    host = _SimulatedHost(rng, source, start=start, hours=0, syn_options=_SYN_OPTIONS.get(style, 0))
    ts = start + np.cumsum(delay * rng.uniform(0.5, 1.5, ports))
    numbers = 1 + rng.permutation(max(ports, rng.choice([1024, 10_000, 65_535])))[:ports]
    # Each target has its own shares of open, closed and filtered ports.
    states = rng.choice(len(Port), ports, p=rng.dirichlet(3 * np.array(PORT_SHARES) + [0, 0.1, 0.3]))
    if style == "sweep":
        records = host.attempts(ts, target + np.arange(ports), rng.choice(_COMMON_PORTS), states)
    elif style == "udp":
        records = host.datagrams(ts, target, numbers, answered=states == Port.OPEN)
    else:
        records = host.attempts(ts, target, numbers, states, Probe.__members__.get(style.upper(), Probe.SYN))
    if style != "connect" and rng.random() < 0.7:
        # Most scanners that craft their own packets keep one source port.
        records["source_port"] = records["source_port"][:1]
    records["ts"] = np.round(records["ts"], 6)
    records["label"] = SCAN
    return records


def plain_scans(count: int, hours: float = 24, seed: int = 0, start: float = START) -> Records:
    """`count` scans of random style, size and speed, spread over the `hours`, each from its own source."""
    rng = np.random.default_rng([seed, 2**20])
    scans = (
        scan(
            style=str(rng.choice(list(STYLES), p=list(STYLES.values()))),
            ports=int(np.exp(rng.uniform(np.log(30), np.log(400)))),
            delay=float(np.exp(rng.uniform(*np.log(PLAIN_DELAYS)))),
            seed=int(rng.integers(2**31)),
            start=start + 3600 * hours * (number + rng.random()) / count,
            source=_FIRST_SCANNER + number,
            target=int(rng.choice(_SERVERS)),
        )
        for number in range(count)
    )
    return in_order(*scans)


@dataclass(frozen=True)
class _SimulatedHost:
    """One source of traffic."""

    rng: np.random.Generator
    source: int
    start: float
    hours: float
    # The bytes of TCP options in its SYNs.
    syn_options: int

    def client(self, busy: bool) -> Iterator[Records]:
        """The traffic of a workstation."""
        rng = self.rng
        # A web page: a look-up and a connection for each of several sites, a few of which are dead.
        ts = self._bursts(self._arrivals(per_hour=12 if busy else 3), mean_size=40 if busy else 8, gap=0.15)
        sites = rng.zipf(1.15, len(ts)) % _SITES
        yield self.datagrams(ts - 0.02, _NAME_SERVER, 53, answered=rng.random(len(ts)) > 0.01)
        yield self._visits(ts, _FIRST_SITE + sites, np.where(sites % 5, 443, 80), failing=sites % 29 == 28)
        # The time service, and the office's own servers.
        yield self.datagrams(self._every(1024), _NAME_SERVER, 123, answered=True)
        ts = self._arrivals(per_hour=4)
        yield self._visits(
            ts, rng.choice(_SERVERS, len(ts)), rng.choice(_COMMON_PORTS[::3], len(ts)), failing=0.05
        )
        # Retries of a service that is down.
        for first in self._arrivals(per_hour=0.15):
            ts = first + np.arange(rng.integers(2, 30)) * np.exp(rng.uniform(-1, 3.5))
            yield self.attempts(
                ts, rng.choice(_SERVERS), rng.choice(_COMMON_PORTS), self._closed_or_filtered()
            )
        # A program that tries its fall-back ports in turn.
        for first in self._arrivals(per_hour=0.05):
            ports = rng.choice(_COMMON_PORTS, rng.integers(2, 5), replace=False)
            ts = first + np.arange(len(ports)) * rng.exponential(1)
            yield self.attempts(ts, _FIRST_SITE + rng.integers(_SITES), ports, self._closed_or_filtered())
        # The stray end of a connection that the sensor had forgotten.
        ts = self._arrivals(per_hour=0.3)
        kinds = rng.choice([Probe.FIN, Probe.NULL], len(ts))
        yield self.attempts(
            ts, _FIRST_SITE + rng.integers(200, size=len(ts)), 443, self._closed_or_filtered(), kinds
        )
        if busy:
            # Peers on ports of their own, many of them gone.
            ts = self._bursts(self._arrivals(per_hour=0.5), mean_size=12, gap=0.5)
            peers = rng.integers(_SITES, size=len(ts))
            yield self._visits(ts, _FIRST_SITE + peers, 1024 + peers, failing=0.25)

    def poller(self) -> Iterator[Records]:
        """Every five minutes, five ports of each server. One server is down for an hour in every six."""
        rounds = self._every(300)
        unreliable_server = self.rng.choice(_SERVERS)
        for position, server in enumerate(_SERVERS):
            for turn, port in enumerate(self.rng.choice(_COMMON_PORTS, 5, replace=False)):
                ts = rounds + 0.4 * position + 0.05 * turn + self.rng.uniform(0, 0.02, len(rounds))
                in_outage = (server == unreliable_server) & ((ts - self.start) // 3600 % 6 == 2)
                always_down = self.rng.random() < 0.08
                size = 0 if position % 2 else 100
                yield self._visits(ts, server, port, failing=in_outage | always_down, size=size)

    def attempts(
        self,
        ts: Floats,
        target: OneOrEach,
        port: OneOrEach,
        port_state: OneOrEach,
        kind: OneOrEach = Probe.SYN,
    ) -> Records:
        """TCP packets of a kind of `Probe` that start no whole connection."""
        rtt = np.exp(self.rng.uniform(-9, -2)) * self.rng.uniform(0.7, 1.4, len(ts))
        records = probe(
            kind, port_state, ts=ts.round(6), rtt=rtt.round(6), **self._endpoints(ts, target, port)
        )
        records["orig_ip_bytes"] += np.where(kind == Probe.SYN, self.syn_options, 0)
        if self.rng.random() < 0.5:
            # The system sends a SYN that gets no answer three times, over three seconds.
            repeated = records["state"] == ConnState.S0
            records["duration"][repeated] = 3
            records["orig_pkts"][repeated] = 3
            records["orig_ip_bytes"][repeated] *= 3
        return records

    def datagrams(self, ts: Floats, target: OneOrEach, port: OneOrEach, answered: OneOrEach) -> Records:
        """UDP requests of one packet, each with a reply of one packet where it is `answered`."""
        records = connection(ts=ts.round(6), **self._endpoints(ts, target, port))
        sent = self.rng.integers(20, 70, len(ts))
        received = self.rng.integers(48, 300, len(ts))
        records["proto"] = Proto.UDP
        records["state"] = np.where(answered, ConnState.SF, ConnState.S0)
        records["history"] = np.where(answered, history_bits("Dd"), history_bits("D"))
        records["orig_pkts"] = 1
        records["orig_ip_bytes"] = sent + _UDP_HEADERS
        # With no reply no time elapses, and Zeek then leaves the payload's size unset.
        for field, value in (
            ("duration", self.rng.exponential(0.02, len(ts)).round(6)),
            ("orig_bytes", sent),
            ("resp_bytes", received),
            ("resp_pkts", 1),
            ("resp_ip_bytes", received + _UDP_HEADERS),
        ):
            records[field] = np.where(answered, value, 0)
        self._name_services(records)
        return records

    def _visits(
        self, ts: Floats, target: OneOrEach, port: OneOrEach, failing: OneOrEach, size: int = 700
    ) -> Records:
        """TCP connections with requests of about `size` bytes. Each fails with the probability `failing`."""
        rng = self.rng
        count = len(ts)
        fails = rng.random(count) < failing
        records = connection(
            ts=ts.round(6),
            sent=np.round(size * rng.lognormal(0, 1, count)),
            received=np.round(8 * size * rng.lognormal(0, 1.8, count)),
            duration=rng.lognormal(-0.5 if size else -6, 1.8, count).round(6),
            **self._endpoints(ts, target, port),
        )
        records["state"] = rng.choice(list(_ENDINGS), count, p=list(_ENDINGS.values()))
        if size:
            self._name_services(records)
        failed = records[fails]
        port_states = np.where(failed["target"] % 2, Port.FILTERED, Port.CLOSED)
        records[fails] = self.attempts(failed["ts"], failed["target"], failed["port"], port_states)
        return records

    def _name_services(self, records: Records) -> None:
        # Some sensors name no service at all, so a detector must not lean on it. A third of hosts get none.
        if self.source % 3:
            for port, name in _SERVICES.items():
                records["service"][records["port"] == port] = Service[name]

    def _closed_or_filtered(self) -> int:
        return int(self.rng.integers(Port.CLOSED, Port.FILTERED + 1))

    def _endpoints(self, ts: Floats, target: OneOrEach, port: OneOrEach) -> dict[str, OneOrEach]:
        # Linux's ephemeral ports start at 32,768, and those of other systems at 49,152.
        source_ports = self.rng.integers(49_152 if self.source % 2 else 32_768, 61_000, len(ts))
        return {"source": self.source, "target": target, "port": port, "source_port": source_ports}

    def _arrivals(self, per_hour: float) -> Floats:
        """The times of a Poisson process, unsorted."""
        return self.start + self.rng.uniform(0, 3600 * self.hours, self.rng.poisson(per_hour * self.hours))

    def _every(self, seconds: float) -> Floats:
        return self.start + np.arange(self.rng.uniform(0, seconds), 3600 * self.hours, seconds)

    def _bursts(self, starts: Floats, mean_size: float, gap: float) -> Floats:
        """The times of a burst of events after each of `starts`, about `gap` seconds apart."""
        sizes: Ints = self.rng.geometric(1 / mean_size, len(starts))
        return np.repeat(starts, sizes) + self.rng.random(sizes.sum()) * np.repeat(sizes, sizes) * gap
