"""The paper "Adv-Bot: Realistic Adversarial Botnet Attacks": transfer between models, and its filter.

An attacker and a defender each train three models, on flows that the other never sees. The attacker perturbs
malicious flows until its own models pass them, and sends those flows to the defender. The paper calls those
models surrogates, and the features that the attacker sets factors. Experiments yield cells of the tables
that paper.toml describes, as (table, row, column, value).
"""

import math
import time
from collections.abc import Iterator, Mapping, Sequence
from itertools import product
from typing import NamedTuple

import numpy as np
from sklearn.ensemble import RandomForestClassifier
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import MinMaxScaler
from typing_extensions import TypedDict

from redan.attacks.adv_bot import AdvBot, Walk
from redan.auditor.audit import audit_table
from redan.auditor.settings import AuditSettings
from redan.core.arrays import Bools, Floats, Ints, Matrix
from redan.core.progress import no_progress
from redan.data import Table
from redan.defenses.flow_filter import FlowFilter, Fusion, TooFewEvasions, balanced_mixture, retrained_pair
from redan.models.detector import Detector, Options
from redan.models.load import as_detector
from redan.models.parity import checked_form
from redan.models.saved import Model
from redan.rules.resolve import resolve
from redan.search.problem import Problem
from redan.studies.adv_bot.flows import FACTORS, FlowSet, find_flow_sets
from redan.studies.harness import (
    Figure,
    StudyResult,
    StudySettings,
    Tables,
    add_figures,
    common_fields,
    mean,
    read_paper,
)
from redan.training.estimators import fit_estimator, new_network
from redan.training.metrics import Metrics
from redan.training.splits import labels_of

PAPER = read_paper("redan.studies.adv_bot")
# Each side's hidden layers, number of trees and number of neighbours.
MODEL_SETTINGS = {"attacker": ((128, 64), 50, 5), "defender": ((64, 64, 32), 100, 3)}
THRESHOLD = 0.5
# What the attacker who knows the defense may spend.
BUDGET = 20
FUSION = "fusion (Eq. 7)"
# The variants of the attack: how it steps, and whether a factor may shrink.
_WALKS = {
    "mean difference (Eq. 6)": (Walk(), True),
    "mean ratio (Eq. 5)": (Walk("ratio"), True),
    "mean ratio, c = 100": (Walk("ratio", rate=100), True),
    "mean difference, cumulative": (Walk(cumulative=True), True),
    "mean ratio, cumulative": (Walk("ratio", cumulative=True), True),
    "mean difference, growth only": (Walk(), False),
}
# The filter's two ways to combine its networks, with their names in the tables.
_FUSIONS: dict[Fusion, str] = {"weighted": FUSION, "dempster-shafer": "Dempster-Shafer"}


class AdvBotSize(TypedDict):
    """The most flows of each class (the paper has about 32,000), and the most attacked and audited."""

    flows: int
    attacked: int
    audited: int


FULL = AdvBotSize(flows=32_000, attacked=400, audited=50)
QUICK = AdvBotSize(flows=600, attacked=60, audited=4)


class FlowSetResult(TypedDict):
    name: str
    layout: str
    botnet: bool
    # The number of distinct flows of each label.
    flows: dict[str, int]
    flows_a_side: int
    attacked: int
    features: list[str]
    tables: Tables


class AdvBotResult(StudyResult):
    size: AdvBotSize
    # Sequences, since JSON has no tuples.
    settings: Mapping[str, Sequence[object]]
    data: list[FlowSetResult]


def run(settings: StudySettings) -> AdvBotResult:
    """Run every experiment on each data set and seed. A quick run takes only botnets."""
    size = QUICK if settings.quick else FULL
    seeds = settings.seeds()
    # Cleaning removes flows, so more are read than the experiments need.
    flow_sets, notes = find_flow_sets(settings.data_folder(), 4 * size["flows"], settings.progress)
    if settings.quick:
        flow_sets = [flow_set for flow_set in flow_sets if flow_set.botnet] or flow_sets[:1]
    data: list[FlowSetResult] = []
    for flow_set in flow_sets:
        tables: Tables = {}
        for repetition, seed in enumerate(seeds):
            done = len(data) * len(seeds) + repetition
            settings.progress("Running the experiments", done, len(flow_sets) * len(seeds))
            experiments = FlowExperiments(flow_set, size, seed, settings.jobs)
            add_figures(tables, experiments.figures(), repetition, len(seeds))
        data.append(
            FlowSetResult(
                name=flow_set.name,
                layout=flow_set.layout,
                botnet=flow_set.botnet,
                flows=dict(flow_set.flows["family"].fill_null("benign").value_counts().sort("family").rows()),
                flows_a_side=sum(map(len, experiments.sides["attacker"])),
                attacked=len(experiments.victims),
                features=list(experiments.victims.names),
                tables=tables,
            )
        )
    return {**common_fields(PAPER, seeds, notes), "size": size, "settings": MODEL_SETTINGS, "data": data}


class AdversarialFlows(NamedTuple):
    """The victims that evaded one surrogate: their positions, their perturbed flows, and the time taken."""

    rows: Ints
    X: Floats
    cpu_seconds: float


class FlowExperiments:
    """The experiments on one data set and seed. The victims are the malicious flows that are attacked."""

    def __init__(self, flow_set: FlowSet, size: AdvBotSize, seed: int, jobs: int) -> None:
        self.flow_set = flow_set
        self.size = size
        self.seed = seed
        self.jobs = jobs
        self.sides = flow_set.sides(size["flows"], seed)
        self.surrogates = self._fit_models(data_of="attacker", settings_of="attacker")
        self.defenders = self._fit_models(data_of="defender", settings_of="defender")
        self.victims = self._malicious(self.sides["attacker"].test)
        self.families = flow_set.flows["family"].to_numpy()[self.victims.rows]
        self.adversarial: dict[str, AdversarialFlows] = {}
        for name, model in self.surrogates.items():
            start = time.process_time()
            rows, X = self._attack(model, "attacker", Walk()).flows(self.victims.X)
            self.adversarial[name] = AdversarialFlows(rows, X, time.process_time() - start)

    def _fit_models(self, data_of: str, settings_of: str) -> dict[str, Detector]:
        layers, trees, neighbours = MODEL_SETTINGS[settings_of]
        train = self.sides[data_of].train
        seed = (2 * self.seed + (1 if data_of == "defender" else 0)) % 2**32
        # The network sees about 300,000 rows, whatever the size of the table.
        epochs = min(max(300_000 // len(train), 10), 300)
        network = new_network(layers, seed, learning_rate_init=0.003, max_iter=epochs)
        models = {
            "MLP": make_pipeline(MinMaxScaler(), network),
            "RF": RandomForestClassifier(trees, random_state=seed),
            "KNN": KNeighborsClassifier(neighbours, algorithm="kd_tree"),
        }
        y = labels_of(train)
        return {name: as_detector(fit_estimator(model, train.X, y)) for name, model in models.items()}

    def _malicious(self, table: Table) -> Table:
        return table.take(np.flatnonzero(table.y == 1)[: self.size["attacked"]])

    def _attack(self, model: Detector, side: str, walk: Walk, shrink: bool = True) -> AdvBot:
        """Adv-Bot against `model`, with no budget, by someone who has the training flows of `side`."""
        train = self.sides[side].train
        threat = resolve(self.flow_set.rules(shrink), train, "the study's rules")
        return AdvBot(Problem(threat, model.score, None, threshold=THRESHOLD, budget=math.inf), train, walk)

    def figures(self) -> Iterator[Figure]:
        for experiment in (self._clean, self._transfer, self._perturbation, self._walks, self._defense):
            yield from experiment()

    def _clean(self) -> Iterator[Figure]:
        for side, models in (("attacker", self.surrogates), ("defender", self.defenders)):
            test = self.sides[side].test
            for name, model in models.items():
                yield from _quality("clean", f"{side}'s {name}", test, model.score(test.X))

    def _transfer(self) -> Iterator[Figure]:
        """The share of each surrogate's adversarial flows that each other model still detects."""
        targets = {
            "own models": self.surrogates,
            "other data": self._fit_models(data_of="defender", settings_of="attacker"),
            "other data and settings": self.defenders,
        }
        for row, models in targets.items():
            pairs = list(product(self.adversarial, models))
            caught = {(a, b): _verdicts(models[b], self.adversarial[a].X) for a, b in pairs}
            for surrogate, target in pairs:
                yield "transfer", f"{row}: made on {surrogate}", target, mean(caught[surrogate, target])
            yield "averages", row, "all pairs", mean([mean(caught[pair]) for pair in pairs])
            yield (
                "averages",
                row,
                "unlike models only",
                mean([mean(caught[a, b]) for a, b in pairs if a != b]),
            )
            for family in sorted(set(self.families)):
                in_family = {
                    name: self.families[made.rows] == family for name, made in self.adversarial.items()
                }
                yield "classes", family, row, mean([mean(caught[a, b][in_family[a]]) for a, b in pairs])

    def _perturbation(self) -> Iterator[Figure]:
        for name, (rows, X, cpu_seconds) in self.adversarial.items():
            detected = _verdicts(self.surrogates[name], self.victims.X).sum() or math.nan
            yield "size", name, "evaded, %", 100 * len(rows) / detected
            for column, factor in enumerate(FACTORS):
                change = np.abs(X[:, column] - self.victims.X[rows, column])
                yield "size", name, f"{factor}, mean", mean(change)
                yield "size", name, f"{factor}, max", change.max() if len(rows) else math.nan
            yield "size", name, "CPU ms a flow", 1e3 * cpu_seconds / detected

    def _walks(self) -> Iterator[Figure]:
        surrogate = self.surrogates["MLP"]
        detected = _verdicts(surrogate, self.victims.X).sum() or math.nan
        for name, (walk, shrink) in _WALKS.items():
            rows, X = self._attack(surrogate, "attacker", walk, shrink).flows(self.victims.X)
            yield "walks", name, "evaded", len(rows) / detected
            for target, detector in self.defenders.items():
                yield "walks", name, f"caught by {target}", mean(_verdicts(detector, X))

    def _defense(self) -> Iterator[Figure]:
        """The filter learns from the defender's attacks on its own models, and meets the attacker's flows."""
        train, test = self.sides["defender"]
        attacks = [self._attack(model, "defender", Walk()) for model in self.defenders.values()]
        examples = np.vstack([attack.flows(self._malicious(train).X)[1] for attack in attacks])
        threat = attacks[0].problem.threat
        network = self.defenders["MLP"]
        lowered = checked_form(network, train.X, network.score(train.X), ~threat.frozen, self.seed)
        detector = Model(lowered, train.names, THRESHOLD, network.description)
        try:
            flow_filter = FlowFilter.fit(detector, threat, train, examples, self.seed)
        except TooFewEvasions:
            return
        # The baseline rejects a flow on which the detector and its adversarially trained copy disagree.
        retrained, baseline = retrained_pair(detector, train, examples, self.seed)
        sent = np.vstack([made.X for made in self.adversarial.values()])

        titles: dict[str, str] = dict(_FUSIONS.items())
        scorers = {titles.get(name, name): part.score for name, part in flow_filter.parts().items()}
        scorers["baseline"] = lambda X: (_verdicts(retrained, X) != _verdicts(detector, X)).astype(float)
        unperturbed_labels = np.zeros(len(test), int)
        half_perturbed = balanced_mixture(test, unperturbed_labels, sent, self.seed)
        for name, score in scorers.items():
            yield from _quality("filter", name, half_perturbed, score(half_perturbed.X))
            yield "filter", name, "benign flows rejected", mean(score(test.X[test.y == 0]) > THRESHOLD)

        filtered = {title: flow_filter.pipeline(fusion) for fusion, title in _FUSIONS.items()}
        families = np.concatenate([self.families[made.rows] for made in self.adversarial.values()])
        for family in sorted(set(families)):
            for column, model in (("MLP alone", detector), ("MLP behind the filter", filtered[FUSION])):
                yield "classes", family, column, mean(_verdicts(model, sent[families == family]))
        for name, model in {"none": detector, **filtered, "baseline": baseline}.items():
            clean = Metrics.of(labels_of(test), model.lowered.score(test.X), THRESHOLD)
            for surrogate, made in self.adversarial.items():
                yield "protection", name, f"made on {surrogate}", mean(_verdicts(model, made.X))
            yield "protection", name, "all", mean(_verdicts(model, sent))
            yield "protection", name, "unperturbed", clean.detection
            yield "protection", name, "false positives", clean.false_positives
            yield "knowing", name, "false positives, %", 100 * clean.false_positives
            yield from self._adaptive_attack(name, model)

    def _adaptive_attack(self, name: str, model: Model) -> Iterator[Figure]:
        """Not in the paper: audit the detector together with its defense. The attacker may only add."""
        test = self.sides["defender"].test
        rules = self.flow_set.rules(shrink=False)
        settings = (
            AuditSettings(budget=BUDGET, attack=attack, limit=self.size["audited"], seed=self.seed)
            for attack in ("adv-bot", None)
        )
        by_adv_bot, by_search = (
            audit_table(model, test, rules, each, Options(jobs=self.jobs), no_progress).summary
            for each in settings
        )
        yield "knowing", name, "Adv-Bot evades, %", 100 * by_adv_bot["evaded"] / by_adv_bot["malicious"]
        for status in ("missed", "evaded", "proven", "open"):
            yield "knowing", name, f"{status}, %", 100 * by_search[status] / by_search["malicious"]
        cost = by_search["median_upper"]
        yield "knowing", name, "median cost found", math.nan if cost is None else cost


def _verdicts(model: Detector | Model, X: Matrix) -> Bools:
    score = model.score if isinstance(model, Detector) else model.lowered.score
    return score(X) > THRESHOLD if len(X) else np.empty(0, bool)


def _quality(table: str, row: str, test: Table, scores: Floats) -> Iterator[Figure]:
    metrics = Metrics.of(labels_of(test), scores, THRESHOLD)
    yield table, row, "precision", metrics.precision
    yield table, row, "recall", metrics.detection
    yield table, row, "F1", metrics.f1
