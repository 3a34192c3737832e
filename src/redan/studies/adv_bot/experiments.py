"""The paper's experiments on one data set and one seed. Each yields (table, row, column, value)."""

import math
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
from sklearn.ensemble import RandomForestClassifier
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import MinMaxScaler

from redan import api
from redan.attacks.adv_bot import AdvBot, Walk
from redan.core.arrays import Floats, Ints, Matrix
from redan.data import Table
from redan.defenses.flow_filter import FlowFilter, TooFewEvasions, mixed, retrained_pair
from redan.models.detector import Detector
from redan.models.load import as_detector
from redan.models.parity import checked
from redan.models.saved import Model
from redan.rules.resolve import resolve
from redan.rules.schema import check_rules
from redan.search.problem import Problem
from redan.studies.adv_bot.flows import FACTORS, Corpus
from redan.training.estimators import fitted
from redan.training.metrics import Metrics
from redan.training.networks import new_network

Figure: TypeAlias = tuple[str, str, str, float]
MODELS = ("MLP", "RF", "KNN")
# Hidden layers, trees and neighbours.
SETTINGS = {"attacker": ((128, 64), 50, 5), "defender": ((64, 64, 32), 100, 3)}
BUDGET = 20
_WALKS = {
    "mean difference (Eq. 6)": (Walk(), True),
    "mean ratio (Eq. 5)": (Walk("ratio"), True),
    "mean ratio, c = 100": (Walk("ratio", rate=100), True),
    "mean difference, cumulative": (Walk(cumulative=True), True),
    "mean ratio, cumulative": (Walk("ratio", cumulative=True), True),
    "mean difference, growth only": (Walk(), False),
}
_PARTS = {"weighted": "fusion (Eq. 7)", "dempster-shafer": "Dempster-Shafer"}


@dataclass(frozen=True)
class Size:
    """The most flows that each stage takes."""

    # Of each class, over both sides. The paper has about 32,000.
    flows: int = 32_000
    attacked: int = 400
    audited: int = 50


class Trial:
    """Both sides' data and models, and the attacker's flows."""

    def __init__(self, corpus: Corpus, size: Size, seed: int, jobs: int) -> None:
        self.corpus, self.size, self.seed, self.jobs = corpus, size, seed, jobs
        self.sides = corpus.sides(size.flows, seed)
        self.own, self.defenders = self._fit("attacker", "attacker"), self._fit("defender", "defender")
        self.targets = {
            "own models": self.own,
            "other data": self._fit("defender", "attacker"),
            "other data and settings": self.defenders,
        }
        self.victims = self._malicious(self.sides["attacker"][1])
        self.families = corpus.flows["family"].to_numpy()[self.victims.rows]
        # For each surrogate: which victims it was evaded on, the flows that did it, and the CPU seconds.
        self.made: dict[str, tuple[Ints, Floats, float]] = {}
        for name, model in self.own.items():
            start = time.process_time()
            rows, flows = self._attack(model, "attacker").flows(self.victims.X)
            self.made[name] = rows, flows, time.process_time() - start

    def _fit(self, side: str, settings: str) -> dict[str, Detector]:
        (layers, trees, neighbours), table = SETTINGS[settings], self.sides[side][0]
        seed = (2 * self.seed + (side == "defender")) % 2**32
        epochs = min(max(300_000 // len(table), 10), 300)
        network = new_network(layers, seed, learning_rate_init=0.003, max_iter=epochs)
        models = (
            make_pipeline(MinMaxScaler(), network),
            RandomForestClassifier(trees, random_state=seed),
            KNeighborsClassifier(neighbours, algorithm="kd_tree"),
        )
        return {
            name: as_detector(fitted(model, table.X, table.y))
            for name, model in zip(MODELS, models, strict=True)
        }

    def _malicious(self, table: Table) -> Table:
        return table.take(np.flatnonzero(table.y == 1)[: self.size.attacked])

    def _attack(self, model: Detector, side: str, walk: Walk = Walk(), shrink: bool = True) -> AdvBot:  # noqa: B008
        traffic = self.sides[side][0]
        threat = resolve(check_rules(self.corpus.rules(shrink), "the study"), traffic, "the study's rules")
        return AdvBot(Problem(threat, model.score, None, 0.5, math.inf), traffic, walk)

    def figures(self) -> Iterator[Figure]:
        for experiment in (self._clean, self._transfer, self._perturbation, self._walks, self._defense):
            yield from experiment()

    def _clean(self) -> Iterator[Figure]:
        for side, models in (("attacker", self.own), ("defender", self.defenders)):
            test = self.sides[side][1]
            for name, model in models.items():
                yield from _quality("clean", f"{side}'s {name}", Metrics.of(test.y, model.score(test.X), 0.5))

    def _transfer(self) -> Iterator[Figure]:
        for setting, models in self.targets.items():
            caught = {
                (surrogate, name): _flagged(model, flows)
                for surrogate, (_, flows, _) in self.made.items()
                for name, model in models.items()
            }
            for (surrogate, name), flagged in caught.items():
                yield "transfer", f"{setting}: made on {surrogate}", name, _mean(flagged)
            rates = {pair: _mean(flagged) for pair, flagged in caught.items()}
            yield "averages", setting, "all pairs", _mean(list(rates.values()))
            yield "averages", setting, "unlike models only", _mean([rates[a, b] for a, b in rates if a != b])
            for family in sorted(set(self.families)):
                own = [
                    flagged[self.families[self.made[pair[0]][0]] == family]
                    for pair, flagged in caught.items()
                ]
                yield "classes", family, setting, _mean([_mean(flagged) for flagged in own])

    def _perturbation(self) -> Iterator[Figure]:
        for name, (rows, flows, seconds) in self.made.items():
            flagged = _flagged(self.own[name], self.victims.X).sum()
            yield "size", name, "evaded, %", 100 * len(rows) / flagged if flagged else math.nan
            for column, factor in enumerate(FACTORS):
                change = np.abs(flows[:, column] - self.victims.X[rows, column])
                yield "size", name, f"{factor}, mean", _mean(change)
                yield "size", name, f"{factor}, max", change.max() if len(rows) else math.nan
            yield "size", name, "CPU ms a flow", 1e3 * seconds / flagged if flagged else math.nan

    def _walks(self) -> Iterator[Figure]:
        model = self.own["MLP"]
        flagged = _flagged(model, self.victims.X).sum()
        for name, (walk, shrink) in _WALKS.items():
            rows, flows = self._attack(model, "attacker", walk, shrink).flows(self.victims.X)
            yield "walks", name, "evaded", len(rows) / flagged if flagged else math.nan
            for target, detector in self.defenders.items():
                yield "walks", name, f"caught by {target}", _mean(_flagged(detector, flows))

    def _defense(self) -> Iterator[Figure]:
        """The defender runs the attack on its own models and flows to train. The attacker's flows test."""
        known, test = self.sides["defender"]
        attacks = [self._attack(model, "defender") for model in self.defenders.values()]
        rehearsed = np.vstack([attack.flows(self._malicious(known).X)[1] for attack in attacks])
        threat, network = attacks[0].problem.threat, self.defenders["MLP"]
        lowered = checked(network, known.X, network.score(known.X), ~threat.frozen, self.seed)
        detector = Model(lowered, known.names, 0.5, network.description)
        try:
            guard = FlowFilter.fit(detector, threat, known, rehearsed, self.seed)
        except TooFewEvasions:
            return
        robust, pair = retrained_pair(detector, known, rehearsed, self.seed)
        sent = np.vstack([flows for _, flows, _ in self.made.values()])

        judges: dict[str, Any] = {_PARTS.get(name, name): part.score for name, part in guard.parts().items()}
        judges["baseline"] = lambda X: 1.0 * (_flagged(robust, X) != _flagged(detector, X))
        even = mixed(test, np.zeros(len(test)), sent, self.seed)
        for name, score in judges.items():
            yield from _quality("filter", name, Metrics.of(even.y, score(even.X), 0.5))
            yield "filter", name, "benign flows rejected", _mean(score(test.X[test.y == 0]) > 0.5)

        pipelines = {"none": detector, "fusion (Eq. 7)": guard.pipeline("weighted")}
        pipelines |= {"Dempster-Shafer": guard.pipeline("dempster-shafer"), "baseline": pair}
        families = np.concatenate([self.families[rows] for rows, _, _ in self.made.values()])
        for family in sorted(set(families)):
            for name, column in (("none", "MLP alone"), ("fusion (Eq. 7)", "MLP behind the filter")):
                yield "classes", family, column, _mean(_flagged(pipelines[name], sent[families == family]))
        for name, model in pipelines.items():
            plain = Metrics.of(test.y, model.lowered.score(test.X), 0.5)
            for surrogate, (_, flows, _) in self.made.items():
                yield "protection", name, f"made on {surrogate}", _mean(_flagged(model, flows))
            yield "protection", name, "all", _mean(_flagged(model, sent))
            yield "protection", name, "unperturbed", plain.detection
            for table, scale, unit in (("protection", 1, ""), ("knowing", 100, ", %")):
                yield table, name, f"false positives{unit}", scale * plain.false_positives
            yield from self._knowing(name, model)

    def _knowing(self, name: str, model: Model) -> Iterator[Figure]:
        """What the paper did not do: attack the whole pipeline. The attacker may only add."""
        test, rules = self.sides["defender"][1], self.corpus.rules(shrink=False)
        options: dict[str, Any] = {"limit": self.size.audited, "seed": self.seed, "jobs": self.jobs}
        walked, searched = (
            api.audit(model, test, rules=rules, budget=BUDGET, attack=attack, **options).summary
            for attack in ("adv-bot", None)
        )
        yield "knowing", name, "Adv-Bot evades, %", 100 * walked["evaded"] / walked["malicious"]
        for status in ("missed", "evaded", "proven", "open"):
            yield "knowing", name, f"{status}, %", 100 * searched[status] / searched["malicious"]
        cost = searched["median_upper"]
        yield "knowing", name, "median cost found", math.nan if cost is None else cost


def _flagged(model: Detector | Model, X: Matrix) -> Any:
    score = model.score if isinstance(model, Detector) else model.lowered.score
    return score(X) > 0.5 if len(X) else np.empty(0, bool)


def _mean(values: Any) -> float:
    """The mean of the values that are defined; NaN if none is."""
    values = np.asarray(values, np.float64)
    return float(values[~np.isnan(values)].mean()) if (~np.isnan(values)).any() else math.nan


def _quality(table: str, row: str, metrics: Metrics) -> Iterator[Figure]:
    for column, value in (
        ("precision", metrics.precision),
        ("recall", metrics.detection),
        ("F1", metrics.f1),
    ):
        yield table, row, column, value
