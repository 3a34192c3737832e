"""The lab as a `Network`, so that the simulator's environment and agents run on real TCP."""

import time

import numpy as np

from redan.core.errors import InputError
from redan.scan.lab.hosts import HostsClient
from redan.scan.lab.inside import SOURCES
from redan.scan.lab.sensor import Sensor
from redan.scan.network import EPHEMERAL_PORTS, FIRST_EPHEMERAL_PORT, port_states
from redan.scan.probes import Port, Probe
from redan.scan.records import Records, address

# The TCP header's flag byte for each probe.
FLAGS = {Probe.SYN: 0x02, Probe.SYN_ACK: 0x12, Probe.FIN: 0x01, Probe.NULL: 0x00, Probe.XMAS: 0x29}
# The source of ordinary traffic, which the sensor logs between the probes.
BYSTANDER = len(SOURCES) - 1


class LiveNetwork:
    """A `Network` of real TCP. Delays are real too, and never shorter than the sensor takes to run."""

    def __init__(self, hosts: HostsClient, sensor: Sensor) -> None:
        self.hosts = hosts
        self.sensor = sensor

    def reset(self, rng: np.random.Generator) -> None:
        """As `Network.reset`."""
        # The same draws as the simulator's, so one seed gives both the same target.
        self.states = port_states(rng)
        self._sent = int(rng.integers(2**15))
        self._last_sent_at = time.monotonic()
        self.hosts.set_ports(self.states)

    def probe(self, source: int, port: int, kind: int, payload: int, delay: float) -> Records:
        """As `Network.probe`."""
        self.visit_as_bystander()
        time.sleep(max(self._last_sent_at + delay - time.monotonic(), 0))
        self._last_sent_at = time.monotonic()
        source_port = self.send(source, port, kind, payload)
        return self.record_of(self.sensor.records(self.log()), source, source_port)

    def send(self, source: int, port: int, kind: int, payload: int) -> int:
        """Send one probe, and give its source port."""
        self._sent += 1
        source_port = FIRST_EPHEMERAL_PORT + self._sent % EPHEMERAL_PORTS
        self.hosts.ask("probe", source, source_port, port, FLAGS[Probe(kind)], payload)
        return source_port

    def visit_as_bystander(self) -> None:
        """Let the bystander make one ordinary connection."""
        self.hosts.ask("visit", BYSTANDER, int(self.ports(Port.OPEN)[0]), 300, 1_200)

    def ports(self, state: Port) -> np.ndarray:
        """The numbers of the target's ports that are in this `state`."""
        return np.flatnonzero(self.states[1:] == state) + 1

    def log(self) -> bytes:
        """The sensor's log of all that happened since the last one."""
        return self.sensor.log(self.hosts.capture())

    def record_of(self, records: Records, source: int, source_port: int) -> Records:
        """One probe's record among `records`. A sensor may take a lone SYN-ACK's sender for the responder."""
        scanner = address(SOURCES[source])
        for end, port in (("source", "source_port"), ("target", "port")):
            if len(found := records[(records[end] == scanner) & (records[port] == source_port)]):
                return found[:1]
        raise InputError(f"{self.sensor.name} logged nothing for one of the lab's probes. Check its install.")
