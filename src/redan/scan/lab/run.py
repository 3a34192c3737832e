"""A run of the lab from start to finish."""

from collections.abc import Collection, Sequence

import numpy as np

from redan.core.errors import require
from redan.core.progress import Progress, silent
from redan.report.folder import FORMAT, Record
from redan.scan.detector import ScanDetector
from redan.scan.lab import checks
from redan.scan.lab.hosts import need, two_hosts
from redan.scan.lab.live import LiveNetwork
from redan.scan.lab.sensor import find_sensor


def run_lab(
    detector: ScanDetector,
    parts: Collection[str] = ("records", "nmap", "agent"),
    timings: Sequence[int] = (2, 3, 4, 5),
    episodes: int = 2,
    seed: int = 0,
    progress: Progress = silent,
) -> Record:
    """The result's record. Every type of scan runs at the quickest timing, and a SYN scan at each."""
    sensor = find_sensor()
    if "nmap" in parts:
        need("nmap", "nmap")
    if "agent" in parts:
        require("stable_baselines3", "The lab's agent, which `--only records --only nmap` skips,")
    record: Record = {"format": FORMAT, "kind": "scan-lab", "sensor": sensor.name, "detector": detector.title}
    with two_hosts() as hosts:
        network = LiveNetwork(hosts, sensor)
        network.reset(np.random.default_rng(seed))
        if "records" in parts:
            progress("Checking the simulator's records", 0, 1)
            record["records"] = checks.against_simulator(network)
        if "nmap" in parts:
            *slower, quickest = sorted(set(timings))
            scans = [*((kind, quickest) for kind in checks.SCANS), *(("SYN", each) for each in slower[::-1])]
            record["nmap"] = checks.against_nmap(network, detector, scans, progress)
        if "agent" in parts:
            record["agent"] = checks.learn_live(network, detector, episodes, 20, seed, progress)
    return record
