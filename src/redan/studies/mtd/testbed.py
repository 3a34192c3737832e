"""The data, split, defenses and attacks for the paper "Effectiveness of Moving Target Defenses"."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from typing_extensions import TypedDict

from redan.attacks.catalogue import run_attack
from redan.attacks.meter import Claims, Grant, Meter
from redan.auditor.referee import judge
from redan.core.arrays import Floats, Ints, Matrix
from redan.core.errors import InputError
from redan.data import Table
from redan.defenses.pools.members import MemberTrainer
from redan.defenses.pools.recipes import RECIPES
from redan.defenses.task import Task
from redan.models.detector import Detector
from redan.models.forms import Link, Lowered, Pool, Step
from redan.models.saved import Model
from redan.rules.choose import choose
from redan.rules.edits import Proposals
from redan.rules.resolve import resolve
from redan.rules.schema import Rules
from redan.rules.threat import Threat
from redan.search.problem import Findings, Problem
from redan.studies.android import DATA_SETS, data_set_files, read_apps, unambiguous_rows

# A class needs this many distinct rows to fill every part of the split.
_MIN_PER_CLASS = 200
# A defense flags scores above THRESHOLD, unless the ranking sets it to the false-positive rate FPR.
THRESHOLD = 0.5
FPR = 0.01


class MtdSize(TypedDict):
    # The most rows of each class, and the most malicious rows attacked and audited.
    rows: int
    attacked: int
    audited: int
    # The smaller sizes of synthetic set, and the percentages of training data, that transfer attacks try.
    synthetic: list[int]
    training: list[int]
    # Of the audits.
    effort: float


@dataclass(frozen=True)
class AppSet:
    """A data set of distinct rows, each with one label, and what an attacker may flip in them."""

    name: str
    table: Table
    rules: Rules
    threat: Threat


def find_app_sets(folder: Path) -> tuple[list[AppSet], list[str]]:
    """Each data set under `folder` from its largest usable file, and a sentence on each that has none."""
    found = []
    notes = []
    for name, files in data_set_files(folder):
        errors = []
        for path in files:
            try:
                found.append(_read_app_set(name, path))
                break
            except InputError as error:
                errors.append(error)
        else:
            notes.append(f"Passed over {name}. {errors[0]}")
    if not found:
        raise InputError(
            f"{folder} has no labelled table of 0/1 features that this study knows. Put one of "
            f"{', '.join(DATA_SETS)} in the name of its file or folder. {' '.join(notes[:1])}".strip()
        )
    return found, notes


def _read_app_set(name: str, path: Path) -> AppSet:
    """The rules are those of a rules.toml beside the file, or else the paper's for that data set."""
    table = read_apps(path, _MIN_PER_CLASS)
    table = table.take(unambiguous_rows(table))
    beside = path.with_name("rules.toml")
    preset = "add-only" if name == "SLEIPNIR" else "drebin"
    rules, source = choose(beside if beside.is_file() else preset, table)
    threat = resolve(rules, table, source)
    if threat.actions or not threat.free.any() or not threat.binary[threat.free].all():
        raise InputError(f"{source} must let 0/1 features flip, and nothing else. Edit it, or remove it.")
    return AppSet(name, table, rules, threat)


@dataclass(frozen=True)
class AppSplit:
    """Positions in a data set. The first three parts are balanced; `spare` is what balancing left out."""

    train: Ints
    validation: Ints
    test: Ints
    spare: Ints
    # The test rows are divided again. The black-box attacker has the target label the paper's "synthetic
    # set", and learns from that. The malware that is left, the victims, is what the attacks perturb.
    synthetic: Ints
    victims: Ints


def split_apps(y: Ints, max_per_class: int, seed: int) -> AppSplit:
    """The paper's split of balanced classes, 64:16:20."""
    rng = np.random.default_rng(seed)
    benign, malicious = (rng.permutation(np.flatnonzero(y == label)) for label in (0, 1))
    count = min(len(benign), len(malicious), max_per_class)
    # Benign and malicious rows alternate, so every even stretch is balanced.
    pairs = np.column_stack([benign[:count], malicious[:count]])
    train, validation, test = np.split(pairs, [round(0.64 * count), round(0.8 * count)])
    synthetic, left = np.split(test, [round(0.64 * len(test))])
    spare = np.concatenate([benign[count:], malicious[count:]])
    return AppSplit(train.ravel(), validation.ravel(), test.ravel(), spare, synthetic.ravel(), left[:, 1])


class DefenseTarget:
    """A defense under attack. `X` holds those rows of `malware` that it detects at least half the time."""

    def __init__(self, detector: Detector, malware: Matrix, threshold: float = THRESHOLD) -> None:
        self.detector = detector
        self.threshold = threshold
        self.X = malware[np.flatnonzero(detector.score(malware) > threshold)]

    def live(self, seed: int) -> Callable[[Matrix], Floats]:
        """Its scores as a client gets them: a moving target draws a model for each query."""
        return self.detector.session(seed) if self.detector.session else self.detector.score


class MtdTestbed:
    """One seed's split of a data set."""

    def __init__(self, apps: AppSet, size: MtdSize, seed: int, jobs: int) -> None:
        self.apps = apps
        self.size = size
        self.seed = seed
        self.jobs = jobs
        self.X = apps.table.X
        self.y = np.asarray(apps.table.y)
        self.threat = apps.threat
        self.split = split_apps(self.y, size["rows"], seed)
        self.victims = self.X[self.split.victims[: size["attacked"]]]
        # The paper sets no budget, and this one buys every edit.
        self.unlimited = float(self.threat.price[self.threat.free].sum())

    def task(self, budget: float) -> Task:
        """Hardening against `budget`, on the training rows followed by the validation rows."""
        table = self.apps.table.take(np.concatenate([self.split.train, self.split.validation]))
        return Task(table, self.threat, budget, FPR, np.arange(self.X.shape[1]), self.seed, self.jobs)

    def trainer(self, budget: float, fpr: float | None) -> MemberTrainer:
        """It trains the defenses' members. With no `fpr`, each keeps its own threshold, as in the paper."""
        validation = len(self.split.train) + np.arange(len(self.split.validation))
        return MemberTrainer(self.task(budget), fpr, validation)

    def knowledge(self, rows: Ints, budget: float) -> Grant:
        """An attacker who has these rows with their labels."""
        benign, malicious = (self.X[rows[self.y[rows] == label]] for label in (0, 1))
        return Grant(self.threat, budget, benign, malicious, self.seed)

    def attack(self, name: str, target: DefenseTarget, knowledge: Grant, queries: int) -> Claims:
        """Run a query attack on the malware that `target` detects, with so many `queries` a row."""
        meter = Meter(target.live(self.seed), target.threshold, self.threat, target.X, queries)
        return run_attack(name, meter, knowledge)

    def costs(self, target: DefenseTarget, X: Matrix, proposals: Proposals) -> Floats:
        """For each row, the cost of its cheapest proposal that passes at least half the time, or inf."""
        if not len(proposals.row):
            return np.full(X.shape[0], np.inf)
        problem = Problem(self.threat, target.detector.score, None, target.threshold, self.unlimited)
        return judge(problem, X, Findings(np.zeros(X.shape[0]), proposals)).upper


def build_defense(trainer: MemberTrainer, name: str) -> Detector:
    """One of `RECIPES`, with scores from 0 to 1."""
    title, recipe = RECIPES[name]
    lowered = trainer.bits.widened(recipe(trainer))
    link = Link() if isinstance(lowered.form, Pool) else Link((Step("sigmoid"),))
    return detector_of(Lowered(lowered.form, link, lowered.fill), title)


def detector_of(lowered: Lowered, title: str) -> Detector:
    return Model(lowered, None, THRESHOLD, title).detector()
