"""A transfer attack and its two baselines: craft on substitutes, and keep what enough of them let through.

The paper is "Effectiveness of Moving Target Defenses for Adversarial Attacks in ML-based Malware Detection".
"""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Literal

import numpy as np

from redan.attacks.crafting import attacks_for, craft
from redan.attacks.meter import Attack, Claims, Grant, Meter, TooFewLabelsError
from redan.core.arrays import Bools, Floats, Matrix
from redan.core.spool import join_rows
from redan.data.table import Table, default_names
from redan.models.forms import Layer, Linear, Link, Lowered, Step
from redan.models.forms.base import filled
from redan.rules.edits import Proposals, apply
from redan.training.estimators import library_csr
from redan.training.fit import fit

Strategy = Literal["diverse", "single-dnn", "ensemble-dnn"]

_TREE = {"n_estimators": 1, "bootstrap": False, "max_features": None, "max_depth": 5}
_NETWORK = {"hidden_layer_sizes": [100, 50]}
# The paper's Appendix B. It does not give the ensemble's networks, so the last two are Redan's choice.
SUBSTITUTES: dict[str, list[tuple[str, Mapping[str, object]]]] = {
    "diverse": [("forest", _TREE), ("mlp", _NETWORK), ("forest", {"max_depth": 100}), ("svm", {})],
    "single-dnn": [("mlp", _NETWORK)],
    "ensemble-dnn": [("mlp", {"hidden_layer_sizes": sizes}) for sizes in ([100, 50], [128], [64, 64, 32])],
}


@dataclass(frozen=True)
class Transfer:
    """The attack's settings."""

    # Gray-box substitutes learn the true labels; black-box ones, the target's verdicts.
    gray: bool = False
    strategy: Strategy = "diverse"
    # The share of substitutes that an example must evade. The baselines make no such check.
    theta: float = 0.75
    # The most rows to learn from. The paper's synthetic sets have 1,423 to 1,513.
    size: int = 1500


@dataclass(frozen=True)
class Examples:
    """Edits that evade the substitute that they were crafted on: any number for each row."""

    proposals: Proposals
    # The share of all substitutes that each evades.
    evaded_share: Floats

    def evading(self, theta: float) -> Proposals:
        """The edits that evade at least the share `theta` of the substitutes, in falling order of it."""
        order = np.argsort(-self.evaded_share, kind="stable")
        return self.proposals.take(order[self.evaded_share[order] >= theta])


def substitute(X: Matrix, y: Bools, kind: str, settings: Mapping[str, object], seed: int) -> Lowered:
    """One model of these rows, which flags scores above 0.5."""
    if y.all() or not y.any():
        raise TooFewLabelsError(
            f"The {len(y):,} rows that the substitutes learn from all have one label. "
            "Give more --queries, or more rows of both classes."
        )
    if kind != "svm":
        names = default_names(X.shape[1])
        table = Table(names, X, y.astype(np.int8), np.arange(len(y)), source="the substitutes' rows")
        return fit(table, kind, settings, seed=seed).lowered
    from sklearn.svm import LinearSVC

    fill = np.zeros(X.shape[1])
    with warnings.catch_warnings(action="ignore"):
        svm = LinearSVC(random_state=seed % 2**31).fit(library_csr(filled(X, fill), np.float64), y)
    return Lowered(Linear(Layer(svm.coef_.T, svm.intercept_)), Link((Step("sigmoid"),)), fill)


def substitutes(X: Matrix, y: Bools, strategy: Strategy = "diverse", seed: int = 0) -> list[Lowered]:
    return [substitute(X, y, *recipe, seed + k) for k, recipe in enumerate(SUBSTITUTES[strategy])]


def learning_set(meter: Meter, grant: Grant, settings: Transfer) -> tuple[Matrix, Bools]:
    """Up to `size` granted rows, half of each class where there are enough, with their labels."""
    rng = np.random.default_rng(grant.seed)
    malicious = meter.X if grant.malicious is None else grant.malicious
    # Half of a row's queries, up to one for each of 5 white-box attacks, are kept for trying its examples.
    size = settings.size if settings.gray else min(settings.size, meter.spare(min(5, meter.limit // 2)))
    parts = [rows[rng.permutation(rows.shape[0])[: size // 2]] for rows in (grant.benign, malicious)]
    X = join_rows(parts)
    y = np.arange(X.shape[0]) >= parts[0].shape[0] if settings.gray else meter.flagged(X)
    return X, y


def examples(models: Sequence[Lowered], grant: Grant, X: Matrix) -> Examples:
    """Every attack that suits each substitute, on every row, cut to the budget."""
    parts = [Proposals.none()]
    evaded_share = [np.empty(0)]
    for k, model in enumerate(models):
        for name in attacks_for(model):
            crafted = craft(name, model, grant.threat, X, grant.budget)
            edited = apply(grant.threat, X, crafted).X
            evades = np.array([other.score(edited) <= 0.5 for other in models])
            kept = np.flatnonzero(evades[k] & (np.diff(crafted.start) > 0))
            parts.append(crafted.take(kept))
            evaded_share.append(evades.mean(axis=0)[kept])
    return Examples(Proposals.joined(*parts), np.concatenate(evaded_share))


def transfer_examples(meter: Meter, grant: Grant, settings: Transfer, X: Matrix | None = None) -> Examples:
    """Train the substitutes, and craft for `X`: by default, the rows under attack."""
    grant.need_flips("transfer")
    grant.need_benign("transfer")
    models = substitutes(*learning_set(meter, grant, settings), settings.strategy, grant.seed)
    return examples(models, grant, meter.X if X is None else X)


def transfer_attack(meter: Meter, grant: Grant, settings: Transfer = Transfer()) -> Claims:
    """Craft the examples, and try on the target those that pass the check."""
    theta = settings.theta if settings.strategy == "diverse" else 0.0
    return try_in_turn(meter, transfer_examples(meter, grant, settings).evading(theta))


def try_in_turn(meter: Meter, candidates: Proposals) -> Claims:
    """Claim each row's candidates that pass. A row with no query to spend claims its first untried."""
    waiting = np.arange(len(candidates.row))
    firsts = np.unique(candidates.row, return_index=True)[1]
    claims = [meter.claim(candidates.take(firsts[~meter.open[candidates.row[firsts]]]))]
    while len(waiting := waiting[meter.open[candidates.row[waiting]]]):
        turn = np.unique(candidates.row[waiting], return_index=True)[1]
        trials = candidates.take(waiting[turn])
        waiting = np.delete(waiting, turn)
        claims.append(meter.claim(trials.take(np.flatnonzero(meter.ask(trials).passed))))
    return Claims.joined(*claims)


ATTACKS = [
    Attack(name, "transfer", partial(transfer_attack, settings=settings))
    for name, settings in {
        "transfer-black": Transfer(),
        "transfer-gray": Transfer(gray=True),
        "single-dnn": Transfer(strategy="single-dnn"),
        "ensemble-dnn": Transfer(strategy="ensemble-dnn"),
    }.items()
]
