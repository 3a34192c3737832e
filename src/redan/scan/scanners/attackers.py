"""The scanners that judge a scan detector. Each is made afresh, against the detector that it will face."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from importlib.util import find_spec
from typing import TYPE_CHECKING

from redan.core.errors import install_command
from redan.core.progress import Progress, no_progress
from redan.scan.agents import AGENTS, learn
from redan.scan.detector import ScanDetector
from redan.scan.moves import KNOWING_MOVES, PAPER_MOVES, PATIENT_MOVES, PLAIN_MOVE, MoveSet
from redan.scan.scanners import learning
from redan.scan.scanners.planner import plan
from redan.scan.scanners.visibility import visible_features
from redan.scan.scans import EPISODE_PROBES, Job, Scanner, ScannerMetrics, measure, steady_scanner

if TYPE_CHECKING:
    from redan.scan.environment import ScanEnv

# The hosts that a wide scan spreads over, from the simulator's target on: its /24, and most of its /16.
_SPREADS = (240, 60_000)
# With more sources an alarm comes later, so a knowing agent's episode has this many more probes for each.
_PROBES_PER_SOURCE = 6
NO_AGENTS = f"No learning scanner took part. They need: {install_command('gymnasium')}"


class ScanAttack(ScannerMetrics):
    """A scanner's entry in a result."""

    attacker: str
    training: learning.TrainingSummary | None


@dataclass(frozen=True)
class NamedScanner:
    """A scanner that is ready for its job."""

    name: str
    scanner: Scanner
    job: Job
    # For an agent, `learning.summary` of its training.
    training: learning.TrainingSummary | None = None

    def against(self, detector: ScanDetector, seed: int) -> ScanAttack:
        """How it does against `detector`, on targets drawn from `seed`."""
        metrics = measure(detector, self.scanner, self.job, seed)
        return {"attacker": self.name, "training": self.training, **metrics}


def has_agents() -> bool:
    """Whether the learning scanners' libraries are installed."""
    return all(map(find_spec, ("gymnasium", "stable_baselines3", "torch")))


def plain_scanner(job: Job) -> NamedScanner:
    """An ordinary SYN scan, which does not adapt."""
    return NamedScanner("Plain scan", steady_scanner(PLAIN_MOVE), job)


def planner(
    detector: ScanDetector, job: Job, seed: int, moves: MoveSet = KNOWING_MOVES, name: str = "Knowing planner"
) -> NamedScanner:
    """The scanner that repeats the best of `moves`, as `planner.plan` finds it."""
    return NamedScanner(name, steady_scanner(plan(detector, job, moves, seed)), job)


def paper_planner(detector: ScanDetector, job: Job, seed: int) -> NamedScanner:
    """The planner, held to the moves of the paper "Adversarial RL for Port-Scan Evasion"."""
    return planner(detector, job, seed, PAPER_MOVES, "Planner, paper's moves")


def unrestricted_planners(detector: ScanDetector, job: Job, seed: int) -> Iterator[NamedScanner]:
    """The planners that are not held to one host, or to waits of a minute."""
    yield planner(detector, job, seed, PATIENT_MOVES, "Waits up to 3 hours")
    for hosts in _SPREADS:
        yield planner(detector, replace(job, hosts=hosts), seed, name=f"Spreads over {hosts:,} hosts")


def paper_agent(
    detector: ScanDetector,
    job: Job,
    seed: int,
    episodes: int,
    agent: str = "dqn",
    visibility: str = "black",
    weight: float = 1.0,
    progress: Progress = no_progress,
) -> NamedScanner:
    """An agent trained with the paper's moves and reward. The options are those of `evaluation.audit`."""
    from redan.scan.environment import ScanEnv

    env = ScanEnv(detector, visible_features(detector, visibility), weight=weight, sources=job.sources)
    return _train_scanner(f"{AGENTS[agent]}, {visibility} box", env, job, agent, episodes, seed, progress)


def knowing_agent(
    detector: ScanDetector, job: Job, seed: int, episodes: int, progress: Progress = no_progress
) -> NamedScanner:
    """A DQN that sees every feature, has the knowing planner's moves, and is rewarded for ports.

    It takes as many steps as in so many of the paper's `episodes`. With more sources, those make fewer and
    longer ones.
    """
    from redan.scan.environment import ScanEnv

    length = min(EPISODE_PROBES + _PROBES_PER_SOURCE * (job.sources - 1), job.ports)
    env = ScanEnv(
        detector,
        visible_features(detector, "white"),
        moves=KNOWING_MOVES,
        length=length,
        sources=job.sources,
        aim="ports",
    )
    return _train_scanner(
        "Knowing DQN", env, job, "dqn", max(episodes * EPISODE_PROBES // length, 1), seed, progress
    )


def _train_scanner(
    name: str, env: "ScanEnv", job: Job, agent: str, episodes: int, seed: int, progress: Progress
) -> NamedScanner:
    stage = f"Training: {name}, sources: {job.sources}"
    learned = learn(env, agent, episodes, seed, lambda _, done, total: progress(stage, done, total))
    training = learning.summary(learned.trace, env.moves)
    return NamedScanner(name, env.scanner(learned.policy), job, training)
