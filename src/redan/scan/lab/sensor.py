"""Zeek or Argus, run on the packets that the lab's target saw."""

import shutil
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path

from redan.core.errors import InputError
from redan.scan.lab.hosts import need
from redan.scan.logs import Parser, Tally
from redan.scan.records import Records, in_order

_FIELDS = "stime dur proto saddr sport daddr dport state pkts bytes sbytes spkts dpkts sappbytes dappbytes"


@dataclass(frozen=True)
class Sensor:
    name: str
    # Run in a folder that holds packets.pcap. They leave conn.log, or the last one prints the log.
    commands: tuple[tuple[str, ...], ...]

    def log(self, pcap: bytes) -> bytes:
        with tempfile.TemporaryDirectory(prefix="redan-lab-") as folder:
            Path(folder, "packets.pcap").write_bytes(pcap)
            for command in self.commands:
                done = subprocess.run(command, cwd=folder, capture_output=True, stdin=subprocess.DEVNULL)
                if done.returncode:
                    said = done.stderr.decode(errors="replace").strip()[-300:]
                    raise InputError(f"{self.name} failed on the lab's packets: {said}. Check its install.")
            written = Path(folder, "conn.log")
            return written.read_bytes() if written.exists() else done.stdout

    def records(self, log: bytes) -> Records:
        return in_order(*Parser(f"{self.name}'s log", Tally()).feed(log))


def find_sensor() -> Sensor:
    """Zeek when it is on PATH, else Argus."""
    if zeek := shutil.which("zeek"):
        # A virtual cable leaves checksums unfilled, so -C.
        return Sensor("Zeek", ((zeek, "-C", "-r", "packets.pcap"),))
    argus, ra = need("argus", "argus-server"), need("ra", "argus-client")
    # -X ignores the machine's configuration, and -P 0 listens on no port.
    meter = (argus, "-X", "-P", "0", "-A", "-r", "packets.pcap", "-w", "flows")
    export = (ra, "-X", "-n", "-u", "-Z", "b", "-c", ",", "-L0", "-r", "flows", "-s", *_FIELDS.split())
    return Sensor("Argus", (meter, (*export, "-", "ip")))
