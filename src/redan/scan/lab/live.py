"""The lab as a `Network` of real TCP, and its sensor: Zeek or Argus on the target's packets."""

import shutil
import subprocess
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from redan.core.errors import InputError
from redan.scan.lab.hosts import HostsClient, require_program
from redan.scan.lab.inside import SOURCES
from redan.scan.logs import ConnectionReader, ReadCounts
from redan.scan.network import EPHEMERAL_PORTS, FIRST_EPHEMERAL_PORT, port_states
from redan.scan.probes import Port, Probe
from redan.scan.records import Records, address, in_order

# The TCP header's flag byte for each probe.
FLAGS = {Probe.SYN: 0x02, Probe.SYN_ACK: 0x12, Probe.FIN: 0x01, Probe.NULL: 0x00, Probe.XMAS: 0x29}
# The source of ordinary traffic, which the sensor logs between the probes.
BYSTANDER = len(SOURCES) - 1
_ARGUS_FIELDS = (
    "stime dur proto saddr sport daddr dport state pkts bytes sbytes spkts dpkts sappbytes dappbytes"
)


@dataclass(frozen=True)
class Sensor:
    """A program that turns packets into a connection log."""

    name: str
    # Run in a folder that holds packets.pcap. They leave conn.log, or the last one prints the log.
    commands: tuple[tuple[str, ...], ...]

    def log(self, pcap: bytes) -> bytes:
        """The log for the packets of a `pcap` file."""
        with tempfile.TemporaryDirectory(prefix="redan-lab-") as folder:
            Path(folder, "packets.pcap").write_bytes(pcap)
            for command in self.commands:
                done = subprocess.run(command, cwd=folder, capture_output=True, stdin=subprocess.DEVNULL)
                if done.returncode:
                    message = done.stderr.decode(errors="replace").strip()[-300:]
                    raise InputError(
                        f"{self.name} failed on the lab's packets: {message}. Check its install."
                    )
            written = Path(folder, "conn.log")
            return written.read_bytes() if written.exists() else done.stdout

    def records(self, log: bytes) -> Records:
        """The records of such a `log`, in order of time."""
        return in_order(*ConnectionReader(f"{self.name}'s log", ReadCounts()).feed(log))


def find_sensor() -> Sensor:
    """Zeek when it is on PATH, else Argus."""
    if zeek := shutil.which("zeek"):
        # A virtual cable leaves checksums unfilled, so -C.
        return Sensor("Zeek", ((zeek, "-C", "-r", "packets.pcap"),))
    argus = require_program("argus", package="argus-server")
    ra = require_program("ra", package="argus-client")
    # -X ignores the machine's configuration, and -P 0 listens on no port.
    meter = (argus, "-X", "-P", "0", "-A", "-r", "packets.pcap", "-w", "flows")
    export = (ra, "-X", "-n", "-u", "-Z", "b", "-c", ",", "-L0", "-r", "flows", "-s", *_ARGUS_FIELDS.split())
    return Sensor("Argus", (meter, (*export, "-", "ip")))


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
