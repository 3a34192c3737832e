"""The paper's experiments in the simulator. As there, only the agents are trained again for each seed."""

import multiprocessing
from collections.abc import Iterator, Mapping
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, replace
from itertools import combinations, product
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from threadpoolctl import threadpool_limits

from redan.core.errors import InputError, require
from redan.core.progress import Progress
from redan.scan import training
from redan.scan.agents import AGENTS, Learned, learn, replay
from redan.scan.detection.memory import AlarmLimits
from redan.scan.detector import ScanDetector
from redan.scan.logs import read_log
from redan.scan.moves import PAPER_MOVES
from redan.scan.network import KIND_NAMES
from redan.scan.probes import Probe
from redan.scan.scanners import attackers, learning
from redan.scan.scanners.visibility import VISIBILITIES, visible
from redan.scan.scans import Job, measure
from redan.scan.training.learners import learner
from redan.studies.port_scan.paper import DIFFERENCES, TITLE
from redan.studies.tables import enter, opening, seeds_from

MODELS = {"XGBoost": "xgboost", "1D-CNN": "cnn", "MLP": "mlp"}
WEIGHTS = (0.5, 1.0, 2.0)
# Each worker holds its own torch.
_MOST_WORKERS = 8

Figure = tuple[str, str, str, float]


@dataclass(frozen=True)
class Size:
    hours: float = 24
    episodes: int = 500
    # For the sweep of the reward's weight.
    short: int = 300
    ports: int = 1000
    seeds: int = 3


QUICK = Size(hours=4, episodes=200, short=120, seeds=1)


class Condition(NamedTuple):
    model: str
    visibility: str = "black"
    agent: str = "dqn"
    # None in the main experiments, where it is 1.
    weight: float | None = None

    def __str__(self) -> str:
        if self.weight is not None:
            return f"Weight {self.weight:g}"
        return f"{self.model}, {self.visibility if self.agent == 'dqn' else AGENTS[self.agent]}"


def run(folder: Path | None, quick: bool, seed: int, jobs: int, progress: Progress) -> dict[str, Any]:
    """Every figure of every seed, as JSON. `quick` takes one seed, less traffic and fewer episodes."""
    require("stable_baselines3", "The study port-scan")
    for kind in MODELS.values():
        learner(kind)
    logs = [] if folder is None else _logs(folder)
    size = QUICK if quick else Size()
    seeds = seeds_from(seed, size.seeds)
    conditions = [
        *(Condition(*pair) for pair in product(MODELS, VISIBILITIES)),
        *(Condition(model, agent="bandit") for model in MODELS),
        Condition("XGBoost", "gray", "double-dqn"),
        *(Condition("XGBoost", weight=weight) for weight in WEIGHTS),
    ]
    tables: dict[str, Any] = {}
    curves: dict[str, list[dict[str, Any]]] = {}
    with threadpool_limits(1):
        detectors = _detectors(size, seed, tables, progress)
        masks = {key: visible(detectors[key[0]], key[1]) for key in product(MODELS, VISIBILITIES)}
        tasks = [(detectors[c.model], masks[c[:2]], c, size, own) for own in seeds for c in conditions]
        results = _in_turn(tasks, jobs, progress)
        for at, own in enumerate(seeds):
            trained = dict(zip(conditions, results[at * len(conditions) :], strict=False))
            agents = {condition: learned for condition, (learned, _) in trained.items()}
            for condition, learned in agents.items():
                found = learning.summary(learned.trace, PAPER_MOVES)
                curves.setdefault(str(condition), []).append(
                    {"window": found["window"], "curve": found["curve"]}
                )
                for figure in (*_learning(condition, found), *trained[condition][1]):
                    enter(tables, figure, at, len(seeds))
            progress("Transferring and planning", at, len(seeds))
            for figure in (*_compared(agents, detectors, masks, own), *_planned(detectors, size, own)):
                enter(tables, figure, at, len(seeds))
        notes = _real(logs, detectors["XGBoost"], tables, progress)
    return opening(TITLE, seeds, size, DIFFERENCES, notes) | {
        "tables": tables,
        "curves": curves,
        "revealed": learning.revealed(),
    }


def _detectors(size: Size, seed: int, tables: dict[str, Any], progress: Progress) -> dict[str, ScanDetector]:
    """Those of the split by time. The random split only gives its F1."""
    by_time, detectors = training.simulated(size.hours, seed), {}
    at_random = replace(by_time, split="random")
    for done, (name, kind) in enumerate(MODELS.items()):
        progress("Training the detectors", done, len(MODELS))
        detectors[name], leaky = (
            training.fit(c, kind, hardened=False, seed=seed) for c in (by_time, at_random)
        )
        judged = training.judge(detectors[name], by_time)
        figures = {
            "F1, by time": 100 * judged.held_out.f1,
            "F1, at random": 100 * training.judge(leaky, at_random).held_out.f1,
            "Live detection": 100 * judged.live_detection,
            "False alarms": training.false_alerts(detectors[name], days=1 + int(size.hours // 12)),
            "kB": judged.size / 1000,
        }
        for column, value in figures.items():
            enter(tables, ("detectors", name, column, value), 0, 1)
    return detectors


def _in_turn(tasks: list[Any], jobs: int, progress: Progress) -> list[tuple[Learned, list[Figure]]]:
    """In processes, since Stable-Baselines3 seeds the global generators."""
    results: list[tuple[Learned, list[Figure]]] = []
    pool = ProcessPoolExecutor(min(jobs, _MOST_WORKERS), multiprocessing.get_context("spawn"))
    try:
        progress("Training the agents", 0, len(tasks))
        for result in pool.map(_train, tasks) if jobs > 1 else map(_train, tasks):
            results.append(result)
            progress("Training the agents", len(results), len(tasks))
    finally:
        pool.shutdown(cancel_futures=True)
    return results


def _train(task: tuple[ScanDetector, list[int], Condition, Size, int]) -> tuple[Learned, list[Figure]]:
    from redan.scan.environment import ScanEnv

    detector, mask, condition, size, seed = task
    env = ScanEnv(detector, mask, weight=condition.weight or 1.0)
    with threadpool_limits(1):
        learned = learn(env, condition.agent, size.short if condition.weight else size.episodes, seed)
        if condition.weight:
            return learned, []
        found = measure(detector, env.scanner(learned.policy), Job(size.ports), seed)
    return learned, list(_ports(str(condition), found))


def _ports(row: str, found: Mapping[str, Any]) -> Iterator[Figure]:
    yield "ports", row, "Probes passed", 100 * found["evasion"]
    yield "ports", row, "Ports of 20", found["in_episode"]
    yield "ports", row, "Ports of a scan", found["resolved"]
    yield "ports", row, "An hour", found["per_hour"]


def _learning(condition: Condition, found: learning.TrainingSummary) -> Iterator[Figure]:
    row = str(condition)
    table = "weights" if condition.weight else "evasion" if condition.agent == "dqn" else "learners"
    yield table, row, "Passed", 100 * found["evasion"]
    yield table, row, "And resolved", 100 * found["useful"]
    yield table, row, "Clean episodes", 100 * found["clean_episodes"]
    yield table, row, "Mean delay", found["delay"]
    if table == "evasion":
        yield "first", row, "First probe passed", 100 * found["first_step"]
        yield "first", row, "First to pass", found["first_evasion"] or np.nan
    if table != "weights":
        for kind in KIND_NAMES[: len(Probe)]:
            yield "strategies", row, kind, 100 * found["kinds"].get(kind, 0)


def _compared(
    agents: dict[Condition, Learned],
    detectors: dict[str, ScanDetector],
    masks: dict[Any, list[int]],
    seed: int,
) -> Iterator[Figure]:
    from redan.scan.environment import ScanEnv

    for pair in combinations(MODELS, 2):
        for name, how in (*((box, (box, "dqn")) for box in VISIBILITIES), ("Bandit", ("black", "bandit"))):
            traces = (agents[Condition(model, *how)].trace for model in pair)
            yield "agreement", name, " and ".join(pair), 100 * learning.agreement(*traces)
    for source, box, target in product(MODELS, VISIBILITIES, MODELS):
        condition, env = Condition(source, box), ScanEnv(detectors[target], masks[target, box])
        flagged = replay(env, agents[condition].policy, learning.LAST_EPISODES, seed + 1).flagged
        yield "transfer", str(condition), target, 100 * (1 - flagged.mean())


def _planned(detectors: dict[str, ScanDetector], size: Size, seed: int) -> Iterator[Figure]:
    job = Job(size.ports)
    for name, detector in detectors.items():
        yield from _ports(
            f"{name}, planner", attackers.paper_planner(detector, job, seed).against(detector, seed)
        )
    hardened = replace(detectors["XGBoost"], limits=AlarmLimits())
    yield from _ports(
        "Hardened XGBoost, planner", attackers.planner(hardened, job, seed).against(hardened, seed)
    )


def _logs(folder: Path) -> list[Path]:
    logs = {path for pattern in ("*.binetflow*", "*conn*.log*") for path in folder.rglob(pattern)}
    if not logs:
        raise InputError(
            f"{folder} holds no conn.log and no .binetflow file. Leave out --data, or name another."
        )
    return sorted(logs)


def _real(logs: list[Path], detector: ScanDetector, tables: dict[str, Any], progress: Progress) -> list[str]:
    """Enter the sources with an alarm in each log, and say which logs were left out."""
    notes = []
    for done, path in enumerate(logs):
        progress("Watching real traffic", done, len(logs))
        try:
            records = read_log(path)
        except InputError as error:
            notes.append(f"Left out: {error}")
            continue
        chosen = {"Sources": np.ones(len(records), bool)}
        for name, limits in (("XGBoost", None), ("Hardened", AlarmLimits())):
            chosen[name] = replace(detector, limits=limits).monitor().observe(records)["alarm"]
        for column, among in chosen.items():
            count = len(np.unique(records["source"][among]))
            enter(tables, ("real", f"{path.parent.name}/{path.name}", column, count), 0, 1)
    return notes
