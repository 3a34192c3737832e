"""The scanners of the paper "Adversarial RL for Port-Scan Evasion": DQN, Double DQN and a bandit."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from redan.core.errors import InputError, require, suggestion
from redan.core.progress import Progress, no_progress

if TYPE_CHECKING:
    from redan.scan.environment import ScanEnv

AGENTS = {"dqn": "DQN", "double-dqn": "Double DQN", "bandit": "Bandit"}
# Epsilon, the chance of a random action, falls from 1 to its final value over this share of the steps.
_EXPLORATION_SHARE = 0.3
_FINAL_EPSILON = 0.05

# From an observation to an action.
Policy = Callable[[NDArray[np.float32]], int]
# Told the action, the reward and the info of each step of training.
_StepListener = Callable[[int, float, dict[str, bool]], None]
# A linear layer's weights and biases.
_LinearLayer = tuple[NDArray[np.float32], NDArray[np.float32]]


@dataclass(frozen=True)
class Trace:
    """What an agent did and met, with a row for each episode and a column for each step."""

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
    env: "ScanEnv", agent: str = "dqn", episodes: int = 500, seed: int = 0, progress: Progress = no_progress
) -> Learned:
    """Train an agent.

    Args:
        env: The environment that it learns in.
        agent: One of `AGENTS`.
        episodes: How long it trains.
        seed: One seed gives one result.
        progress: Told of each episode.
    """
    if agent not in AGENTS:
        raise InputError(f"There is no agent {agent!r}.{suggestion(agent, AGENTS)} Give {', '.join(AGENTS)}.")
    steps: list[tuple[int, bool, bool, float]] = []

    def on_step(action: int, reward: float, info: dict[str, bool]) -> None:
        steps.append((action, info["flagged"], info["resolved"], reward))
        if len(steps) % env.length == 0:
            progress(f"Training the {AGENTS[agent]}", len(steps) // env.length, episodes)

    if agent == "bandit":
        policy = _train_bandit(env, episodes, seed, on_step)
    else:
        policy = _train_dqn(env, episodes, seed, on_step, double=agent == "double-dqn")
    return Learned(policy, _trace(steps, env.length))


def replay(env: "ScanEnv", policy: Policy, episodes: int, seed: int = 0) -> Trace:
    """Run a frozen `policy` for so many `episodes` of `env`, which need not be the one that it learned in."""
    steps = []
    for episode in range(episodes):
        observation, _ = env.reset(seed=None if episode else seed)
        for _ in range(env.length):
            action = policy(observation)
            observation, reward, _, _, info = env.step(action)
            steps.append((action, info["flagged"], info["resolved"], reward))
    return _trace(steps, env.length)


def _trace(steps: list[tuple[int, bool, bool, float]], length: int) -> Trace:
    return Trace(*(np.reshape(column, (-1, length)) for column in zip(*steps, strict=True)))


def _train_bandit(env: "ScanEnv", episodes: int, seed: int, on_step: _StepListener) -> Policy:
    """An epsilon-greedy bandit with one arm for each move. It ignores the observations."""
    rng = np.random.default_rng(seed)
    total_steps = episodes * env.length
    mean_reward = np.zeros(len(env.moves))
    pulls = np.zeros(len(env.moves))
    for step in range(total_steps):
        if step % env.length == 0:
            env.reset(seed=None if step else seed)
        epsilon = max(_FINAL_EPSILON, 1 - (1 - _FINAL_EPSILON) * step / (_EXPLORATION_SHARE * total_steps))
        arm = int(rng.integers(len(mean_reward)) if rng.random() < epsilon else mean_reward.argmax())
        _, reward, _, _, info = env.step(arm)
        pulls[arm] += 1
        mean_reward[arm] += (reward - mean_reward[arm]) / pulls[arm]
        on_step(arm, reward, info)
    return partial(_constant_policy, int(mean_reward.argmax()))


def _train_dqn(env: "ScanEnv", episodes: int, seed: int, on_step: _StepListener, double: bool) -> Policy:
    """Stable-Baselines3's DQN. With `double`, it has the targets of Double DQN."""
    baselines = require("stable_baselines3", "A DQN")
    from stable_baselines3.common.logger import Logger
    from threadpoolctl import threadpool_limits

    class DoubleDQN(baselines.DQN):  # type: ignore[name-defined]
        def train(self, *args: object, **options: object) -> None:
            # DQN takes the largest of the target network's values. Offer it only the online network's choice.
            target = self.policy.q_net_target
            self.q_net_target = lambda observation: target(observation).gather(
                1, self.q_net(observation).argmax(1, keepdim=True)
            )
            super().train(*args, **options)
            self.q_net_target = target

    def after_step(step: dict[str, Any], _: object) -> bool:
        on_step(int(step["actions"][0]), float(step["rewards"][0]), step["infos"][0])
        return step["self"].num_timesteps < total_steps

    total_steps = episodes * env.length
    # The sums of more threads depend on their number, and the network is too small to gain by them.
    with threadpool_limits(1):
        model = (DoubleDQN if double else baselines.DQN)(
            "MlpPolicy",
            env,
            learning_rate=1e-3,
            buffer_size=total_steps,
            batch_size=64,
            gamma=0.99,
            target_update_interval=250,
            exploration_fraction=_EXPLORATION_SHARE,
            exploration_final_eps=_FINAL_EPSILON,
            policy_kwargs={"net_arch": [64, 64], "optimizer_kwargs": {"fused": True}},
            seed=seed,
            device="cpu",
        )
        # The default logger makes a folder in the temporary directory and leaves it there.
        model.set_logger(Logger(None, []))
        model.learn(total_steps, callback=after_step, log_interval=None)
    arrays = [tensor.detach().numpy() for tensor in model.q_net.parameters()]
    return partial(_greedy_policy, list(zip(arrays[::2], arrays[1::2], strict=True)))


def _greedy_policy(layers: list[_LinearLayer], observation: NDArray[np.float32]) -> int:
    """The Q-network's best action, worked out many times quicker than by PyTorch."""
    for weight, bias in layers[:-1]:
        observation = np.maximum(weight @ observation + bias, 0)
    weight, bias = layers[-1]
    return int((weight @ observation + bias).argmax())


def _constant_policy(action: int, observation: NDArray[np.float32]) -> int:
    return action
