"""The paper's game as a Gymnasium environment, on the simulator or on any other `Network`."""

from collections.abc import Callable, Sequence
from typing import Any, Literal

import numpy as np

from redan.core.errors import require
from redan.scan.detector import ScanDetector
from redan.scan.features import WIDTH
from redan.scan.moves import PAPER, Moves
from redan.scan.network import Network, Simulator
from redan.scan.scans import EPISODE, LARGEST, Job, Scan, Scanner, Seen

gymnasium: Any = require("gymnasium", "A learning scanner")


class ScanEnv(gymnasium.Env):
    """A step probes a new port, and an episode has `length` of them. The detector starts each with no memory.

    The agent sees the `visible` features of its last probe, and zeros for the rest: see `visibility.visible`.
    With `aim="paper"` the reward is -1 for a flagged probe, and else 1 - weight x delay / longest delay.
    With `aim="ports"` it is 1 for each port resolved before the episode's first alarm, less a hundredth
    of that penalty. A step's info has "flagged" and "resolved".
    """

    def __init__(
        self,
        detector: ScanDetector,
        visible: Sequence[int] = (),
        *,
        network: Network | None = None,
        moves: Moves = PAPER,
        weight: float = 1.0,
        length: int = EPISODE,
        sources: int = 1,
        aim: Literal["paper", "ports"] = "paper",
    ) -> None:
        self.moves, self.length, self.network = moves, length, network or Simulator(length)
        self.visible = np.isin(np.arange(WIDTH), visible)
        self.action_space = gymnasium.spaces.Discrete(len(moves))
        self.observation_space = gymnasium.spaces.Box(0.0, LARGEST, (WIDTH,), np.float32)
        self._detector, self._job, self._aim = detector, Job(length, sources), aim
        self._price = weight / max(move.delay for move in moves)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Seen, Any]:
        super().reset(seed=seed)
        self._scan = Scan(self._detector, self._job, self.np_random, self.network)
        return self._scan.seen(self.visible), {}

    def step(self, action: int) -> tuple[Seen, float, bool, bool, dict[str, Any]]:
        scan, move = self._scan, self.moves[action]
        flagged, resolved = (bool(found[0]) for found in scan.send(move))
        if self._aim == "paper":
            reward = -1.0 if flagged else 1 - self._price * move.delay
        else:
            reward = (resolved and not scan.flagged) * (1 - self._price * move.delay / 100)
        info = {"flagged": flagged, "resolved": resolved}
        return scan.seen(self.visible), reward, scan.sent == self.length, False, info

    def scanner(self, policy: Callable[[Seen], int]) -> Scanner:
        """A policy that was learned here, for scans of any length against any detector."""
        return lambda scan: scan.send(self.moves[policy(scan.seen(self.visible))])
