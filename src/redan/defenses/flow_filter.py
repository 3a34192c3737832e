"""The paper "Adv-Bot: Realistic Adversarial Botnet Attacks": its filter, which rejects perturbed flows.

Three networks tell perturbed flows from clean ones, each by one group of features, and their answers are
fused. Filter and detector together are one `Blend`, so the pair saves as one model and gets proofs.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal, Self, TypeAlias, get_args

import numpy as np

from redan.attacks.adv_bot import gauges
from redan.core.arrays import Floats, Ints, Matrix, to_dense
from redan.core.errors import InputError
from redan.data.table import Table
from redan.models.forms import Blend, Forest, Link, Lowered, Step
from redan.models.forms.base import filled
from redan.models.saved import Model
from redan.models.trees import Nodes
from redan.rules.threat import Threat
from redan.training.fit import fit
from redan.training.metrics import Metrics
from redan.training.prepare import fill_values, informative_columns
from redan.training.splits import MIN_PER_CLASS, labels_of, row_groups, split

Fusion: TypeAlias = Literal["weighted", "dempster-shafer"]
# The settings of each of the filter's networks.
NETWORK = {"hidden_layer_sizes": [32, 16]}
# No detector is taken as certain, since Dempster's rule is undefined where two certainties conflict.
_MAX_WEIGHT = 0.999


class TooFewEvasions(InputError):
    """There is nothing for a filter to learn."""


def fuse(
    members: Sequence[Lowered], weights: Floats, fusion: Fusion, vetoes: Sequence[Lowered] = ()
) -> Lowered:
    """One score from the members' probabilities: above 0.5 where they reject a flow, or a veto scores 1.

    "weighted" is the paper's Eq. 7, their mean by weight. "dempster-shafer" discounts each by its weight
    and combines them by Dempster's rule. The rule favours "adversarial" exactly when the members'
    `_evidence` sums to more than 0, and the score is the sigmoid of that sum.
    """
    if fusion == "weighted":
        shares = weights / weights.sum()
        veto = 1.0
        # With a veto the sum can reach 2. The table brings it back to 1, and keeps 0.5 in place.
        step = Step("table", xs=(0.0, 0.5, 2.0), ys=(0.0, 0.5, 1.0)) if vetoes else Step("affine")
    else:
        weights = np.minimum(weights, _MAX_WEIGHT)
        members = [
            _add_step(member, _evidence(weight)) for member, weight in zip(members, weights, strict=True)
        ]
        shares = np.ones(len(members))
        # More than all the evidence that the members can give for "clean".
        veto = 1 - np.log1p(-weights).sum()
        step = Step("sigmoid")
    return Lowered(Blend((*members, *vetoes), np.append(shares, [veto] * len(vetoes))), Link((step,)))


def _evidence(weight: float) -> Step:
    """The log ratio of the plausibilities of "adversarial" and "clean", as a table over a member's answer."""
    p = np.concatenate([[0], 1 / (1 + np.exp(-np.linspace(-14, 14, 281))), [1]])
    ratio = np.log1p(-weight * (1 - p)) - np.log1p(-weight * p)
    return Step("table", xs=tuple(p.tolist()), ys=tuple(np.maximum.accumulate(ratio).tolist()))


def _add_step(member: Lowered, step: Step) -> Lowered:
    """The member with one more step on its score, and without its `fill`."""
    return Lowered(member.form, replace(member.link, steps=(*member.link.steps, step)))


def balanced_mixture(clean: Table, labels: Ints, adversarial: Matrix, seed: int) -> Table:
    """As many clean rows, with these labels, as adversarial ones, labelled 1."""
    rng = np.random.default_rng(seed)
    count = min(len(clean), adversarial.shape[0])
    clean_rows, adversarial_rows = (
        rng.permutation(size)[:count] for size in (len(clean), adversarial.shape[0])
    )
    X = np.vstack([to_dense(clean.X[clean_rows]), adversarial[adversarial_rows]])
    y = np.append(labels[clean_rows], np.ones(count)).astype(np.int8)
    return Table(clean.names, X, y, rows=np.arange(len(y)), source=clean.source, named=clean.named)


@dataclass(frozen=True)
class FlowFilter:
    """A trained filter, and the detector that it guards."""

    # The detector behind the filter. Its `fill` serves the networks too.
    detector: Model
    # A network for each group of features that the data has: modifiable, dependent and fixed.
    members: dict[str, Lowered]
    # Each one's detection rate on flows held out from its training.
    weights: Floats

    @classmethod
    def fit(cls, detector: Model, threat: Threat, clean: Table, adversarial: Matrix, seed: int = 0) -> Self:
        """Learn to tell the `adversarial` flows from the `clean` ones, benign and malicious alike."""
        if len(np.unique(row_groups(adversarial))) < 2 * MIN_PER_CLASS:
            raise TooFewEvasions(
                f"Adv-Bot gets too few flows of {clean.source} past this detector under {threat.source} "
                "for a filter to learn from. Give more malicious flows, or wider rules."
            )
        detector = replace(detector, lowered=_with_fill(detector.lowered, clean))
        fill = detector.lowered.fill
        table = balanced_mixture(clean, np.zeros(len(clean), np.int8), adversarial, seed)
        table = replace(table, X=filled(table.X, fill))
        parts = split(table, seed=seed, by="random")
        known, unseen = table.take(parts.train), table.take(parts.test)
        # Where the attacker's moves are actions, the columns that show them stand in as the modifiable ones.
        modifiable = np.isin(np.arange(len(threat.names)), gauges(threat, np.flatnonzero(threat.free))[0])
        groups = {
            "modifiable": modifiable,
            "dependent": ~modifiable & ~threat.frozen,
            "fixed": ~modifiable & threat.frozen,
        }
        recorded = informative_columns(known.X[:, : len(threat.names) - threat.actions], 1)
        members = {}
        weights = []
        for name, group in groups.items():
            columns = np.intersect1d(np.flatnonzero(group), recorded)
            if len(columns):
                names = tuple(table.names[at] for at in columns)
                network = fit(known.keep(names), "mlp", NETWORK, seed=seed).lowered
                members[name] = Lowered(network.form.remap(columns, len(table.names)), network.link)
                weights.append(Metrics.of(labels_of(unseen), members[name].score(unseen.X), 0.5).detection)
        return cls(detector, members, np.maximum(weights, 1e-3))

    def parts(self) -> dict[str, Lowered]:
        """Each network and each fusion on its own. A score above 0.5 rejects the flow as adversarial."""
        members = list(self.members.values())
        fused = {fusion: fuse(members, self.weights, fusion) for fusion in get_args(Fusion)}
        fill = self.detector.lowered.fill
        return {name: replace(part, fill=fill) for name, part in (self.members | fused).items()}

    def pipeline(self, fusion: Fusion = "weighted") -> Model:
        """The model that flags what the filter rejects, and what the detector flags."""
        weights = dict(zip(self.members, self.weights.tolist(), strict=True))
        recipe = {"kind": "flow-filter", "fusion": fusion, "weights": weights}
        members = list(self.members.values())
        return _combine(self.detector, members, self.weights, fusion, f"Adv-Bot's filter ({fusion})", recipe)


def retrained_pair(detector: Model, clean: Table, adversarial: Matrix, seed: int = 0) -> tuple[Model, Model]:
    """The paper's baseline: a network that was also trained on adversarial flows, and it with the detector.

    A flow is adversarial where the two disagree, so the pair lets through only what neither flags.
    """
    detector = replace(detector, lowered=_with_fill(detector.lowered, clean))
    table = balanced_mixture(clean, labels_of(clean), adversarial, seed)
    robust = fit(table, "mlp", NETWORK, seed=seed, fill=detector.lowered.fill)
    members = [Lowered(robust.lowered.form, robust.lowered.link)]
    recipe = {"kind": "adversarial-training-detection"}
    return robust, _combine(detector, members, np.ones(1), "weighted", "A retrained network", recipe)


def _combine(
    detector: Model,
    members: list[Lowered],
    weights: Floats,
    fusion: Fusion,
    name: str,
    recipe: Mapping[str, object],
) -> Model:
    """One model that flags what the fused `members` reject, and what the detector flags."""
    verdict = _add_step(detector.lowered, Step("above", shift=detector.threshold))
    lowered = replace(fuse(members, weights, fusion, [verdict]), fill=detector.lowered.fill)
    description = f"{name} in front of {detector.description}"
    return Model(lowered, detector.names, 0.5, description, {**recipe, "detector": detector.recipe})


def _with_fill(detector: Lowered, table: Table) -> Lowered:
    """The same detector with a value for every missing cell, since a network cannot read one."""
    if isinstance(detector.form, Blend):
        raise InputError("The filter cannot stand in front of a vote of several models. Give one model.")
    X = to_dense(table.X)
    own = np.full(X.shape[1], np.nan) if detector.fill is None else detector.fill
    form = detector.form
    unfilled = np.isnan(own)
    fill = np.where(unfilled, fill_values(X, table.zero_one, apart=False), own)
    if isinstance(form, Forest) and len(columns := form.used[unfilled[form.used]]):
        # Trees send a missing cell their own way. A value below the column's range now takes that way.
        lowest = np.fmin.reduce(X[:, columns], initial=0)
        fill[columns] = lowest - np.maximum(1, -lowest)
        left = np.where(form.feature < 0, -1, form.left)
        nodes = Nodes(
            form.roots, form.feature, form.threshold, form.missing_left, left, form.right, form.value
        )
        for column in columns:
            nodes = nodes.as_missing(fill[column], fill[column], nodes.feature == column)
        form = nodes.forest(form.width, form.bias, form.precision, form.extra_slack)
    return Lowered(form, detector.link, fill)
