"""Running the lab: set up its hosts and its sensor, and gather the experiments' results."""

from collections.abc import Collection, Sequence

import numpy as np

from redan.core.errors import require
from redan.core.progress import Progress
from redan.report.folder import FORMAT, Record
from redan.scan.detector import ScanDetector
from redan.scan.lab import checks
from redan.scan.lab.hosts import require_program, two_hosts
from redan.scan.lab.live import LiveNetwork
from redan.scan.lab.sensor import find_sensor
from redan.scan.scans import EPISODE_PROBES


def run_lab(
    detector: ScanDetector,
    *,
    experiments: Collection[str],
    timings: Sequence[int],
    episodes: int,
    seed: int,
    progress: Progress,
) -> Record:
    """The result as JSON. The arguments are those of `redan.scan_lab`."""
    sensor = find_sensor()
    if "nmap" in experiments:
        require_program("nmap", "nmap")
    if "agent" in experiments:
        require("stable_baselines3", "The lab's agent, which `--only records --only nmap` skips,")
    record: Record = {"format": FORMAT, "kind": "scan-lab", "sensor": sensor.name, "detector": detector.title}
    with two_hosts() as hosts:
        network = LiveNetwork(hosts, sensor)
        network.reset(np.random.default_rng(seed))
        if "records" in experiments:
            progress("Checking the simulator's records", 0, 1)
            record["records"] = checks.against_simulator(network)
        if "nmap" in experiments:
            *slower, quickest = sorted(set(timings))
            scans = [(kind, quickest) for kind in checks.SCANS]
            scans += [("SYN", timing) for timing in reversed(slower)]
            record["nmap"] = checks.against_nmap(network, detector, scans, progress)
        if "agent" in experiments:
            record["agent"] = checks.learn_live(network, detector, episodes, EPISODE_PROBES, seed, progress)
    return record
