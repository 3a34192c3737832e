"""Training and caching the members that the moving-target and voting defenses choose from."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np
from scipy import sparse

from redan.attacks.crafting import attacks_for, crafted_rows
from redan.core.arrays import Bools, Floats, Ints, Matrix
from redan.core.spool import join_rows
from redan.defenses.bits import Bits
from redan.defenses.pools import networks
from redan.defenses.pools.cuts import just_above, recut
from redan.defenses.task import Task
from redan.models.forms import Form, Lowered, Pool
from redan.models.load import as_detector
from redan.rules.threat import Threat
from redan.training.estimators import dense_form, fit_estimator, library_csr
from redan.training.splits import split

if TYPE_CHECKING:
    from sklearn.neural_network import MLPClassifier

COLUMNS = 768
FAMILIES = ("tree", "network", "forest", "svm")
# Adversarial examples added to each family's training rows, as a share of those rows.
PROPORTIONS = (0.0, 0.1, 0.25)
VALIDATION_SHARE = 0.2
# The most validation rows that one attack is tried on.
ATTACKED_ROWS = 200
# Rows with a smaller share of ones are kept sparse.
SPARSE_DENSITY = 0.05


@dataclass(frozen=True)
class Member:
    """One model of a pool. It flags a row whose margin is above `cut`."""

    form: Form
    cut: float = 0.0
    family: str = "network"

    def flags(self, X: Matrix) -> Bools:
        """Its verdict on each row."""
        return self.form.margin(X) > self.cut


class MemberTrainer:
    """Trains the members and adversarial examples of one task, each only once, over the columns of `bits`.

    Members are compared on the rows `validation`, at the false-positive rate `fpr` or else as they are.
    """

    def __init__(self, task: Task, fpr: float | None, validation: Ints | None = None) -> None:
        self.task = task
        self.fpr = fpr
        self.bits = bits = Bits.of(task, COLUMNS)
        if validation is None:
            validation = split(task.visible_table, VALIDATION_SHARE, task.seed).test
        training = np.setdiff1d(np.arange(len(bits.y)), validation)
        X = bits.X if bits.X.nnz < SPARSE_DENSITY * math.prod(bits.X.shape) else bits.X.toarray()
        self.X, self.y = X[training], bits.y[training]
        self.validation = X[validation], bits.y[validation]
        # Without its constraints the attacker can only do more, which errs on safety.
        per_column = ("increase", "decrease", "price", "flat_price", "binary", "integer", "low", "high")
        self.threat = Threat(
            names=tuple(task.threat.names[column] for column in bits.kept),
            combine=task.threat.combine,
            **{name: getattr(task.threat, name)[bits.kept] for name in per_column},
        )

    def rng(self, purpose: str) -> np.random.Generator:
        """Each purpose has its own stream, so a defense is the same whichever others were built before it."""
        return np.random.default_rng([self.task.seed, *purpose.encode()])

    def seed(self, purpose: str) -> int:
        """A library's seed, from the stream of that purpose."""
        return int(self.rng(purpose).integers(2**31))

    @cached_property
    def teacher(self) -> "MLPClassifier":
        """The network that students start from."""
        return networks.train_network(self.X, self.y, (64, 32), self.seed("teacher"))

    @cached_property
    def vanilla(self) -> list[Member]:
        """One ordinary model of each family."""
        return [self._fit_member(family, self.X, self.y) for family in FAMILIES]

    @cached_property
    def examples(self) -> Matrix:
        """Training malware edited to pass the vanilla models, in random order."""
        return self.examples_against(self.vanilla, max(PROPORTIONS), "examples")

    @cached_property
    def candidates(self) -> list[Member]:
        """Every family, plain and adversarially trained at each proportion."""
        members = list(self.vanilla)
        for share in PROPORTIONS[1:]:
            X, y = self.augmented(self.examples, share)
            for family in FAMILIES:
                self.task.progress("Training", len(members), len(PROPORTIONS) * len(FAMILIES))
                members.append(self._fit_member(family, X, y))
        return members

    @cached_property
    def vanilla_attacks(self) -> list[Matrix]:
        """The validation malware after each attack on each vanilla model."""
        return self.attacks(self.vanilla)

    def augmented(self, examples: Matrix, share: float) -> tuple[Matrix, Ints]:
        """The training rows and labels, with up to `share` as many adversarial examples."""
        examples = examples[: round(share * len(self.y))].astype(np.float32)
        return join_rows([self.X, examples]), np.concatenate([self.y, np.ones(examples.shape[0], np.int8)])

    def examples_against(
        self, members: list[Member], share: float, purpose: str, quick: bool = False
    ) -> Matrix:
        """Edited malware that passes one of the members, about `share` of the training rows in number.

        `quick` leaves out the slowest attack, the basic iterative method.
        """
        rng = self.rng(purpose)
        malware = np.flatnonzero(self.y)
        runs = [
            (member, attack) for member, attack in _attacks_on(members) if not (quick and attack == "bim")
        ]
        # Some attempts fail, so twice as many are made.
        rows_per_run = math.ceil(2 * share * len(self.y) / len(runs))
        parts = []
        for member, attack in runs:
            rows = self._attack(member, attack, self.X[rng.permutation(malware)[:rows_per_run]])
            parts.append(rows[np.flatnonzero(~member.flags(rows))])
        found = join_rows(parts)
        return found[rng.permutation(found.shape[0])]

    def attacks(self, members: list[Member]) -> list[Matrix]:
        """The validation malware after each attack on each member."""
        X, y = self.validation
        malware = X[self.rng("attacks").permutation(np.flatnonzero(y))[:ATTACKED_ROWS]]
        return [self._attack(member, attack, malware) for member, attack in _attacks_on(members)]

    def calibrated(self, member: Member) -> Member:
        """The member at the false-positive rate that it will run at."""
        if self.fpr is None:
            return member
        X, y = self.validation
        alone = Pool((member.form,), np.zeros(1), np.ones(1, np.int64), "vote")
        moved = recut(Lowered(alone), X[np.flatnonzero(y == 0)], self.fpr).form
        assert isinstance(moved, Pool)
        return Member(member.form, float(moved.cuts[0]), member.family)

    def accuracy(self, members: list[Member]) -> Floats:
        """Each member's accuracy on the unedited validation rows."""
        X, y = self.validation
        return np.array([np.mean(member.flags(X) == y) for member in members])

    def _attack(self, member: Member, attack: str, X: Matrix) -> Matrix:
        return crafted_rows(attack, Lowered(member.form), self.threat, X, self.task.budget, member.cut)

    def _fit_member(self, family: str, X: Matrix, y: Ints) -> Member:
        from sklearn.ensemble import RandomForestClassifier
        from sklearn.svm import LinearSVC
        from sklearn.tree import DecisionTreeClassifier

        seed = self.seed(f"{family} {len(y)}")
        if family == "network":
            return Member(dense_form(networks.train_network(X, y, (100, 50), seed)))
        estimator = {
            "tree": DecisionTreeClassifier(max_depth=5, random_state=seed),
            "forest": RandomForestClassifier(31, max_depth=100, random_state=seed, n_jobs=self.task.jobs),
            "svm": LinearSVC(random_state=seed),
        }[family]
        rows = library_csr(X, np.float32) if sparse.issparse(X) else X
        detector = as_detector(fit_estimator(estimator, rows, y))
        lowered = detector.lower()
        assert detector.threshold is not None
        cut = just_above(np.array(lowered.link.cuts(detector.threshold)[0]))
        return Member(lowered.form, float(cut), family)


def _attacks_on(members: list[Member]) -> list[tuple[Member, str]]:
    """Each member, with the name of each attack that suits its form."""
    return [(member, attack) for member in members for attack in attacks_for(Lowered(member.form))]
