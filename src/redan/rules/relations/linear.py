"""Finding columns that are linear combinations of others, by Gram-Schmidt elimination.

The columns are taken in turn: drivers (those that an edit can change) first, then the others, each set by
rising L1 norm, so that a total comes after its parts. A column that the earlier ones nearly span is fitted to
them on one half of the rows, and the fit is then tested row by row on the other half.
"""

from collections.abc import Iterator, Sequence

import numpy as np

from redan.core.arrays import Bools, Floats, Ints
from redan.rules.relations.sample import (
    LONG_SUM,
    Relation,
    Sample,
    informative_rows,
    linear_text,
    off_mode,
    short_number,
)
from redan.rules.relations.sums import subset_sum
from redan.rules.rounding import decimal_unit, significant_unit

# Elimination is cubic in the columns. Those with the most `informative_rows` are kept.
_MOST_COLUMNS = 800
# Shares of a column's variance that the earlier ones leave unexplained: under the first it adds nothing
# to them, and under the second it is worth fitting.
_DEPENDENT = 1e-12
_NEARLY_DEPENDENT = 0.05
_MOST_FITS = 24
# Rows must outnumber the basis columns by this many, or any column would fit them.
_SPARE_ROWS = 5
# The share of rows on which a fit may fail. Rare terms of a long sum can be absent from the fitted half.
_MOST_MISSES = 0.1
# Rounding error is tolerated only where the target's spread is over this many times that error.
_FINE_SPREAD = 20


def linear_relations(sample: Sample, targets: list[int]) -> list[Relation]:
    """The targets that are a constant plus multiples of other columns."""
    wanted = {target for target in targets if not sample.is_flag[target]}
    if not wanted:
        return []
    order, complete = _variables(sample)
    fit, confirm = (sample.values[half][complete[half]] for half in (sample.fit, sample.confirm))
    candidates = [found for found in _nearly_spanned(fit, order) if found[1] in wanted]
    relations = []
    for _, target, basis in sorted(candidates)[: _MOST_FITS * sample.effort]:
        basis = sample.usable(target, basis)
        weights, constant = fit_linear(fit[:, basis], fit[:, target])
        if not holds(confirm[:, basis], weights, constant, confirm[:, target]):
            continue
        inputs = [variable for variable, weight in zip(basis, weights, strict=True) if weight]
        # Where most rows are of a few kinds, a column is easily a weighted sum of others by chance, though
        # seldom an unweighted one. So a weighted sum must hold for many distinct values of the target.
        is_plain = constant == 0 and np.sum(weights == 1) > len(inputs) / 2
        each = confirm[np.unique(confirm[:, target], return_index=True)[1]]
        is_shown = not sample.is_coarse(target) and len(each) > 2 * len(inputs)
        is_shown = is_shown and holds(each[:, basis], weights, constant, each[:, target])
        if sample.allows(target, inputs) and (is_plain or is_shown):
            relations.append(_stated(sample, target, sample.values[complete], order, inputs))
    return relations


def _stated(sample: Sample, target: int, values: Floats, order: list[int], inputs: list[int]) -> Relation:
    """A confirmed relation, fitted again on both halves if that is needed to find its rare terms."""
    weights, constant = fit_linear(values[:, inputs], values[:, target])
    if not holds(values[:, inputs], weights, constant, values[:, target], most_misses=0):
        basis = next((basis for _, found, basis in _nearly_spanned(values, order) if found == target), inputs)
        inputs = sample.usable(target, basis)
        weights, constant = fit_linear(values[:, inputs], values[:, target])
    terms = [(weight, variable) for weight, variable in zip(weights, inputs, strict=True) if weight]
    if len(terms) > LONG_SUM and np.sum(weights == 1) > len(terms) / 2:
        candidates = sample.usable(target, order[: order.index(target)])
        parts = subset_sum(values, target, candidates, near=float(np.median([part for _, part in terms])))
        if sample.allows(target, parts):
            return sample.relation(target, parts, " + ".join(map(sample.text, parts)))
    formula = linear_text([(weight, sample.text(variable)) for weight, variable in terms], constant)
    # In a long sum whose weights are mostly 1, the others come from rare terms that the rows confound.
    is_garbled = len(terms) > LONG_SUM and len(terms) / 2 < np.sum(weights == 1) < len(terms)
    return sample.relation(target, [variable for _, variable in terms], None if is_garbled else formula)


def _variables(sample: Sample) -> tuple[list[int], Bools]:
    """The columns in the order of elimination, and the rows in which all of them are finite."""
    present = np.isfinite(sample.values)
    kept = sample.is_column & (present.mean(axis=0) > 0.5)
    if present[:, kept].all(axis=1).mean() < 0.4:
        kept &= present.all(axis=0)
    variables = np.flatnonzero(kept)
    busiest = np.argsort(-informative_rows(sample.values[:, variables]), kind="stable")[:_MOST_COLUMNS]
    variables = np.sort(variables[busiest])
    complete = np.asarray(present[:, variables].all(axis=1))
    size = np.abs(sample.values[complete][:, variables]).sum(axis=0)
    return variables[np.lexsort((size, ~sample.drivers[variables]))].tolist(), complete


def _row_weights(values: Floats) -> Floats:
    """Weights that keep a few huge rows, as flow records have, from deciding a least-squares fit."""
    size = np.abs(values)
    typical = np.exp(np.log(size + (size == 0)).sum(axis=0) / np.maximum((size > 0).sum(axis=0), 1))
    return 1 / np.maximum((size / typical).max(axis=1, initial=0), 1)


def _nearly_spanned(values: Floats, order: list[int]) -> Iterator[tuple[float, int, list[int]]]:
    """(unexplained share of variance, variable, independent earlier variables) where that share is small.

    This is Cholesky's factorisation of the correlation matrix, skipping the columns that add nothing.
    """
    if len(values) <= _SPARE_ROWS:
        return
    values = values[:, order]
    centred = _centred(values, _row_weights(values))
    centred /= np.maximum(np.linalg.norm(centred, axis=0), 1e-300)
    correlation = centred.T @ centred
    factor = np.zeros_like(correlation)
    basis: list[int] = []
    for k, variable in enumerate(order):
        known = factor[: len(basis)]
        remainder = correlation[k, k:] - known[:, k] @ known[:, k:]
        if remainder[0] < _NEARLY_DEPENDENT and correlation[k, k] > 0:
            yield remainder[0], variable, list(basis)
        if remainder[0] > _DEPENDENT and len(basis) < len(values) - _SPARE_ROWS:
            factor[len(basis), k:] = remainder / np.sqrt(remainder[0])
            basis.append(variable)


def _centred(values: Floats, weights: Floats) -> Floats:
    """The weighted rows less their weighted mean."""
    centred = values - values[0]
    centred -= weights**2 @ centred / (weights**2).sum()
    centred *= weights[:, None]
    return centred


def fit_linear(inputs: Floats, target: Floats) -> tuple[Floats, float]:
    """Coefficients and a constant, rounded to few digits, that give `target` apart from a few outliers."""
    values = np.column_stack([inputs, target])
    row_weights = _row_weights(values)
    weights, errors = _least_squares(values, row_weights)
    residual = np.abs(_centred(values, row_weights) @ np.r_[weights, -1])
    if (odd := residual > 10 * np.quantile(residual, 0.75) + 1e-9 * np.abs(target) * row_weights).any():
        values, row_weights = values[~odd], row_weights[~odd]
        weights, errors = _least_squares(values, row_weights)
    # Terms that cannot be told from 0 go, which makes the others more exact.
    kept = np.abs(weights) > errors
    if not kept.all():
        weights, errors = np.zeros_like(weights), np.zeros_like(errors)
        weights[kept], errors[kept] = _least_squares(values[:, np.r_[kept, True]], row_weights)
    weights = np.array([short_number(weight, error) for weight, error in zip(weights, errors, strict=True)])
    offsets = values[:, -1] - values[:, :-1] @ weights
    constant = float(np.median(offsets))
    spread = float(np.median(np.abs(offsets - constant)))
    return weights, short_number(constant, spread + 1e-9 * float(np.median(np.abs(target))))


def _least_squares(values: Floats, row_weights: Floats) -> tuple[Floats, Floats]:
    """The coefficients that give the last column from the others, and five standard errors of each."""
    centred = _centred(values, row_weights)
    norms = np.maximum(np.linalg.norm(centred, axis=0), 1e-300)
    inputs, target = centred[:, :-1] / norms[:-1], centred[:, -1] / norms[-1]
    inverse = np.linalg.inv(inputs.T @ inputs + _DEPENDENT / 10 * np.eye(inputs.shape[1]))
    weights = inverse @ (inputs.T @ target)
    # One step of iterative refinement wins back the digits that the normal equations lose.
    weights += inverse @ (inputs.T @ (target - inputs @ weights))
    noise = np.linalg.norm(target - inputs @ weights) / np.sqrt(max(len(target) - len(weights), 1))
    errors = 5 * (noise + 1e-11) * np.sqrt(np.abs(np.diag(inverse)))
    # A constant input has no norm. Its error is then infinite, so that its term is dropped.
    with np.errstate(over="ignore"):
        return weights * norms[-1] / norms[:-1], errors * norms[-1] / norms[:-1]


def holds(
    inputs: Floats, weights: Floats, constant: float, target: Floats, most_misses: float = _MOST_MISSES
) -> bool:
    """Whether the combination gives `target`, as far as the printed digits can tell."""
    if not len(target) or not (varied := off_mode(target)).any():
        return False
    used: Ints = np.flatnonzero(weights)
    inputs, weights = inputs[:, used], weights[used]
    units: Sequence[float] = [unit if (unit := decimal_unit(column)) < 1 else 0.0 for column in inputs.T]
    rounding = decimal_unit(target) + np.abs(weights) @ units
    rounding += significant_unit(target) + significant_unit(inputs) @ np.abs(weights)
    # Otherwise a fit that merely approximates a column with few distinct values would pass.
    spread = np.median(np.abs(target[varied] - np.median(target)))
    exact = 1e-6 * np.abs(target) + 1e-9 * spread
    allowed = np.where(
        _FINE_SPREAD * rounding < np.maximum(spread, np.abs(target - np.median(target))), rounding, 0
    )
    misses = np.abs(inputs @ weights + constant - target) > np.maximum(
        allowed, np.minimum(exact, spread / 1e3)
    )
    return bool(misses.mean() <= most_misses and misses[varied].mean() <= most_misses)
