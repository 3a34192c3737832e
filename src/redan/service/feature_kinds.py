"""Which of a model's features are 0/1 and which are numeric, from whatever evidence there is.

The service needs this twice. A 0/1 feature must not be given another number, which could outweigh all the
rest in a linear model or a network. And a numeric feature must not be left out, since 0 would be a guess.
"""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from redan.core.arrays import Bools, Floats
from redan.data import Table
from redan.models.forms import Dense, Forest, Form, Hmm, Kernel, Linear, Lowered, Lstm, Neighbours, Pool
from redan.models.saved import Model
from redan.service.fast_path import LARGEST_ORDINARY

# Trees that split this many features, each between 0 and 1 only, were trained on 0/1 features alone.
_CONVINCING_FEATURES = 8
# How far a library's split of a 0/1 feature lies from the round number that it stands for.
_SPLIT_TOLERANCE = 1e-4


@dataclass(frozen=True, kw_only=True)
class FeatureKinds:
    """Sets of features' names. A feature that is in none may be left out, and takes any number."""

    # These take only 0, 1 or a missing value.
    binary: frozenset[str] = frozenset()
    # These held only 0 and 1, but beside numeric features, so each may be a count that is seldom higher.
    # Another number is taken as long as the row does not pass thanks to it.
    likely_binary: frozenset[str] = frozenset()
    # Every row must give these.
    numeric: frozenset[str] = frozenset()
    # These may be numeric or 0/1. A row of zeros and ones may leave them out, and no other row may.
    undecided: frozenset[str] = frozenset()
    # The undecided features that may well be 0/1, and in which a large number can turn a verdict.
    unchecked: frozenset[str] = frozenset()
    # Text columns that take only the values which the features' names list.
    closed: frozenset[str] = frozenset()


def text_columns(names: Iterable[str]) -> dict[str, list[str]]:
    """The values of each column that appears in `names` as indicator features, `column=value`."""
    features = dict.fromkeys(names)
    columns: dict[str, list[str]] = {}
    for name in features:
        column, equals, value = name.partition("=")
        if equals and column not in features:
            columns.setdefault(column, []).append(value)
    return columns


def kinds_from_model(names: tuple[str, ...], converted: Lowered | None, own: Model | None) -> FeatureKinds:
    """What a model shows of its features `names`: by its arrays `converted`, or as Redan's `own`."""
    every = frozenset(names)
    recorded = None if own is None else own.zero_one
    if recorded is not None:
        all_binary = bool(recorded.all())
    else:
        all_binary = (own is not None and _fitted_unscaled(own.lowered)) or (
            converted is not None and _shows_binary_training(converted.form, names)
        )
    if all_binary:
        return FeatureKinds(binary=every)
    if converted is not None and isinstance(converted.form, Forest):
        return _kinds_from_splits(names, converted.form)
    if recorded is None:
        return FeatureKinds(undecided=every, unchecked=every)
    return FeatureKinds(undecided=every, likely_binary=_chosen_names(names, recorded))


def kinds_from_table(table: Table, closed: frozenset[str]) -> FeatureKinds:
    """The kinds in the operator's `table`, which overrules the model. `closed` is passed through."""
    zero_one = _chosen_names(table.names, table.zero_one)
    if table.zero_one.all():
        return FeatureKinds(binary=zero_one, closed=closed)
    # A file that lists each row's features leaves out zeros of any kind.
    numeric = frozenset() if table.implicit_zeros else frozenset(table.names) - zero_one
    return FeatureKinds(numeric=numeric, likely_binary=zero_one, closed=closed)


def _kinds_from_splits(names: tuple[str, ...], forest: Forest) -> FeatureKinds:
    """Trees answer alike for all values beyond a feature's last split, so 1000 gains no more than 1."""
    sizes = np.abs(forest.threshold)
    unusual = _real_splits(forest) & ~_is_near(sizes, (0, 0.5, 1, 2))
    return FeatureKinds(
        # Random cuts and imputed values can put the split of a 0/1 feature anywhere up to 2.
        numeric=frozenset(names[column] for column in np.unique(forest.feature[unusual & (sizes > 2)])),
        undecided=frozenset(names[column] for column in np.unique(forest.feature[unusual])),
    )


def _chosen_names(names: tuple[str, ...], chosen: Bools) -> frozenset[str]:
    return frozenset(names[column] for column in np.flatnonzero(chosen))


def _fitted_unscaled(model: Lowered) -> bool:
    """Whether a model of release 0.2.0 was trained on 0/1 features alone.

    Those files do not record it. But for any other table, training scaled the columns, which left a `centre`
    or a first layer of ramps, and filled missing cells with medians and not with 0. Trees are not scaled.
    """
    if model.fill is None or model.fill.any():
        return False
    members = model.form.members if isinstance(model.form, Pool) else (model.form,)
    return all(_is_unscaled(member) for member in members)


def _is_unscaled(form: Form) -> bool:
    match form:
        case Linear():
            return form.centre is None
        case Dense():
            is_ramps = (np.count_nonzero(form.layers[0].weights, axis=0) == 1).all()
            return form.centre is None and not is_ramps
        case Lstm():
            return bool(np.isin(form.scale, (0, 1)).all()) and not form.shift.any()
        case Forest():
            return _splits_as_binary(form)
    return isinstance(form, Hmm)


def _shows_binary_training(form: Form, names: tuple[str, ...]) -> bool:
    """Whether anyone's model shows that it was trained on 0/1 features alone. Weights never do."""
    if isinstance(form, Kernel | Neighbours):
        # The stored training rows have one value other than 0.
        return len(np.unique(form.likeness.pull.data)) == 1
    if not isinstance(form, Forest) or not _splits_as_binary(form):
        return False
    texts = text_columns(names)
    plain = {column for column, name in enumerate(names) if name.partition("=")[0] not in texts}
    split = plain.intersection(form.feature[_real_splits(form)].tolist())
    return len(split) >= min(_CONVINCING_FEATURES, len(plain))


def _splits_as_binary(forest: Forest) -> bool:
    """Whether every split is one that a library makes of a 0/1 feature.

    Between 0 and 1, libraries cut at 0, a half, or just below 1. XGBoost parts missing cells from the rest
    just below 0 or just above 2.
    """
    cuts = forest.threshold[_real_splits(forest)]
    return bool(np.where(cuts < 1, _is_near(cuts, (0, 0.5, 1)), (cuts > 2) & _is_near(cuts, (2,))).all())


def _real_splits(forest: Forest) -> Bools:
    """The nodes that are not leaves, and do not merely part missing or infinite cells from the rest."""
    return (forest.feature >= 0) & (np.abs(forest.threshold) < LARGEST_ORDINARY)


def _is_near(values: Floats, marks: tuple[float, ...]) -> Bools:
    return np.abs(values[:, None] - marks).min(axis=1) <= _SPLIT_TOLERANCE
