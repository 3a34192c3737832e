"""The rows and the trained members that the defenses of one task share."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from scipy import sparse

from redan.attacks.crafting import crafted_rows, suited
from redan.core.arrays import Floats, Ints, Matrix
from redan.core.spool import join_rows
from redan.defenses.bits import Bits
from redan.defenses.pools import networks
from redan.defenses.pools.cuts import clear, recut
from redan.defenses.task import Task
from redan.models.forms import Form, Lowered, Pool
from redan.models.load import as_detector
from redan.rules.threat import Threat
from redan.training.fit import fitted, library_csr
from redan.training.splits import split

COLUMNS = 768
FAMILIES = ("tree", "network", "forest", "svm")
# Adversarial examples added to each family's training rows, as a share of those rows.
PROPORTIONS = (0.0, 0.1, 0.25)
# The most validation rows that one attack is tried on.
ATTACKED = 200


@dataclass(frozen=True)
class Member:
    """A model of the workshop's columns, which flags a row whose margin is above `cut`."""

    form: Form
    cut: float = 0.0
    family: str = "network"

    def flags(self, X: Matrix) -> Any:
        return self.form.margin(X) > self.cut


class Workshop:
    """Members are compared on the rows `validation`, each cut at `fpr` there, or where it cuts itself."""

    def __init__(self, task: Task, fpr: float | None, validation: Ints | None = None) -> None:
        self.task, self.fpr, self.bits = task, fpr, Bits.of(task, COLUMNS)
        bits, threat = self.bits, task.threat
        if validation is None:
            validation = split(task.table, 0.2, task.seed).test
        fitted = np.setdiff1d(np.arange(len(bits.y)), validation)
        X = bits.X if bits.X.nnz < 0.05 * math.prod(bits.X.shape) else bits.X.toarray()
        self.X, self.y = X[fitted], bits.y[fitted]
        self.check = X[validation], bits.y[validation]
        # Without its constraints the attacker can only do more, which errs on safety.
        columns = ("increase", "decrease", "price", "binary", "integer", "low", "high")
        names = tuple(threat.names[column] for column in bits.kept)
        self.threat = Threat(names, threat.combine, *(getattr(threat, name)[bits.kept] for name in columns))

    def rng(self, purpose: str) -> np.random.Generator:
        """Each purpose has its own stream, so a defense is the same whichever others were built before it."""
        return np.random.default_rng([self.task.seed, *purpose.encode()])

    def seed(self, purpose: str) -> int:
        return int(self.rng(purpose).integers(2**31))

    @cached_property
    def teacher(self) -> Any:
        """The network that students start from."""
        return networks.trained(self.X, self.y, (64, 32), self.seed("teacher"))

    @cached_property
    def vanilla(self) -> list[Member]:
        return [self._fitted(family, self.X, self.y) for family in FAMILIES]

    @cached_property
    def examples(self) -> Matrix:
        """Training malware edited to pass the vanilla models, in random order."""
        return self.evading(self.vanilla, max(PROPORTIONS), "examples")

    @cached_property
    def candidates(self) -> list[Member]:
        """Every family, plain and adversarially trained at each proportion."""
        members = list(self.vanilla)
        for share in PROPORTIONS[1:]:
            X, y = self.grown(self.examples, share)
            for family in FAMILIES:
                self.task.progress("Training", len(members), len(PROPORTIONS) * len(FAMILIES))
                members.append(self._fitted(family, X, y))
        return members

    @cached_property
    def vanilla_attacks(self) -> list[Matrix]:
        return self.attacks(self.vanilla)

    def grown(self, examples: Matrix, share: float) -> tuple[Matrix, Any]:
        """The training rows, and up to `share` as many examples."""
        examples = examples[: round(share * len(self.y))].astype(np.float32)
        return join_rows([self.X, examples]), np.concatenate([self.y, np.ones(examples.shape[0], np.int8)])

    def evading(self, members: list[Member], share: float, purpose: str, quick: bool = False) -> Matrix:
        """Up to about `share` of the training size in edited malware that passes one of the members."""
        rng, malware = self.rng(purpose), np.flatnonzero(self.y)
        plans = [(m, name) for m in members for name in suited(Lowered(m.form)) if not quick or name != "bim"]
        # Some attempts fail, so twice as many are made.
        each, parts = math.ceil(2 * share * len(self.y) / len(plans)), []
        for member, name in plans:
            rows = self._crafted(member, name, self.X[rng.permutation(malware)[:each]])
            parts.append(rows[np.flatnonzero(~member.flags(rows))])
        found = join_rows(parts)
        return found[rng.permutation(found.shape[0])]

    def attacks(self, members: list[Member]) -> list[Matrix]:
        """The validation malware after each attack on each member."""
        X, y = self.check
        malware = X[self.rng("attacks").permutation(np.flatnonzero(y))[:ATTACKED]]
        return [self._crafted(m, name, malware) for m in members for name in suited(Lowered(m.form))]

    def tuned(self, member: Member) -> Member:
        """The member at the false-positive rate that it will run at."""
        if self.fpr is None:
            return member
        X, y = self.check
        alone = Pool((member.form,), np.zeros(1), np.ones(1, np.int64), "vote")
        moved = recut(Lowered(alone), X[np.flatnonzero(y == 0)], self.fpr).form
        assert isinstance(moved, Pool)
        return Member(member.form, float(moved.cuts[0]), member.family)

    def accuracy(self, members: list[Member]) -> Floats:
        X, y = self.check
        return np.array([np.mean(member.flags(X) == y) for member in members])

    def _crafted(self, member: Member, name: str, X: Matrix) -> Matrix:
        return crafted_rows(name, Lowered(member.form), self.threat, X, self.task.budget, member.cut)

    def _fitted(self, family: str, X: Matrix, y: Any) -> Member:
        from sklearn.ensemble import RandomForestClassifier
        from sklearn.svm import LinearSVC
        from sklearn.tree import DecisionTreeClassifier

        seed = self.seed(f"{family} {len(y)}")
        if family == "network":
            return Member(networks.form_of(networks.trained(X, y, (100, 50), seed)))
        estimator = {
            "tree": DecisionTreeClassifier(max_depth=5, random_state=seed),
            "forest": RandomForestClassifier(31, max_depth=100, random_state=seed, n_jobs=self.task.jobs),
            "svm": LinearSVC(random_state=seed),
        }[family]
        if sparse.issparse(X):
            X = library_csr(X, np.float32)
        detector = as_detector(fitted(estimator, X, y))
        lowered = detector.lower()
        assert detector.threshold is not None
        return Member(lowered.form, float(clear(np.array(lowered.link.cuts(detector.threshold)[0]))), family)
