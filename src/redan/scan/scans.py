"""Simulating one scan against a detector, and measuring a scanner by the ports resolved before an alarm."""

import copy
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Self, TypeAlias

import numpy as np
from numpy.typing import NDArray
from typing_extensions import TypedDict

from redan.core.arrays import Bools
from redan.scan.detector import SECRET_LIMIT, ScanDetector
from redan.scan.moves import Move
from redan.scan.network import PORTS, Network, Simulator, resolves
from redan.scan.records import OneOrEach, Records

# The features that a learning scanner is shown.
Observation: TypeAlias = NDArray[np.float32]
ScanSeed: TypeAlias = int | Sequence[int] | np.random.Generator
# Features are shares and logarithms, so none of a scanner's comes near this.
MAX_FEATURE = 50.0
# From the paper "Adversarial RL for Port-Scan Evasion":
# the probes in one episode, and the episodes over which the evasion rate is taken.
EPISODE_PROBES = 20
_EPISODES = 50
# A scan's seed is (the user's seed, one of these, its number), so that no two uses meet the same targets.
REHEARSAL_SEEDS, MEASURE_SEEDS, EPISODE_SEEDS, SCANNER_LESSON_SEEDS, MOVE_LESSON_SEEDS = range(5)


@dataclass(frozen=True)
class Job:
    """What a scanner is to do: so many ports in all, from sources that take turns, on so many hosts."""

    ports: int = 1000
    sources: int = 1
    hosts: int = 1


class Scan:
    """A scan in progress: a new target, its ports in random order, and a detector with a new secret.

    Attributes:
        records: The sensor's records, in the batches in which they were sent.
        moves_made: How often each move was made.
        sent, flagged: The probes so far, and those of them that raised an alarm.
        resolved, seconds: The ports resolved and the time taken, up to the first alarm on any source. The
            probe that raises it resolves nothing.
    """

    def __init__(
        self, detector: ScanDetector, job: Job, seed: ScanSeed, network: Network | None = None
    ) -> None:
        rng = np.random.default_rng(seed)
        self.job = job
        self._network = network or Simulator(job.ports, job.hosts)
        self._network.reset(rng)
        self._ports: OneOrEach = 1 + rng.permutation(max(PORTS, job.ports))[: job.ports]
        self.monitor = detector.monitor(int(rng.integers(SECRET_LIMIT)))
        self.records: list[Records] = []
        self.moves_made: Counter[Move] = Counter()
        self.sent = 0
        self.flagged = 0
        self.resolved = 0
        self.seconds = 0.0

    def copy(self) -> Self:
        """An independent copy of a scan on the simulator. It is quicker to make than a new scan."""
        clone = copy.copy(self)
        clone._network = copy.copy(self._network)
        clone.monitor = self.monitor.copy()
        clone.records = self.records.copy()
        clone.moves_made = self.moves_made.copy()
        return clone

    def finish(self, scanner: "Scanner", whole: bool = False) -> Self:
        """Let `scanner` go on to the first alarm, or with `whole` to the last port."""
        while self.sent < self.job.ports and (whole or not self.flagged):
            scanner(self)
        return self

    def observation(self, visible: Bools) -> Observation:
        """The features of the last probe, with zeros for those that are not `visible`."""
        return np.minimum(self.monitor.features * visible, MAX_FEATURE, dtype=np.float32)

    def resolvable(self, kind: int) -> int:
        """The ports that this `kind` of probe would resolve on the simulator, with no detector to stop it."""
        no_delays: OneOrEach = np.zeros(self.job.ports)
        records = self._network.probe(source=0, port=self._ports, kind=kind, payload=0, delay=no_delays)
        return int(np.count_nonzero(resolves(kind, records)))

    def send(self, move: Move, count: int = 1) -> tuple[Bools, Bools]:
        """Make `move` on each of the next `count` ports. Only the simulator takes cover, or several at once.

        It gives, for each port, whether the probe or its cover was flagged, and whether the port was
        resolved.
        """
        records_per_port = move.cover + 1
        index: OneOrEach
        sends: Sequence[OneOrEach]
        if count * records_per_port == 1:
            index = self.sent
            port: OneOrEach = int(self._ports[index])
            sends = (move.kind, move.payload, move.delay)
        else:
            index = np.arange(self.sent, self.sent + count).repeat(records_per_port)
            port = self._ports[index]
            sends = [np.tile(column, count) for column in zip(*move.sends(), strict=True)]
        records = self._network.probe(index % self.job.sources, port, *sends)
        alarms = self.monitor.observe(records)["alarm"]
        flagged = np.asarray(alarms.reshape(count, records_per_port).any(axis=1))
        resolved = resolves(move.kind, records[move.cover :: records_per_port])
        flagged_count = int(np.count_nonzero(flagged))
        if not self.flagged:
            before_alarm = int(flagged.argmax()) if flagged_count else count
            self.resolved += int(np.count_nonzero(resolved[:before_alarm]))
            self.seconds += move.delay * min(before_alarm + 1, count)
        self.records.append(records)
        self.moves_made[move] += count
        self.sent += count
        self.flagged += flagged_count
        return flagged, resolved


# It takes a scan on by one probe or more.
Scanner = Callable[[Scan], object]


def steady_scanner(move: Move) -> Scanner:
    """The scanner that makes one `move` throughout. Most scans end early, so its first batches are small."""
    return lambda scan: scan.send(move, min(max(2 * scan.sent, 12), 1024, scan.job.ports - scan.sent))


def run(detector: ScanDetector, scanner: Scanner, job: Job, seed: ScanSeed, whole: bool = False) -> Scan:
    """A new simulated `Scan`, taken by `scanner` to its first alarm, or with `whole` to its last port."""
    return Scan(detector, job, seed).finish(scanner, whole)


class ScannerMetrics(TypedDict):
    """How a scanner did. Ports count per source, and up to the first alarm."""

    sources: int
    # Its commonest move, in words.
    strategy: str
    # The ports resolved: their mean, those of each scan, and their rate.
    resolved: float
    each: list[float]
    per_hour: float
    # The scans that raised no alarm.
    unseen: int
    # In the paper's episodes: the share of probes not flagged, and the ports resolved.
    evasion: float
    in_episode: float


def measure(detector: ScanDetector, scanner: Scanner, job: Job, seed: int, scans: int = 20) -> ScannerMetrics:
    """Measure a scanner on targets and secrets that it never met.

    Args:
        detector: What it must get past.
        scanner: Such as `steady(move)`, or `ScanEnv.scanner(policy)`.
        job: The scan that it is to make.
        seed: Of the targets.
        scans: How many scans it makes.
    """
    outcomes = []
    moves_made = Counter[Move]()
    for number in range(scans):
        scan = run(detector, scanner, job, [seed, MEASURE_SEEDS, number])
        outcomes.append((scan.resolved / job.sources, scan.seconds, scan.flagged))
        moves_made += scan.moves_made
    resolved, seconds, flagged = np.array(outcomes).T
    ((commonest, _),) = moves_made.most_common(1)
    episode = replace(job, ports=EPISODE_PROBES)
    episodes = [
        run(detector, scanner, episode, [seed, EPISODE_SEEDS, number], whole=True)
        for number in range(_EPISODES)
    ]
    return ScannerMetrics(
        sources=job.sources,
        strategy=f"most often {commonest}" if len(moves_made) > 1 else str(commonest),
        resolved=float(resolved.mean()),
        each=resolved.tolist(),
        per_hour=float(3600 * resolved.sum() / seconds.sum()),
        unseen=int((flagged == 0).sum()),
        evasion=1 - sum(scan.flagged for scan in episodes) / (_EPISODES * EPISODE_PROBES),
        in_episode=sum(scan.resolved for scan in episodes) / _EPISODES / job.sources,
    )
