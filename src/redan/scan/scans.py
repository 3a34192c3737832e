"""One scan against a detector, and the figure that counts: the ports resolved before the first alarm."""

import copy
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from redan.scan.detector import ScanDetector
from redan.scan.moves import Move
from redan.scan.network import PORTS, Network, Simulator, resolves
from redan.scan.records import Records

Seen = NDArray[np.float32]
# Features are shares and logarithms, so none of a scanner's comes near this.
LARGEST = 50.0
# The probes in one of the paper's episodes.
EPISODE = 20


@dataclass(frozen=True)
class Job:
    """What a scanner is to do: so many ports in all, from sources that take turns, on so many hosts."""

    ports: int = 1000
    sources: int = 1
    hosts: int = 1


class Scan:
    """A new target, its ports in random order, and a detector that has seen nothing and has a new secret."""

    def __init__(self, detector: ScanDetector, job: Job, seed: Any, network: Network | None = None) -> None:
        rng = np.random.default_rng(seed)
        self.job = job
        self._network: Any = network or Simulator(job.ports, job.hosts)
        self._network.reset(rng)
        self._order = 1 + rng.permutation(max(PORTS, job.ports))[: job.ports]
        self.monitor = detector.monitor(int(rng.integers(2**62)))
        self.records: list[Records] = []
        self.made: Counter[Move] = Counter()
        self.sent = self.flagged = 0
        # Both stop at the first alarm on any source. The probe that raises it resolves nothing.
        self.resolved, self.seconds = 0, 0.0

    def copy(self) -> Self:
        """The same scan on the simulator, which goes its own way from here. It is quicker than a new one."""
        twin = copy.copy(self)
        twin._network, twin.monitor = copy.copy(self._network), self.monitor.copy()
        twin.records, twin.made = self.records.copy(), self.made.copy()
        return twin

    def finish(self, scanner: "Scanner", whole: bool = False) -> Self:
        """Go on to the first alarm, or with `whole` to the last port."""
        while self.sent < self.job.ports and (whole or not self.flagged):
            scanner(self)
        return self

    def seen(self, visible: NDArray[np.bool_]) -> Seen:
        """The features of the last probe, with zeros for the hidden ones."""
        return np.minimum(self.monitor.features * visible, LARGEST, dtype=np.float32)

    def resolvable(self, kind: int) -> int:
        """The ports that this kind of probe would resolve on the simulator, with no detector to stop it."""
        records = self._network.probe(0, self._order, kind, 0, np.zeros(self.job.ports))
        return int(np.count_nonzero(resolves(kind, records)))

    def send(self, move: Move, count: int = 1) -> tuple[NDArray[np.bool_], NDArray[np.bool_]]:
        """Probe the next ports. For each: was the probe or its cover flagged, and did it resolve the port?

        Only the simulator takes cover, or several probes at once.
        """
        each = move.cover + 1
        at: Any = self.sent
        sent: list[Any]
        if count * each == 1:
            port, sent = int(self._order[at]), [move.kind, move.payload, move.delay]
        else:
            at = np.arange(self.sent, self.sent + count).repeat(each)
            port, sent = self._order[at], [np.tile(part, count) for part in zip(*move.sends(), strict=True)]
        records = self._network.probe(at % self.job.sources, port, *sent)
        flagged: Any = self.monitor.observe(records)["alarm"].reshape(count, each).any(axis=1)
        resolved, alarms = resolves(move.kind, records[move.cover :: each]), int(np.count_nonzero(flagged))
        if not self.flagged:
            quiet = int(flagged.argmax()) if alarms else count
            self.resolved += int(np.count_nonzero(resolved[:quiet]))
            self.seconds += move.delay * min(quiet + 1, count)
        self.records.append(records)
        self.made[move] += count
        self.sent, self.flagged = self.sent + count, self.flagged + alarms
        return flagged, resolved


# It takes a scan on by one probe or more.
Scanner = Callable[[Scan], object]


def steady(move: Move) -> Scanner:
    """The same move throughout. Most scans end early, so the first batches are small."""
    return lambda scan: scan.send(move, min(max(2 * scan.sent, 12), 1024, scan.job.ports - scan.sent))


def run(detector: ScanDetector, scanner: Scanner, job: Job, seed: Any, whole: bool = False) -> Scan:
    """A scan up to its first alarm, or with `whole` to its last port."""
    return Scan(detector, job, seed).finish(scanner, whole)


def measure(detector: ScanDetector, scanner: Scanner, job: Job, seed: int, scans: int = 20) -> dict[str, Any]:
    """A scanner's figures on targets and secrets that it never met. Ports count per source."""
    figures, made = [], Counter[Move]()
    for number in range(scans):
        scan = run(detector, scanner, job, [seed, 1, number])
        figures.append((scan.resolved / job.sources, scan.seconds, scan.flagged))
        made += scan.made
    resolved, seconds, flagged = np.array(figures).T
    short = replace(job, ports=EPISODE)
    episodes = [run(detector, scanner, short, [seed, 2, number], whole=True) for number in range(50)]
    return {
        "sources": job.sources,
        "strategy": f"{'most often ' * (len(made) > 1)}{made.most_common(1)[0][0]}",
        "resolved": float(resolved.mean()),
        "each": resolved.tolist(),
        "per_hour": float(3600 * resolved.sum() / seconds.sum()),
        "unseen": int((flagged == 0).sum()),
        # The paper's rate, and our figure on the paper's episodes.
        "evasion": 1 - sum(scan.flagged for scan in episodes) / (len(episodes) * EPISODE),
        "in_episode": sum(scan.resolved for scan in episodes) / len(episodes) / job.sources,
    }
