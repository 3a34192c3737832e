"""One seed's rows and defenses, and the few ways in which the experiments meet a defense."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from redan.attacks.catalogue import run_attack
from redan.attacks.meter import Claims, Grant, Meter
from redan.auditor.referee import judge
from redan.core.arrays import Bools, Floats, Ints, Matrix
from redan.defenses.pools.recipes import RECIPES
from redan.defenses.pools.workshop import Workshop
from redan.defenses.task import Task
from redan.models.detector import Detector
from redan.models.forms import Link, Lowered, Pool, Step
from redan.models.saved import Model
from redan.rules.edits import Proposals
from redan.search.problem import Findings, Problem
from redan.studies.mtd.apps import Corpus, divide

# The paper's defenses, and one StratDef that moves even where its game picks a single member.
EVALUATED = (
    "deepmtd",
    "morphence",
    "mtdeep",
    "stratdef",
    "stratdef-variety-uniform",
    "majority",
    "veto",
    "nn-at",
)
# A table, a row and a column, and the figure that stands there.
Figure = tuple[str, str, str, float]


@dataclass(frozen=True)
class Size:
    # The most rows of each class, and the most malicious rows attacked and audited.
    rows: int = 20_000
    attacked: int = 230
    audited: int = 200
    # The sizes of synthetic set below the whole, and the percentages of training data, that are tried.
    synthetic: tuple[int, ...] = (10, 100)
    training: tuple[int, ...] = (25, 50, 75)
    effort: float = 0.3


@dataclass(frozen=True)
class Target:
    """A defense and the malware that it detects at least half the time."""

    detector: Detector
    threshold: float
    X: Matrix

    def live(self, seed: int) -> Callable[[Matrix], Floats]:
        return self.detector.session(seed) if self.detector.session else self.detector.score


def mean(values: Floats | Ints | Bools) -> float:
    return float(np.mean(values)) if len(values) else np.nan


class Arena:
    def __init__(self, corpus: Corpus, size: Size, seed: int, jobs: int) -> None:
        self.corpus, self.size, self.seed, self.jobs = corpus, size, seed, jobs
        self.X, self.y, self.threat = corpus.table.X, np.asarray(corpus.table.y), corpus.threat
        self.parts = divide(self.y, size.rows, seed)
        self.victims = self.X[self.parts.victims[: size.attacked]]
        # The paper sets no budget, and this one buys every edit.
        self.unlimited = float(self.threat.price[self.threat.free].sum())

    def task(self, budget: float, fpr: float = 0.01) -> Task:
        """The training rows, then the validation rows."""
        table = self.corpus.table.take(np.concatenate([self.parts.train, self.parts.validation]))
        return Task(table, self.threat, budget, fpr, np.arange(self.X.shape[1]), self.seed, self.jobs)

    def workshop(self, budget: float, fpr: float | None) -> Workshop:
        validation = len(self.parts.train) + np.arange(len(self.parts.validation))
        return Workshop(self.task(budget), fpr, validation)

    @cached_property
    def defenses(self) -> dict[str, Target]:
        """As the paper runs them: each member at its own threshold, whatever the false positives."""
        shop = self.workshop(self.unlimited, None)
        return {RECIPES[name][0]: self.target(built(shop, name), 0.5, self.victims) for name in EVALUATED}

    def target(self, detector: Detector, threshold: float, X: Matrix) -> Target:
        return Target(detector, threshold, X[np.flatnonzero(detector.score(X) > threshold)])

    def grant(self, rows: Ints, budget: float) -> Grant:
        benign, malicious = (self.X[rows[self.y[rows] == label]] for label in (0, 1))
        return Grant(self.threat, budget, benign, malicious, self.seed)

    def attack(self, name: str, target: Target, grant: Grant, queries: int) -> Claims:
        meter = Meter(target.live(self.seed), target.threshold, self.threat, target.X, queries)
        return run_attack(name, meter, grant)

    def costs(self, target: Target, X: Matrix, proposals: Proposals) -> Floats:
        """The referee's price for each row: its cheapest proposal that passes at least half the time."""
        problem = Problem(self.threat, target.detector.score, None, target.threshold, self.unlimited)
        if not len(proposals.row):
            return np.full(X.shape[0], np.inf)
        return judge(problem, X, Findings(np.zeros(X.shape[0]), proposals)).upper


def built(shop: Workshop, name: str) -> Detector:
    """A defense that flags scores above 0.5."""
    title, recipe = RECIPES[name]
    lowered = shop.bits.widened(recipe(shop))
    link = Link() if isinstance(lowered.form, Pool) else Link((Step("sigmoid"),))
    return detector_of(Lowered(lowered.form, link, lowered.fill), title)


def detector_of(lowered: Lowered, title: str) -> Detector:
    return Model(lowered, None, 0.5, title).detector()
