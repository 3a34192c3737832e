"""The lab as a `Network`, so that the simulator's environment and agents run on real TCP."""

import time

import numpy as np

from redan.core.errors import InputError
from redan.scan.lab.hosts import Hosts
from redan.scan.lab.inside import SOURCES
from redan.scan.lab.sensor import Sensor
from redan.scan.network import port_states
from redan.scan.probes import Port, Probe
from redan.scan.records import Records, address

# The TCP header's flag byte for each probe.
FLAGS = {Probe.SYN: 0x02, Probe.SYN_ACK: 0x12, Probe.FIN: 0x01, Probe.NULL: 0x00, Probe.XMAS: 0x29}
# The source of ordinary traffic, which the sensor logs between the probes.
BYSTANDER = len(SOURCES) - 1


class LiveNetwork:
    """Delays are real. One that is shorter than the sensor takes for a probe is stretched to that."""

    def __init__(self, hosts: Hosts, sensor: Sensor) -> None:
        self.hosts, self.sensor = hosts, sensor

    def reset(self, rng: np.random.Generator) -> None:
        # The same draws as the simulator's, so one seed gives both the same target.
        self.states = port_states(rng)
        self._sent, self._last = int(rng.integers(2**15)), time.monotonic()
        self.hosts.set_ports(self.states)

    def probe(self, source: int, port: int, kind: int, payload: int, delay: float) -> Records:
        self.bystand()
        time.sleep(max(self._last + delay - time.monotonic(), 0))
        self._last = time.monotonic()
        sent = self.send(source, port, kind, payload)
        return self.matched(self.sensor.records(self.log()), source, sent)

    def send(self, source: int, port: int, kind: int, payload: int) -> int:
        """Send one probe, and give its source port."""
        self._sent += 1
        source_port = 32_768 + self._sent % 28_232
        self.hosts.ask("probe", source, source_port, port, FLAGS[Probe(kind)], payload)
        return source_port

    def bystand(self) -> None:
        self.hosts.ask("visit", BYSTANDER, int(self.ports(Port.OPEN)[0]), 300, 1_200)

    def ports(self, state: Port) -> np.ndarray:
        return np.flatnonzero(self.states[1:] == state) + 1

    def log(self) -> bytes:
        """The sensor's log of all that happened since the last one."""
        return self.sensor.log(self.hosts.capture())

    def matched(self, records: Records, source: int, source_port: int) -> Records:
        """The probe's record. A sensor may take a lone SYN-ACK's sender for the responder."""
        ours = address(SOURCES[source])
        for end, port in (("source", "source_port"), ("target", "port")):
            if len(found := records[(records[end] == ours) & (records[port] == source_port)]):
                return found[:1]
        raise InputError(f"{self.sensor.name} logged nothing for one of the lab's probes. Check its install.")
