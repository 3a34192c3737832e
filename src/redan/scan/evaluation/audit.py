"""Auditing a scan detector: how many ports simulated scanners resolve before its first alarm."""

import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from importlib.metadata import version
from itertools import product

from threadpoolctl import threadpool_limits

from redan.core.errors import InputError, require, suggestion
from redan.core.progress import Progress, no_progress
from redan.report.folder import FORMAT
from redan.scan.agents import AGENTS
from redan.scan.detector import ScanDetector
from redan.scan.evaluation.record import ScanAuditRecord, ScanSetup
from redan.scan.scanners import attackers, learning
from redan.scan.scanners.attackers import NamedScanner, ScanAttack
from redan.scan.scanners.visibility import VISIBILITIES
from redan.scan.scans import EPISODE_PROBES, Job
from redan.scan.training import false_alerts

# The days of simulated benign traffic on which false alarms are counted.
BENIGN_DAYS = 7
# As in the paper "Adversarial RL for Port-Scan Evasion".
_DEFAULT_EPISODES = 500
_HIGHEST_PORT = 65_535


@dataclass(frozen=True)
class ScanSettings:
    """The scans that a detector is tried with."""

    ports: int = 1000
    # Each number of addresses that share a scan.
    sources: Sequence[int] = (1, 8)
    # Of each learning scanner. See `agent_episodes` for None.
    episodes: int | None = None
    seed: int = 0

    def __post_init__(self) -> None:
        if not EPISODE_PROBES <= self.ports <= _HIGHEST_PORT:
            raise InputError(f"--ports is {self.ports}. Give {EPISODE_PROBES} to {_HIGHEST_PORT:,}.")
        if self.episodes is not None and self.episodes < 0:
            raise InputError(f"--episodes is {self.episodes}. Give 0 or more.")
        if not self.sources or not all(1 <= count <= self.ports for count in self.sources):
            raise InputError(f"{self.ports:,} ports are too few for so many sources. Lower --sources.")
        if self.episodes:
            require("stable_baselines3", "A learning scanner")

    @property
    def jobs(self) -> list[Job]:
        """One scan for each number of sources."""
        return [Job(self.ports, count) for count in sorted(set(self.sources))]

    @property
    def agent_episodes(self) -> int:
        """`episodes`, or by default the paper's number where the agents' libraries are installed, else 0."""
        if self.episodes is not None:
            return self.episodes
        return _DEFAULT_EPISODES if attackers.has_agents() else 0

    def record(self, detector: ScanDetector) -> ScanSetup:
        """What the results of an audit and of a hardening share."""
        lacks_agents = self.episodes is None and not self.agent_episodes
        return {
            "version": version("redan"),
            "detector": detector.title,
            "digest": hashlib.sha256(detector.pack()).hexdigest(),
            "limits": asdict(detector.limits) if detector.limits else None,
            "ports": self.ports,
            "sources": [job.sources for job in self.jobs],
            "episodes": self.agent_episodes,
            "seed": self.seed,
            "days": BENIGN_DAYS,
            "notes": [attackers.NO_AGENTS] if lacks_agents else [],
        }


def audit(
    detector: ScanDetector,
    settings: ScanSettings,
    agents: Sequence[str] = (),
    visibilities: Sequence[str] = (),
    weight: float = 1.0,
    progress: Progress = no_progress,
) -> ScanAuditRecord:
    """The record for `redan.scan_audit`, which fills in "command". The default agent is a black-box DQN."""
    for given, known, option in ((agents, AGENTS, "--agent"), (visibilities, VISIBILITIES, "--visibility")):
        if unknown := [name for name in given if name not in known]:
            hint = suggestion(unknown[0], known)
            raise InputError(f"{option} is {unknown[0]!r}.{hint} Give {', '.join(known)}.")
    if not 0 <= weight <= 100:
        raise InputError(f"--weight is {weight}. Give a number from 0 to 100; the paper's is 1.")
    seed = settings.seed
    episodes = settings.agent_episodes
    if (agents or visibilities) and not episodes:
        require("stable_baselines3", "A learning scanner")
        raise InputError("--episodes 0 leaves the agents out. Drop it, or drop --agent and --visibility.")

    def scanners_for(job: Job) -> Iterator[NamedScanner]:
        yield attackers.plain_scanner(job)
        if episodes:
            for agent, visibility in dict.fromkeys(product(agents or ["dqn"], visibilities or ["black"])):
                yield attackers.paper_agent(
                    detector,
                    job,
                    seed,
                    episodes,
                    agent=agent,
                    visibility=visibility,
                    weight=weight,
                    progress=progress,
                )
            yield attackers.knowing_agent(detector, job, seed, episodes, progress)
        progress(f"Planning, sources: {job.sources}", 0, 1)
        yield attackers.paper_planner(detector, job, seed)
        yield attackers.planner(detector, job, seed)

    with threadpool_limits(1):
        return {
            "format": FORMAT,
            "kind": "scan-audit",
            **settings.record(detector),
            "attacks": [
                scanner.against(detector, seed) for job in settings.jobs for scanner in scanners_for(job)
            ],
            "unbounded": unbounded_attacks(detector, settings),
            "false_alarms": false_alerts(detector, BENIGN_DAYS),
            "revealed": learning.probe_outcomes(),
            "command": [],
        }


def unbounded_attacks(detector: ScanDetector, settings: ScanSettings) -> list[ScanAttack]:
    """The results of the planners that may wait for hours, or spread over many hosts."""
    return [
        scanner.against(detector, settings.seed)
        for job in settings.jobs
        for scanner in attackers.unrestricted_planners(detector, job, settings.seed)
    ]
