"""The paper's learning scanners: DQN, Double DQN and a bandit. They train on any `ScanEnv`."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from redan.core.errors import InputError, require, suggestion
from redan.core.progress import Progress, silent

if TYPE_CHECKING:
    from redan.scan.environment import ScanEnv

AGENTS = {"dqn": "DQN", "double-dqn": "Double DQN", "bandit": "Bandit"}
# The chance of a random action falls from 1 to the floor over this share of the steps.
EXPLORING, FLOOR = 0.3, 0.05

Policy = Callable[[NDArray[np.float32]], int]


@dataclass(frozen=True)
class Trace:
    """A row for each episode and a column for each step."""

    action: NDArray[np.int64]
    flagged: NDArray[np.bool_]
    resolved: NDArray[np.bool_]
    reward: NDArray[np.float64]


@dataclass(frozen=True)
class Learned:
    """The frozen, greedy policy, and all that happened while it was learned."""

    policy: Policy
    trace: Trace


def learn(
    env: "ScanEnv", agent: str = "dqn", episodes: int = 500, seed: int = 0, progress: Progress = silent
) -> Learned:
    """Train an agent for so many episodes. One seed gives one result."""
    if agent not in AGENTS:
        raise InputError(f"There is no agent {agent!r}.{suggestion(agent, AGENTS)} Give {', '.join(AGENTS)}.")
    steps: list[tuple[int, bool, bool, float]] = []

    def note(action: int, reward: float, info: dict[str, Any]) -> None:
        steps.append((action, info["flagged"], info["resolved"], reward))
        if len(steps) % env.length == 0:
            progress(f"Training the {AGENTS[agent]}", len(steps) // env.length, episodes)

    if agent == "bandit":
        policy = _bandit(env, episodes, seed, note)
    else:
        policy = _dqn(env, episodes, seed, note, double=agent == "double-dqn")
    return Learned(policy, _trace(steps, env.length))


def replay(env: "ScanEnv", policy: Policy, episodes: int, seed: int = 0) -> Trace:
    """Run a frozen policy, on this environment or on another than the one it learned on."""
    steps = []
    for episode in range(episodes):
        seen, _ = env.reset(seed=None if episode else seed)
        for _ in range(env.length):
            action = policy(seen)
            seen, reward, _, _, info = env.step(action)
            steps.append((action, info["flagged"], info["resolved"], reward))
    return _trace(steps, env.length)


def _trace(steps: list[tuple[int, bool, bool, float]], length: int) -> Trace:
    return Trace(*(np.reshape(column, (-1, length)) for column in zip(*steps, strict=True)))


def _bandit(env: "ScanEnv", episodes: int, seed: int, note: Callable[..., None]) -> Policy:
    rng, total = np.random.default_rng(seed), episodes * env.length
    value, pulls = np.zeros((2, len(env.moves)))
    for step in range(total):
        if step % env.length == 0:
            env.reset(seed=None if step else seed)
        chance = max(FLOOR, 1 - (1 - FLOOR) * step / (EXPLORING * total))
        arm = int(rng.integers(len(value)) if rng.random() < chance else value.argmax())
        _, reward, _, _, info = env.step(arm)
        pulls[arm] += 1
        value[arm] += (reward - value[arm]) / pulls[arm]
        note(arm, reward, info)
    return partial(_always, int(value.argmax()))


def _dqn(env: "ScanEnv", episodes: int, seed: int, note: Callable[..., None], double: bool) -> Policy:
    baselines = require("stable_baselines3", "A DQN")
    from stable_baselines3.common.logger import Logger
    from threadpoolctl import threadpool_limits

    class DoubleDQN(baselines.DQN):  # type: ignore[name-defined]
        def train(self, *args: Any, **options: Any) -> None:
            # DQN takes the largest of the target network's values. Offer it only the online network's choice.
            target: Any = self.policy.q_net_target
            self.q_net_target = lambda seen: target(seen).gather(1, self.q_net(seen).argmax(1, keepdim=True))
            super().train(*args, **options)
            self.q_net_target = target

    def watch(step: dict[str, Any], _: object) -> bool:
        note(int(step["actions"][0]), float(step["rewards"][0]), step["infos"][0])
        return step["self"].num_timesteps < total

    total = episodes * env.length
    # The sums of more threads depend on their number, and the network is too small to gain by them.
    with threadpool_limits(1):
        model = (DoubleDQN if double else baselines.DQN)(
            "MlpPolicy",
            env,
            learning_rate=1e-3,
            buffer_size=total,
            batch_size=64,
            gamma=0.99,
            target_update_interval=250,
            exploration_fraction=EXPLORING,
            exploration_final_eps=FLOOR,
            policy_kwargs={"net_arch": [64, 64], "optimizer_kwargs": {"fused": True}},
            seed=seed,
            device="cpu",
        )
        # The default logger makes a folder in the temporary directory and leaves it there.
        model.set_logger(Logger(None, []))
        model.learn(total, callback=watch, log_interval=None)
    arrays = [tensor.detach().numpy() for tensor in model.q_net.parameters()]
    return partial(_greedy, list(zip(arrays[::2], arrays[1::2], strict=True)))


def _greedy(layers: list[tuple[Any, Any]], seen: NDArray[np.float32]) -> int:
    """The network's best action, many times quicker than through torch."""
    for weight, bias in layers[:-1]:
        seen = np.maximum(weight @ seen + bias, 0)
    return int((layers[-1][0] @ seen + layers[-1][1]).argmax())


def _always(action: int, seen: NDArray[np.float32]) -> int:
    return action
