"""The lab's sensor: Zeek or Argus, run on the packets that the lab's target saw."""

import shutil
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path

from redan.core.errors import InputError
from redan.scan.lab.hosts import require_program
from redan.scan.logs import ConnectionReader, ReadCounts
from redan.scan.records import Records, in_order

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
