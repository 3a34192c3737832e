"""Simulated traffic: a small office with the habits that trip scan detectors, and plain scans of it."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from redan.core.arrays import Floats, Ints
from redan.scan.probes import PORT_SHARES, Port, Probe, connection, probe
from redan.scan.records import Proto, Records, Service, State, address, history_bits, in_order

START = 1_767_225_600.0  # 2026-01-01, midnight UTC
HOSTS = 40
_SERVERS = address("10.0.0.10") + np.arange(16)
_CLIENTS, _INTERNET, _OUTSIDE = address("10.0.1.1"), address("198.18.0.0"), address("240.0.0.1")
_COMMON = np.array([22, 25, 80, 110, 139, 143, 443, 445, 631, 993, 1433, 3306, 3389, 5432, 8080, 9100])
_SERVICES = {22: "SSH", 25: "SMTP", 53: "DNS", 80: "HTTP", 123: "NTP", 443: "SSL", 993: "SSL", 8080: "HTTP"}
# The paper's detectors know only scans of ordinary speed: the least and most seconds between probes.
PLAIN_DELAYS = (0.0005, 1.0)
STYLES = {"syn": 0.4, "connect": 0.2, "sweep": 0.16, "udp": 0.06, "fin": 0.06, "null": 0.06, "xmas": 0.06}


def benign(hours: float = 24, hosts: int = HOSTS, seed: int = 0, start: float = START) -> Records:
    """The records of `hosts` sources, in order. The first is a monitoring poller; one in ten is busy."""
    parts: list[Records] = []
    for number in range(hosts):
        rng = np.random.default_rng([seed, number])
        host = _Host(rng, _CLIENTS + number, start, hours, int(rng.choice([0, 4, 12, 20, 20])))
        parts += host.poller() if number == 0 else host.client(busy=number % 10 == 1)
    records = in_order(*parts)
    records["label"] = 0
    return records[records["ts"] < start + 3600 * hours]


def scan(
    style: str,
    ports: int = 1000,
    delay: float = 0.01,
    *,
    seed: int = 0,
    start: float = START,
    source: int = _OUTSIDE,
    target: int = int(_SERVERS[0]),
) -> Records:
    """One scan in a style of STYLES. A sweep tries one port on as many hosts, from `target` on."""
    rng = np.random.default_rng(seed)
    host = _Host(rng, source, start, 0, 20 if style == "connect" else 4 * (style in ("syn", "sweep")))
    ts = start + np.cumsum(delay * rng.uniform(0.5, 1.5, ports))
    numbers = 1 + rng.permutation(max(ports, rng.choice([1024, 10_000, 65_535])))[:ports]
    states = rng.choice(len(Port), ports, p=rng.dirichlet(3 * np.array(PORT_SHARES) + [0, 0.1, 0.3]))
    if style == "sweep":
        records = host.attempts(ts, target + np.arange(ports), rng.choice(_COMMON), states)
    elif style == "udp":
        records = host.datagrams(ts, target, numbers, states == Port.OPEN)
    else:
        records = host.attempts(ts, target, numbers, states, Probe.__members__.get(style.upper(), Probe.SYN))
    if style != "connect" and rng.random() < 0.7:
        records["source_port"] = records["source_port"][:1]
    records["ts"], records["label"] = np.round(records["ts"], 6), 1
    return records


def plain_scans(count: int, hours: float = 24, seed: int = 0, start: float = START) -> Records:
    """Scans of every style, spread evenly over the hours, each from a source of its own; in order."""
    rng = np.random.default_rng([seed, 2**20])
    return in_order(
        *(
            scan(
                str(rng.choice(list(STYLES), p=list(STYLES.values()))),
                int(np.exp(rng.uniform(np.log(30), np.log(400)))),
                float(np.exp(rng.uniform(*np.log(PLAIN_DELAYS)))),
                seed=int(rng.integers(2**31)),
                start=start + 3600 * hours * (number + rng.random()) / count,
                source=_OUTSIDE + number,
                target=int(rng.choice(_SERVERS)),
            )
            for number in range(count)
        )
    )


@dataclass(frozen=True)
class _Host:
    rng: np.random.Generator
    source: int
    start: float
    hours: float
    # The bytes of TCP options in its SYNs.
    options: int

    def client(self, busy: bool) -> Iterator[Records]:
        rng = self.rng
        # A page: a look-up and a connection for each of several sites, a few of which are dead.
        ts = self._bursts(self._times(12 if busy else 3), 40 if busy else 8, 0.15)
        sites = rng.zipf(1.15, len(ts)) % 60_000
        yield self.datagrams(ts - 0.02, _SERVERS[1], 53, rng.random(len(ts)) > 0.01)
        yield self._visits(ts, _INTERNET + sites, np.where(sites % 5, 443, 80), sites % 29 == 28)
        yield self.datagrams(self._every(1024), _SERVERS[1], 123, True)
        ts = self._times(4)
        yield self._visits(ts, rng.choice(_SERVERS, len(ts)), rng.choice(_COMMON[::3], len(ts)), 0.05)
        # Retries of a service that is down, and a program that tries its fall-back ports in turn.
        for first in self._times(0.15):
            ts = first + np.arange(rng.integers(2, 30)) * np.exp(rng.uniform(-1, 3.5))
            yield self.attempts(ts, rng.choice(_SERVERS), rng.choice(_COMMON), rng.integers(1, 3))
        for first in self._times(0.05):
            ports = rng.choice(_COMMON, rng.integers(2, 5), replace=False)
            ts = first + np.arange(len(ports)) * rng.exponential(1)
            yield self.attempts(ts, _INTERNET + rng.integers(60_000), ports, rng.integers(1, 3))
        # The stray end of a connection that the sensor had forgotten.
        ts = self._times(0.3)
        kinds = rng.choice([Probe.FIN, Probe.NULL], len(ts))
        yield self.attempts(ts, _INTERNET + rng.integers(200, size=len(ts)), 443, rng.integers(1, 3), kinds)
        if busy:
            # Peers on ports of their own, many of them gone.
            ts = self._bursts(self._times(0.5), 12, 0.5)
            peers = rng.integers(60_000, size=len(ts))
            yield self._visits(ts, _INTERNET + peers, 1024 + peers, 0.25)

    def poller(self) -> Iterator[Records]:
        """Every five minutes, five ports of each server. One server dies for an hour in every six."""
        rounds = self._every(300)
        dying = self.rng.choice(_SERVERS)
        for place, server in enumerate(_SERVERS):
            for turn, port in enumerate(self.rng.choice(_COMMON, 5, replace=False)):
                ts = rounds + 0.4 * place + 0.05 * turn + self.rng.uniform(0, 0.02, len(rounds))
                down = (server == dying) & ((ts - self.start) // 3600 % 6 == 2) | (self.rng.random() < 0.08)
                yield self._visits(ts, server, port, down, size=0 if place % 2 else 100)

    def attempts(self, ts: Floats, target: Any, port: Any, state: Any, kind: Any = Probe.SYN) -> Records:
        rtt = np.exp(self.rng.uniform(-9, -2)) * self.rng.uniform(0.7, 1.4, len(ts))
        records = probe(kind, state, ts=ts.round(6), rtt=rtt.round(6), **self._ends(ts, target, port))
        records["orig_ip_bytes"] += self.options * (kind == Probe.SYN)
        if self.rng.random() < 0.5:
            # The system repeats a SYN that gets no answer.
            repeated = records["state"] == State.S0
            records["duration"][repeated], records["orig_pkts"][repeated] = 3, 3
            records["orig_ip_bytes"][repeated] *= 3
        return records

    def datagrams(self, ts: Floats, target: Any, port: Any, answered: Any) -> Records:
        records = connection(ts=ts.round(6), **self._ends(ts, target, port))
        sent, received = self.rng.integers(20, 70, len(ts)), self.rng.integers(48, 300, len(ts)) * answered
        records["proto"], records["state"] = Proto.UDP, np.where(answered, State.SF, State.S0)
        records["history"] = np.where(answered, history_bits("Dd"), history_bits("D"))
        records["duration"] = self.rng.exponential(0.02, len(ts)).round(6) * answered
        records["orig_bytes"], records["orig_pkts"], records["orig_ip_bytes"] = sent * answered, 1, sent + 28
        records["resp_bytes"], records["resp_pkts"] = received, answered
        records["resp_ip_bytes"] = received + 28 * answered
        return self._recognised(records, True)

    def _visits(self, ts: Floats, target: Any, port: Any, dead: Any, size: int = 700) -> Records:
        """Connections, some of which fail: `dead` says which, or is their share."""
        rng, count = self.rng, len(ts)
        dead = rng.random(count) < dead
        records = connection(
            ts=ts.round(6),
            sent=np.round(size * rng.lognormal(0, 1, count)),
            received=np.round(8 * size * rng.lognormal(0, 1.8, count)),
            duration=rng.lognormal(-0.5 if size else -6, 1.8, count).round(6),
            **self._ends(ts, target, port),
        )
        records["state"] = rng.choice([State.SF, State.RSTO, State.RSTR, State.S1], count, p=_ENDINGS)
        records = self._recognised(records, size > 0)
        lost = records[dead]
        records[dead] = self.attempts(lost["ts"], lost["target"], lost["port"], 1 + lost["target"] % 2)
        return records

    def _recognised(self, records: Records, spoken: bool) -> Records:
        # Some sensors name no service at all, so a detector must not lean on it.
        if spoken and self.source % 3:
            for port, name in _SERVICES.items():
                records["service"][records["port"] == port] = Service[name]
        return records

    def _ends(self, ts: Floats, target: Any, port: Any) -> dict[str, Any]:
        own = self.rng.integers((32_768, 49_152)[self.source % 2], 61_000, len(ts))
        return {"source": self.source, "target": target, "port": port, "source_port": own}

    def _times(self, hourly: float) -> Floats:
        return self.start + self.rng.uniform(0, 3600 * self.hours, self.rng.poisson(hourly * self.hours))

    def _every(self, seconds: float) -> Floats:
        return self.start + np.arange(self.rng.uniform(0, seconds), 3600 * self.hours, seconds)

    def _bursts(self, firsts: Floats, size: float, gap: float) -> Floats:
        sizes: Ints = self.rng.geometric(1 / size, len(firsts))
        return np.repeat(firsts, sizes) + self.rng.random(sizes.sum()) * np.repeat(sizes, sizes) * gap


_ENDINGS = (0.8, 0.12, 0.05, 0.03)
