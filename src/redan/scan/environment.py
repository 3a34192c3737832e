"""The paper's game as a Gymnasium environment, on the simulator or on any other `Network`."""

from collections.abc import Sequence
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from redan.core.errors import require
from redan.scan.detector import ScanDetector
from redan.scan.features import WIDTH
from redan.scan.moves import PAPER, Moves
from redan.scan.network import PORTS, Network, Simulator, resolves

gymnasium: Any = require("gymnasium", "A learning scanner", "redan[agents]")

Seen = NDArray[np.float32]
# Features are shares and logarithms, so none of a scanner's comes near this.
_LARGEST = 50.0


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
        length: int = 20,
        sources: int = 1,
        aim: Literal["paper", "ports"] = "paper",
    ) -> None:
        self.moves, self.length = moves, length
        self.network = network or Simulator(length)
        self.action_space = gymnasium.spaces.Discrete(len(moves))
        self.observation_space = gymnasium.spaces.Box(0.0, _LARGEST, (WIDTH,), np.float32)
        self._monitor, self._sources, self._aim = detector.monitor(), sources, aim
        self._mask = np.isin(np.arange(WIDTH), visible)
        self._price = weight / max(move.delay for move in moves)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Seen, Any]:
        super().reset(seed=seed)
        rng = self.np_random
        self.network.reset(rng)
        self._ports = (1 + rng.permutation(max(PORTS, self.length))[: self.length]).tolist()
        self._monitor.reset(int(rng.integers(2**62)))
        self._step, self._caught = 0, False
        return np.zeros(WIDTH, np.float32), {}

    def step(self, action: int) -> tuple[Seen, float, bool, bool, dict[str, Any]]:
        move, flagged = self.moves[action], False
        for sent in move.sends():
            record = self.network.probe(self._step % self._sources, self._ports[self._step], *sent)
            flagged |= bool(self._monitor.observe(record)["alarm"][0])
        self._step += 1
        self._caught |= flagged
        resolved = bool(resolves(move.kind, record)[0])
        if self._aim == "paper":
            reward = -1.0 if flagged else 1 - self._price * move.delay
        else:
            reward = (resolved and not self._caught) * (1 - self._price * move.delay / 100)
        seen = np.clip(self._monitor.features * self._mask, 0, _LARGEST, dtype=np.float32)
        return seen, reward, self._step == self.length, False, {"flagged": flagged, "resolved": resolved}
