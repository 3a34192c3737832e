"""The task of the paper "Adversarial RL for Port-Scan Evasion" for Gymnasium, on any `Network`."""

from collections.abc import Callable, Sequence
from typing import Any, Literal

import numpy as np

from redan.core.errors import require
from redan.scan.detector import ScanDetector
from redan.scan.features import WIDTH
from redan.scan.moves import PAPER_MOVES, MoveSet
from redan.scan.network import Network, Simulator
from redan.scan.scans import EPISODE_PROBES, MAX_FEATURE, Job, Observation, Scan, Scanner

gymnasium: Any = require("gymnasium", "A learning scanner")


class ScanEnv(gymnasium.Env):
    """Each step probes a new port. The detector starts each episode with no memory.

    A step's info has "flagged" and "resolved".

    Args:
        detector: What the agent must get past.
        visible: The features of its last probe that it sees; the rest are 0. See `scanners.visibility`.
        network: Where the probes go. By default, to the simulator.
        moves: The actions.
        weight: Of delay in the reward. A move's penalty is weight x delay / the longest delay.
        length: The probes in an episode.
        sources: The addresses that take turns.
        aim: With "paper" the reward is -1 for a flagged probe, and otherwise 1 less the penalty. With "ports"
            it is 1 for each port resolved before the episode's first alarm, less a hundredth of the penalty.
    """

    def __init__(
        self,
        detector: ScanDetector,
        visible: Sequence[int] = (),
        *,
        network: Network | None = None,
        moves: MoveSet = PAPER_MOVES,
        weight: float = 1.0,
        length: int = EPISODE_PROBES,
        sources: int = 1,
        aim: Literal["paper", "ports"] = "paper",
    ) -> None:
        self.moves = moves
        self.length = length
        self.network = network or Simulator(length)
        self.visible = np.isin(np.arange(WIDTH), visible)
        self.action_space = gymnasium.spaces.Discrete(len(moves))
        self.observation_space = gymnasium.spaces.Box(0.0, MAX_FEATURE, (WIDTH,), np.float32)
        self._detector = detector
        self._job = Job(ports=length, sources=sources)
        self._aim = aim
        self._penalty_per_second = weight / max(move.delay for move in moves)

    def reset(
        self, *, seed: int | None = None, options: dict[str, object] | None = None
    ) -> tuple[Observation, dict[str, bool]]:
        """Begin an episode on a new target, as Gymnasium's `Env.reset` does."""
        super().reset(seed=seed)
        self._scan = Scan(self._detector, self._job, self.np_random, self.network)
        return self._scan.observation(self.visible), {}

    def step(self, action: int) -> tuple[Observation, float, bool, bool, dict[str, bool]]:
        """Make the move at position `action`, as Gymnasium's `Env.step` does."""
        scan = self._scan
        move = self.moves[action]
        flagged, resolved = (bool(outcome[0]) for outcome in scan.send(move))
        penalty = self._penalty_per_second * move.delay
        if self._aim == "paper":
            reward = -1.0 if flagged else 1 - penalty
        else:
            reward = 1 - penalty / 100 if resolved and not scan.flagged else 0.0
        terminated = scan.sent == self.length
        return (
            scan.observation(self.visible),
            reward,
            terminated,
            False,
            {"flagged": flagged, "resolved": resolved},
        )

    def scanner(self, policy: Callable[[Observation], int]) -> Scanner:
        """A `policy` that was learned here, as a scanner for scans of any length against any detector."""
        return lambda scan: scan.send(self.moves[policy(scan.observation(self.visible))])
