"""The lab as a `Network` of real TCP: the client of its two hosts, and a sensor on the target's packets.

The hosts run in a process of their own, which takes requests as lines of JSON. The sensor is Zeek or Argus.
"""

import base64
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from redan.core.errors import InputError
from redan.scan.lab import inside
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


def require_program(program: str, package: str) -> str:
    """The path of `program`. If it is absent, the error names the Debian `package` that has it."""
    if (path := shutil.which(program, path=search_path())) is None:
        raise InputError(f"The lab needs {program}. On Debian, install it with: apt install {package}")
    return path


def search_path() -> str:
    """Debian keeps `ip` and `argus` outside an ordinary user's PATH."""
    return os.pathsep.join([*os.get_exec_path(), "/usr/sbin", "/sbin"])


class HostsClient:
    """Calls the `inside.VirtualHosts` of another process, through its three standard streams."""

    def __init__(self, requests: IO[str], answers: IO[str], errors: IO[str]) -> None:
        self._requests = requests
        self._answers = answers
        self._errors = errors

    def ask(self, method: str, *arguments: object) -> Any:
        """Call a method of `inside.VirtualHosts`, and give its result."""
        # A process that could not start shows as an empty answer.
        with suppress(BrokenPipeError):
            os.write(self._requests.fileno(), json.dumps([method, *arguments]).encode() + b"\n")
        line = self._answers.readline()
        answer = json.loads(line) if line else {"error": self._errors.read().strip()[-300:]}
        if "error" in answer:
            raise InputError(
                f"The lab stopped: {answer['error']}. "
                "It needs root, or a kernel that lets users make namespaces."
            )
        return answer["value"]

    def set_ports(self, states: NDArray[np.intp]) -> None:
        """Set the target's ports. `states` has the `Port` of each number from 0."""
        opened, filtered = (np.flatnonzero(states[1:] == state) + 1 for state in (Port.OPEN, Port.FILTERED))
        self.ask("set_ports", opened.tolist(), filtered.tolist())

    def capture(self) -> bytes:
        """The packets since the last call, as a pcap file."""
        return base64.b64decode(self.ask("capture"))


@contextmanager
def two_hosts() -> Iterator[HostsClient]:
    """A scanner and a target that can reach only each other. Nothing of them outlives this process."""
    if sys.platform != "linux":
        raise InputError(
            "The lab needs Linux's network namespaces. Run it on Linux, or use `redan scan audit`."
        )
    require_program("unshare", "util-linux")
    require_program("ip", "iproute2")
    as_root = [] if os.geteuid() == 0 else ["--user", "--map-root-user"]
    # In a namespace of processes, nmap too ends when the hosts do.
    command = ["unshare", *as_root, "--net", "--pid", "--fork", "--kill-child"]
    pipe = subprocess.PIPE
    with subprocess.Popen(
        [*command, sys.executable, "-I", inside.__file__],
        stdin=pipe,
        stdout=pipe,
        stderr=pipe,
        text=True,
        env=os.environ | {"PATH": search_path()},
    ) as process:
        assert process.stdin and process.stdout and process.stderr
        try:
            yield HostsClient(process.stdin, process.stdout, process.stderr)
        finally:
            process.kill()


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
        reader = ConnectionReader(f"{self.name}'s log", ReadCounts())
        return in_order(*(flows.records for flows in reader.feed(log)))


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
