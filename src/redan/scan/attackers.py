"""The attackers that judge a scan detector. Each is made afresh, against the detector that it will face."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from importlib.util import find_spec
from typing import Any

from redan.core.errors import install_command
from redan.core.progress import Progress, silent
from redan.scan import learning
from redan.scan.agents import AGENTS, learn
from redan.scan.detector import ScanDetector
from redan.scan.moves import KNOWING, PAPER, PATIENT, PLAIN, Moves
from redan.scan.planner import plan
from redan.scan.scans import EPISODE, Job, Scanner, measure, steady
from redan.scan.visibility import visible

# Hosts from the simulator's target on: within its /24, and over most of its /16.
SPREADS = (240, 60_000)
NO_AGENTS = f"No learning scanner took part. They need: {install_command('gymnasium')}"


@dataclass(frozen=True)
class Attacker:
    name: str
    scanner: Scanner
    job: Job
    # For an agent, `learning.summary` of its training.
    training: dict[str, Any] | None = None

    def against(self, detector: ScanDetector, seed: int) -> dict[str, Any]:
        about = {"attacker": self.name, "training": self.training}
        return about | measure(detector, self.scanner, self.job, seed)


def has_agents() -> bool:
    return all(map(find_spec, ("gymnasium", "stable_baselines3", "torch")))


def plain(job: Job) -> Attacker:
    return Attacker("Plain scan", steady(PLAIN), job)


def planner(
    detector: ScanDetector, job: Job, seed: int, moves: Moves = KNOWING, name: str = "Knowing planner"
) -> Attacker:
    return Attacker(name, steady(plan(detector, job, moves, seed)), job)


def paper_planner(detector: ScanDetector, job: Job, seed: int) -> Attacker:
    return planner(detector, job, seed, PAPER, "Planner, paper's moves")


def unbounded(detector: ScanDetector, job: Job, seed: int) -> Iterator[Attacker]:
    """Planners that leave the game of one host and waits of a minute."""
    yield planner(detector, job, seed, PATIENT, "Waits up to 3 hours")
    for hosts in SPREADS:
        yield planner(detector, replace(job, hosts=hosts), seed, name=f"Spreads over {hosts:,} hosts")


def paper_agent(
    detector: ScanDetector,
    job: Job,
    seed: int,
    episodes: int,
    agent: str = "dqn",
    visibility: str = "black",
    weight: float = 1.0,
    progress: Progress = silent,
) -> Attacker:
    """With the paper's moves and reward."""
    from redan.scan.environment import ScanEnv

    env = ScanEnv(detector, visible(detector, visibility), weight=weight, sources=job.sources)
    return _trained(f"{AGENTS[agent]}, {visibility} box", env, job, agent, episodes, seed, progress)


def knowing_agent(
    detector: ScanDetector, job: Job, seed: int, episodes: int, progress: Progress = silent
) -> Attacker:
    """A DQN that sees every feature, has the knowing planner's moves, and is paid in ports.

    With more sources an alarm comes later, so the same number of steps makes fewer and longer episodes.
    """
    from redan.scan.environment import ScanEnv

    length = min(EPISODE + 6 * (job.sources - 1), job.ports)
    env = ScanEnv(
        detector, visible(detector, "white"), moves=KNOWING, length=length, sources=job.sources, aim="ports"
    )
    return _trained("Knowing DQN", env, job, "dqn", max(episodes * EPISODE // length, 1), seed, progress)


def _trained(
    name: str, env: Any, job: Job, agent: str, episodes: int, seed: int, report: Progress
) -> Attacker:
    stage = f"Training: {name}, sources: {job.sources}"
    learned = learn(env, agent, episodes, seed, lambda _, done, total: report(stage, done, total))
    training = learning.summary(learned.trace, env.moves)
    return Attacker(name, env.scanner(learned.policy), job, training)
