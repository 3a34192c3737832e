"""Scanners against scan detectors, on simulated traffic: python -m benchmarks scanners [--model KIND]."""

import argparse
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from threadpoolctl import threadpool_limits

from benchmarks.support.common import print_row
from redan.scan import training
from redan.scan.detection.verdicts import AlarmLimits
from redan.scan.detector import ScanDetector
from redan.scan.environment import ScanEnv
from redan.scan.scanners import attackers
from redan.scan.scans import Job


def processor_time(job: Callable[[], Any]) -> tuple[Any, float]:
    began = time.process_time()
    return job(), time.process_time() - began


def steps_a_second(detector: ScanDetector, episodes: int = 1000) -> float:
    env = ScanEnv(detector, range(154))
    actions = np.random.default_rng(0).integers(env.action_space.n, size=(episodes, env.length))

    def play() -> None:
        for seed, episode in enumerate(actions.tolist()):
            env.reset(seed=seed)
            for action in episode:
                env.step(action)

    return actions.size / processor_time(play)[1]


def main() -> None:
    threadpool_limits(1)
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="xgboost", choices=["trees", "xgboost", "mlp", "cnn"])
    parser.add_argument("--episodes", type=int, default=500)
    options = parser.parse_args()
    plain = training.fit(training.simulate(), options.model, hardened=False)
    hardened = replace(plain, limits=AlarmLimits())
    # Imports and compilation are nobody's time.
    attackers.paper_agent(plain, Job(), 0, 8)
    attackers.planner(hardened, Job(20), 0)

    print_row([plain.description, "simulator steps a second", "false alarms per host and day"], header=True)
    for name, detector in (("plain", plain), ("hardened", hardened)):
        print_row([name, f"{steps_a_second(detector):,.0f}", f"{training.false_alerts(detector, 7):.3f}"])
    print()
    head = [
        "detector",
        "sources",
        "attacker",
        "ports per source, of 1,000",
        "of 20",
        "an hour",
        "CPU seconds",
    ]
    print_row(head, header=True)
    for sources in (1, 8):
        for name, detector, make in (
            ("plain", plain, partial(attackers.paper_agent, episodes=options.episodes)),
            ("plain", plain, attackers.paper_planner),
            ("plain", plain, attackers.planner),
            ("hardened", hardened, partial(attackers.paper_agent, episodes=options.episodes)),
            ("hardened", hardened, attackers.planner),
        ):
            attacker, seconds = processor_time(partial(make, detector, Job(1000, sources), 0))
            found = attacker.against(detector, 0)
            figures = (f"{found[key]:,.1f}" for key in ("resolved", "in_episode", "per_hour"))
            print_row([name, sources, attacker.name, *figures, f"{seconds:.2f}"])
