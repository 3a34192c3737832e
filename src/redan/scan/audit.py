"""`redan scan audit`: how many ports scanners resolve before a detector's first alarm, in simulation."""

import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from importlib.metadata import version
from itertools import product
from typing import Any

from threadpoolctl import threadpool_limits

from redan.core.errors import InputError, require, suggestion
from redan.core.progress import Progress, silent
from redan.scan import attackers, learning
from redan.scan.agents import AGENTS
from redan.scan.attackers import Attacker
from redan.scan.detector import ScanDetector
from redan.scan.scans import Job
from redan.scan.training import false_alerts
from redan.scan.visibility import VISIBILITIES

# Of simulated benign traffic, on which false alarms are counted.
DAYS = 7


@dataclass(frozen=True)
class Trial:
    """The scans that a detector is tried with."""

    ports: int = 1000
    sources: Sequence[int] = (1, 8)
    # Of each learning scanner. None is 500 where their libraries are installed, and else 0.
    episodes: int | None = None
    seed: int = 0

    def __post_init__(self) -> None:
        if not self.sources or not all(1 <= count <= self.ports for count in self.sources):
            raise InputError(f"{self.ports:,} ports are too few for so many sources. Lower --sources.")
        if self.episodes:
            require("stable_baselines3", "A learning scanner")

    @property
    def jobs(self) -> list[Job]:
        return [Job(self.ports, count) for count in sorted(set(self.sources))]

    @property
    def training(self) -> int:
        return 500 * attackers.has_agents() if self.episodes is None else self.episodes

    def record(self, kind: str, detector: ScanDetector) -> dict[str, Any]:
        """What the results of an audit and of a hardening share."""
        return {
            "format": 1,
            "kind": kind,
            "version": version("redan"),
            "detector": detector.title,
            "digest": hashlib.sha256(detector.pack()).hexdigest(),
            "limits": detector.limits and asdict(detector.limits),
            "ports": self.ports,
            "sources": [job.sources for job in self.jobs],
            "episodes": self.training,
            "seed": self.seed,
            "days": DAYS,
            "notes": [attackers.NO_AGENTS] * (self.episodes is None and not self.training),
        }


def audit(
    detector: ScanDetector,
    trial: Trial,
    agents: Sequence[str] = (),
    visibilities: Sequence[str] = (),
    weight: float = 1.0,
    progress: Progress = silent,
) -> dict[str, Any]:
    """The result as JSON. By default the paper's agent is a black-box DQN."""
    for given, known, option in ((agents, AGENTS, "--agent"), (visibilities, VISIBILITIES, "--visibility")):
        for name in set(given) - set(known):
            raise InputError(f"{option} is {name!r}.{suggestion(name, known)} Give {', '.join(known)}.")
    if not 0 <= weight <= 100:
        raise InputError(f"--weight is {weight}. Give a number from 0 to 100; the paper's is 1.")
    if (agents or visibilities) and not trial.training:
        require("stable_baselines3", "A learning scanner")
        raise InputError("--episodes 0 leaves the agents out. Drop it, or drop --agent and --visibility.")
    seed, episodes = trial.seed, trial.training
    learners = dict.fromkeys(product(agents or ["dqn"], visibilities or ["black"]))

    def field(job: Job) -> Iterator[Attacker]:
        yield attackers.plain(job)
        if episodes:
            for learner in learners:
                yield attackers.paper_agent(detector, job, seed, episodes, *learner, weight, progress)
            yield attackers.knowing_agent(detector, job, seed, episodes, progress)
        progress(f"Planning, sources: {job.sources}", 0, 1)
        yield attackers.paper_planner(detector, job, seed)
        yield attackers.planner(detector, job, seed)

    with threadpool_limits(1):
        return trial.record("scan-audit", detector) | {
            "attacks": [one.against(detector, seed) for job in trial.jobs for one in field(job)],
            "unbounded": unbounded(detector, trial),
            "false_alarms": false_alerts(detector, DAYS),
            "revealed": learning.revealed(),
        }


def unbounded(detector: ScanDetector, trial: Trial) -> list[dict[str, Any]]:
    found = (one for job in trial.jobs for one in attackers.unbounded(detector, job, trial.seed))
    return [one.against(detector, trial.seed) for one in found]
