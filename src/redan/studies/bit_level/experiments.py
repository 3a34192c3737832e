"""The paper's experiments on one split of the apps."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from redan.core.arrays import Ints
from redan.data import Table
from redan.faults.experiment import BitflipExperiment
from redan.faults.injection import FaultInjector
from redan.faults.sensitivity import sensitivity
from redan.faults.settings import BitflipSettings
from redan.faults.target import fault_target
from redan.models.forms import Kernel
from redan.models.saved import Model
from redan.studies.bit_level.paper import SVMS
from redan.training.fit import fit
from redan.training.splits import distinct, labels_of, row_groups

Entry = dict[str, Any]


@dataclass(frozen=True)
class Size:
    rows: int | None = None
    flips: int = 25
    # The MLP outlasts the others.
    mlp_flips: int = 60
    beam: int = 4
    draws: int = 10
    lstm_rows: int = 400
    # Over each kind's own.
    settings: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)


def divide(table: Table, split: str, size: Size, seed: int) -> tuple[Ints, Ints, float]:
    """Training rows, held-out rows, and the share of those that equal a training row."""
    y, groups, rng = labels_of(table), row_groups(table.X), np.random.default_rng(seed)
    rows = distinct(groups, y) if split == "distinct" else np.arange(len(y))
    if split == "distinct":
        # A vector with both labels would still stand on both sides.
        rows = rows[np.bincount(groups[rows])[groups[rows]] == 1]
    rows = rng.permutation(rows)[: size.rows]
    test = rng.permutation(np.concatenate([rows[y[rows] == label][::5] for label in (0, 1)]))
    train = np.setdiff1d(rows, test)
    return train, test, float(np.isin(groups[test], groups[train]).mean())


def examine(
    kind: str, train: Table, test: Table, size: Size, seed: int, spread: Callable[..., Iterator[Any]]
) -> Entry:
    """Train one of the paper's models, and measure all that the paper measures on it."""
    model = fit(train, kind, size.settings.get(kind), seed=seed)
    test = test.take(np.arange(len(test))[: size.lstm_rows if kind == "lstm" else None])
    subject = fault_target(model.detector(), test.X, labels_of(test), test.names, model.threshold)
    settings = BitflipSettings(flips=size.mlp_flips if kind == "mlp" else size.flips, seed=seed)
    experiment = BitflipExperiment(subject, settings, spread)
    widened = replace(experiment, settings=replace(settings, beam=1 if kind == "lstm" else size.beam))
    noise = FaultInjector(subject, subject.stored("float32"), seed, spread)
    found: Entry = {
        **widened.main(),
        "rows": len(test),
        "held_out": experiment.held_out(),
        "sweep": noise.sweep(["emissions"]) if kind == "hmm" else noise.sweep(),
        "capacity": noise.capacity(size.draws),
    }
    if kind == "mlp":
        found["by_tensor"] = experiment.by_tensor()
    if kind == "hmm":
        found["sensitivity"] = sensitivity(subject, found["flips"], seed)
    if kind in SVMS:
        found["features"] = dict(Counter(_features(model, found["flips"], test.names)).most_common())
    return found


def _features(model: Model, flips: list[Entry], names: tuple[str, ...]) -> Iterator[str]:
    """The feature of each flipped weight, or all those of the stored row that it weighs."""
    form = model.lowered.form
    for flip in flips:
        if isinstance(form, Kernel):
            yield from (names[column] for column in form.likeness.pull[:, [flip["point"]]].nonzero()[0])
        else:
            yield flip["feature"]
