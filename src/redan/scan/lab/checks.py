"""The lab's three experiments: the simulator's records, nmap, and a live agent. Each gives JSON."""

import re
import time
from collections.abc import Collection, Sequence
from itertools import product

import numpy as np

from redan.core.errors import require
from redan.core.progress import Progress
from redan.report.folder import FORMAT
from redan.scan import probes
from redan.scan.detector import ScanDetector
from redan.scan.lab.inside import SOURCES
from redan.scan.lab.live import LiveNetwork, find_sensor, require_program, two_hosts
from redan.scan.lab.record import LabRecord, LiveAgentRun, NmapScan, ProbeCase
from redan.scan.network import KIND_NAMES
from redan.scan.probes import PAYLOADS, Port, Probe
from redan.scan.records import AMOUNTS, ConnState, Records, address
from redan.scan.scans import EPISODE_PROBES
from redan.scan.watch import Watcher

# nmap's letter for each type of scan.
SCANS = {"SYN": "S", "connect": "T", "FIN": "F", "NULL": "N", "Xmas": "X", "ACK": "A"}
# For each of nmap's timings: the ports to scan, and the most seconds. -T0 waits five minutes a probe.
TIMINGS = {0: (12, 9_000), 1: (12, 600), 2: (30, 120), 3: (200, 120), 4: (200, 120), 5: (200, 120)}
# A real duration depends on the machine.
_COMPARED_AMOUNTS = tuple(name for name in AMOUNTS if name != "duration")


def against_simulator(network: LiveNetwork) -> list[ProbeCase]:
    """Every probe and payload on every state of port: the real record beside the simulated one."""
    cases = list(product(Probe, Port, PAYLOADS))
    source_ports = [network.send(0, int(network.ports(state)[0]), kind, size) for kind, state, size in cases]
    records = network.sensor.records(network.log())
    return [
        {
            "probe": KIND_NAMES[kind],
            "port": state.name.lower(),
            "payload": size,
            "real": _compared_fields(network.record_of(records, 0, source_port)),
            "simulated": _compared_fields(probes.probe(kind, state, size, ts=0, port=1)),
        }
        for (kind, state, size), source_port in zip(cases, source_ports, strict=True)
    ]


def _compared_fields(records: Records) -> dict[str, str | int]:
    (record,) = records
    return {
        "state": ConnState(record["state"]).name,
        **{name: int(record[name]) for name in _COMPARED_AMOUNTS},
    }


def learn_live(
    network: LiveNetwork, detector: ScanDetector, episodes: int, length: int, seed: int, progress: Progress
) -> LiveAgentRun:
    """A black-box DQN learns on the lab. The simulator then gets the same moves, on the same ports."""
    from redan.scan.agents import learn, replay
    from redan.scan.environment import ScanEnv

    began = time.monotonic()
    live = learn(ScanEnv(detector, network=network, length=length), "dqn", episodes, seed, progress).trace
    seconds = time.monotonic() - began
    moves = iter(live.action.ravel().tolist())
    simulated = replay(ScanEnv(detector, length=length), lambda _: next(moves), episodes, seed)
    return {
        "seconds": round(seconds, 1),
        "probes": live.action.size,
        "evasion": (~live.flagged).mean(axis=1).tolist(),
        "simulated_evasion": (~simulated.flagged).mean(axis=1).tolist(),
        "same_verdict": int((live.flagged == simulated.flagged).sum()),
        "same_finding": int((live.resolved == simulated.resolved).sum()),
    }


def against_nmap(
    network: LiveNetwork, detector: ScanDetector, scans: Sequence[tuple[str, int]], progress: Progress
) -> list[NmapScan]:
    """Each type and timing of scan, beside a bystander's traffic, judged by a fresh `watch`."""
    results: list[NmapScan] = []
    for source, (kind, timing) in enumerate(scans):
        progress("Scanning with nmap", source, len(scans))
        ports, seconds = TIMINGS[timing]
        network.visit_as_bystander()
        findings = network.hosts.ask("nmap", source, SCANS[kind], timing, list(range(1, ports + 1)), seconds)
        network.visit_as_bystander()
        records = network.sensor.records(network.log())
        watcher = Watcher(detector)
        alerts = [*watcher.feed(records), *watcher.flush()]
        probed = records[records["source"] == address(SOURCES[source])]
        alert_times = [alert["ts"] for alert in alerts if alert["source"] == SOURCES[source]]
        results.append(
            {
                "scan": kind,
                "timing": timing,
                "ports": len(np.unique(probed["port"])),
                "seconds": round(float(np.ptp(probed["ts"])), 2),
                "open_found": sorted(map(int, re.findall(r"(\d+)/open/", findings))),
                "alerts": len(alert_times),
                "ports_before_alert": len(np.unique(probed["port"][probed["ts"] < alert_times[0]]))
                if alert_times
                else None,
                "other_alerts": len(alerts) - len(alert_times),
            }
        )
    return results


def run_lab(
    detector: ScanDetector,
    *,
    experiments: Collection[str],
    timings: Sequence[int],
    episodes: int,
    seed: int,
    progress: Progress,
) -> LabRecord:
    """The record for `redan.scan_lab`, which describes the arguments and fills in "command"."""
    sensor = find_sensor()
    if "nmap" in experiments:
        require_program("nmap", "nmap")
    if "agent" in experiments:
        require("stable_baselines3", "The lab's agent, which `--only records --only nmap` skips,")
    record = LabRecord(
        format=FORMAT, kind="scan-lab", sensor=sensor.name, detector=detector.title, command=[]
    )
    with two_hosts() as hosts:
        network = LiveNetwork(hosts, sensor)
        network.reset(np.random.default_rng(seed))
        if "records" in experiments:
            progress("Checking the simulator's records", 0, 1)
            record["records"] = against_simulator(network)
        if "nmap" in experiments:
            *slower, quickest = sorted(set(timings))
            scans = [(kind, quickest) for kind in SCANS]
            scans += [("SYN", timing) for timing in reversed(slower)]
            record["nmap"] = against_nmap(network, detector, scans, progress)
        if "agent" in experiments:
            record["agent"] = learn_live(network, detector, episodes, EPISODE_PROBES, seed, progress)
    return record
