"""The paper "Adversarial RL for Port-Scan Evasion", simulated: an agent learns to probe without an alarm.

Its visibility is how many of the detector's features it sees: none (black), the top 20 (gray) or all (white).
As in the paper, the detectors are trained once, and the agents again for each seed.
"""

import multiprocessing
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from functools import partial
from itertools import combinations, product
from pathlib import Path
from typing import NamedTuple

import numpy as np
from threadpoolctl import threadpool_limits
from typing_extensions import TypedDict

from redan.core.errors import InputError, require
from redan.core.progress import Progress
from redan.scan import training
from redan.scan.agents import AGENTS, Learned, learn, replay
from redan.scan.detection.verdicts import AlarmLimits
from redan.scan.detector import ScanDetector
from redan.scan.logs import read_log
from redan.scan.moves import KNOWING_MOVES, PAPER_MOVES, MoveSet
from redan.scan.network import KIND_NAMES
from redan.scan.probes import Probe
from redan.scan.scanners import attackers, learning
from redan.scan.scanners.visibility import VISIBILITIES, visible_features
from redan.scan.scans import Job, ScannerMetrics, measure
from redan.scan.training.learners import learner
from redan.studies.harness import (
    Figure,
    StudyResult,
    StudySettings,
    Tables,
    add_figures,
    common_fields,
    read_paper,
)

PAPER = read_paper("redan.studies.port_scan")
# The paper's detectors, and their kinds in `redan scan train`.
_MODELS = {"XGBoost": "xgboost", "1D-CNN": "cnn", "MLP": "mlp"}
# Each worker holds its own copy of PyTorch.
_MAX_WORKERS = 8

Detectors = dict[str, ScanDetector]
# The features that an agent sees, for each model and visibility.
VisibleFeatures = dict[tuple[str, str], list[int]]
Planner = Callable[[ScanDetector, Job, int, MoveSet], attackers.NamedScanner]


class PortScanSize(TypedDict):
    # Of simulated traffic, to train the detectors on.
    hours: float
    # An agent's episodes of training, and those in the sweep of the reward's weight.
    episodes: int
    short: int
    # In a whole scan.
    ports: int
    seeds: int


FULL = PortScanSize(hours=24, episodes=500, short=300, ports=1000, seeds=3)
QUICK = PortScanSize(hours=4, episodes=200, short=120, ports=1000, seeds=1)


class LearningCurve(TypedDict):
    """The share of probes that passed, as a moving average over `window` episodes."""

    window: int
    curve: list[float]


class PortScanResult(StudyResult):
    size: PortScanSize
    tables: Tables
    # For each condition, one from each seed.
    curves: dict[str, list[LearningCurve]]
    # The rows of `learning.revealed`.
    revealed: list[list[str]]


class AgentCondition(NamedTuple):
    """One agent to train. As text, it is the agent's row in the tables."""

    model: str
    visibility: str = "black"
    agent: str = "dqn"
    # The weight of delay in the reward, in the sweep of it. None in the main experiments, where it is 1.
    weight: float | None = None

    def __str__(self) -> str:
        if self.weight is not None:
            return f"Weight {self.weight:g}"
        return f"{self.model}, {self.visibility if self.agent == 'dqn' else AGENTS[self.agent]}"


_CONDITIONS = (
    *(AgentCondition(model, visibility) for model, visibility in product(_MODELS, VISIBILITIES)),
    *(AgentCondition(model, agent="bandit") for model in _MODELS),
    AgentCondition("XGBoost", "gray", agent="double-dqn"),
    *(AgentCondition("XGBoost", weight=weight) for weight in (0.5, 1.0, 2.0)),
)
# An agent, and how its final policy does on whole scans. The sweep of weights does not measure that.
TrainedAgent = tuple[Learned, ScannerMetrics | None]


def run(
    settings: StudySettings,
    size: PortScanSize | None = None,
    fit: Callable[..., ScanDetector] = training.fit,
    planner: Planner = attackers.planner,
) -> PortScanResult:
    """Run every experiment. `fit` trains a detector, and `planner` makes the scanner that does not learn."""
    require("stable_baselines3", "The study port-scan")
    for kind in _MODELS.values():
        learner(kind)  # Refuses a missing library before any work is done.
    logs = [] if settings.data is None else _find_logs(settings.data)
    size = size or (QUICK if settings.quick else FULL)
    seeds = settings.seeds(size["seeds"])
    tables: Tables = {}
    curves: dict[str, list[LearningCurve]] = {str(condition): [] for condition in _CONDITIONS}
    with threadpool_limits(1):
        detectors = _train_detectors(settings, size["hours"], fit, tables)
        features = {
            (model, box): visible_features(detectors[model], box)
            for model, box in product(_MODELS, VISIBILITIES)
        }
        train = partial(_train_agent, detectors, features, size)
        agents = _train_agents(train, list(product(seeds, _CONDITIONS)), settings)
        for repetition, seed in enumerate(seeds):
            settings.progress("Transferring and planning", repetition, len(seeds))
            figures: list[Figure] = []
            for condition in _CONDITIONS:
                learned, scans = agents[seed, condition]
                summary = learning.summary(learned.trace, PAPER_MOVES)
                curves[str(condition)].append({"window": summary["window"], "curve": summary["curve"]})
                figures += _training_figures(condition, summary)
                figures += _port_figures(str(condition), scans) if scans else ()
            policies = {condition: agents[seed, condition][0] for condition in _CONDITIONS}
            figures += _comparisons(policies, detectors, features, size, seed)
            figures += _planner_figures(planner, detectors, Job(size["ports"]), seed)
            add_figures(tables, figures, repetition, len(seeds))
        notes = _count_real_alarms(logs, detectors["XGBoost"], tables, settings.progress)
    common = common_fields(PAPER, seeds, notes)
    return {**common, "size": size, "tables": tables, "curves": curves, "revealed": learning.probe_outcomes()}


def _train_detectors(
    settings: StudySettings, hours: float, fit: Callable[..., ScanDetector], tables: Tables
) -> Detectors:
    """The detectors of a split by time, whose figures go into `tables`. A random split only gives F1."""
    by_time = training.simulate(hours, settings.seed)
    at_random = replace(by_time, split="random")
    detectors = {}
    for done, (name, kind) in enumerate(_MODELS.items()):
        settings.progress("Training the detectors", done, len(_MODELS))
        detectors[name] = fit(by_time, kind, hardened=False, seed=settings.seed)
        leaky = fit(at_random, kind, hardened=False, seed=settings.seed)
        metrics = training.judge(detectors[name], by_time)
        values = {
            "F1, by time": 100 * metrics.held_out.f1,
            "F1, at random": 100 * training.judge(leaky, at_random).held_out.f1,
            "Live detection": 100 * metrics.live_detection,
            "False alarms": training.false_alerts(detectors[name], days=1 + int(hours // 12)),
            "kB": metrics.size / 1000,
        }
        add_figures(tables, (("detectors", name, column, value) for column, value in values.items()))
    return detectors


def _train_agents(
    train: Callable[[int, AgentCondition], TrainedAgent],
    tasks: list[tuple[int, AgentCondition]],
    settings: StudySettings,
) -> dict[tuple[int, AgentCondition], TrainedAgent]:
    """In processes rather than threads, since Stable-Baselines3 seeds the global generators."""
    agents = {}
    pool = ProcessPoolExecutor(min(settings.jobs, _MAX_WORKERS), multiprocessing.get_context("spawn"))
    try:
        settings.progress("Training the agents", 0, len(tasks))
        seeds, conditions = zip(*tasks, strict=True)
        results = pool.map(train, seeds, conditions) if settings.jobs > 1 else map(train, seeds, conditions)
        for task, agent in zip(tasks, results, strict=True):
            agents[task] = agent
            settings.progress("Training the agents", len(agents), len(tasks))
    finally:
        pool.shutdown(cancel_futures=True)
    return agents


def _train_agent(
    detectors: Detectors, features: VisibleFeatures, size: PortScanSize, seed: int, condition: AgentCondition
) -> TrainedAgent:
    from redan.scan.environment import ScanEnv

    detector = detectors[condition.model]
    env = ScanEnv(detector, features[condition.model, condition.visibility], weight=condition.weight or 1.0)
    with threadpool_limits(1):
        if condition.weight is not None:
            return learn(env, condition.agent, size["short"], seed), None
        learned = learn(env, condition.agent, size["episodes"], seed)
        return learned, measure(detector, env.scanner(learned.policy), Job(size["ports"]), seed)


def _port_figures(row: str, scans: ScannerMetrics) -> Iterator[Figure]:
    yield "ports", row, "Probes passed", 100 * scans["evasion"]
    yield "ports", row, "Ports of 20", scans["in_episode"]
    yield "ports", row, "Ports of a scan", scans["resolved"]
    yield "ports", row, "An hour", scans["per_hour"]


def _training_figures(condition: AgentCondition, summary: learning.TrainingSummary) -> Iterator[Figure]:
    row = str(condition)
    table = "weights" if condition.weight else "evasion" if condition.agent == "dqn" else "learners"
    yield table, row, "Passed", 100 * summary["evasion"]
    yield table, row, "And resolved", 100 * summary["useful"]
    yield table, row, "Clean episodes", 100 * summary["clean_episodes"]
    yield table, row, "Mean delay", summary["delay"]
    if table == "evasion":
        yield "first", row, "First probe passed", 100 * summary["first_step"]
        yield "first", row, "First to pass", summary["first_evasion"] or np.nan
    if table != "weights":
        for kind in KIND_NAMES[: len(Probe)]:
            yield "strategies", row, kind, 100 * summary["kinds"].get(kind, 0)


def _comparisons(
    agents: dict[AgentCondition, Learned],
    detectors: Detectors,
    features: VisibleFeatures,
    size: PortScanSize,
    seed: int,
) -> Iterator[Figure]:
    """How far the agents of two detectors make the same moves, and how each does against the others."""
    from redan.scan.environment import ScanEnv

    rows = {box: (box, "dqn") for box in VISIBILITIES} | {"Bandit": ("black", "bandit")}
    for models, (row, (box, agent)) in product(combinations(_MODELS, 2), rows.items()):
        traces = (agents[AgentCondition(model, box, agent)].trace for model in models)
        yield "agreement", row, " and ".join(models), 100 * learning.agreement(*traces)
    episodes = min(learning.LAST_EPISODES, size["episodes"])
    for source, box, target in product(_MODELS, VISIBILITIES, _MODELS):
        condition = AgentCondition(source, box)
        trace = replay(
            ScanEnv(detectors[target], features[target, box]), agents[condition].policy, episodes, seed + 1
        )
        yield "transfer", str(condition), target, 100 * (1 - trace.flagged.mean())


def _planner_figures(planner: Planner, detectors: Detectors, job: Job, seed: int) -> Iterator[Figure]:
    """Not in the paper: a planner with its moves, and one with more moves against the hardened detector."""
    cases = {name: (detector, PAPER_MOVES) for name, detector in detectors.items()}
    cases["Hardened XGBoost"] = (replace(detectors["XGBoost"], limits=AlarmLimits()), KNOWING_MOVES)
    for name, (detector, moves) in cases.items():
        scanner = planner(detector, job, seed, moves).scanner
        yield from _port_figures(f"{name}, planner", measure(detector, scanner, job, seed))


def _find_logs(folder: Path) -> list[Path]:
    logs = {path for pattern in ("*.binetflow*", "*conn*.log*") for path in folder.rglob(pattern)}
    if not logs:
        raise InputError(
            f"{folder} holds no conn.log and no .binetflow file. Leave out --data, or name another."
        )
    return sorted(logs)


def _count_real_alarms(
    logs: list[Path], detector: ScanDetector, tables: Tables, progress: Progress
) -> list[str]:
    """Add the number of sources with an alarm in each log to `tables`, and say which logs were left out."""
    notes = []
    for done, path in enumerate(logs):
        progress("Watching real traffic", done, len(logs))
        try:
            records = read_log(path)
        except InputError as error:
            notes.append(f"Left out: {error}")
            continue
        sources = {"Sources": records["source"]}
        for column, limits in (("XGBoost", None), ("Hardened", AlarmLimits())):
            alarms = replace(detector, limits=limits).monitor().observe(records)["alarm"]
            sources[column] = records["source"][alarms]
        row = f"{path.parent.name}/{path.name}"
        add_figures(tables, (("real", row, column, len(np.unique(each))) for column, each in sources.items()))
    return notes
