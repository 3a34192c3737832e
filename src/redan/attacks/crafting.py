"""White-box attacks on 0/1 features: FGSM, BIM, JSMA and the decision-tree attack.

They run as in "Effectiveness of Moving Target Defenses for Adversarial Attacks in ML-based Malware
Detection": perturb, round, then revert what the rules forbid.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from redan.core.arrays import Bools, Floats, Ints, Matrix, blocks, to_dense
from redan.models.forms import Dense, Forest, Linear, Lowered
from redan.models.forms.backprop import input_gradient
from redan.rules.edits import Proposals, apply
from redan.rules.threat import Threat, settle

BIM_STEPS = 100
BIM_STEP = 0.02


@dataclass(frozen=True)
class CraftingTask:
    """Dense rows to perturb, with no missing cells."""

    lowered: Lowered
    threshold: float
    rows: Floats
    # The cells that the rules let flip.
    allowed: Bools


# The perturbed rows, and for each cell how much its flip matters, which decides what a budget keeps.
Perturbed = tuple[Floats, Floats]


def gradient(lowered: Lowered, rows: Floats) -> Floats:
    """The margin's gradient at each row, for a `Dense` or `Linear` form."""
    form = lowered.form
    if isinstance(form, Linear):
        return form.layer.weights.T[(rows @ form.layer.weights + form.layer.bias).argmax(axis=1)]
    if not isinstance(form, Dense):
        raise TypeError(f"a {type(form).__name__} has no gradient")
    return input_gradient(form.layers, rows)


def _flip_gains(lowered: Lowered, rows: Floats) -> Floats:
    """To first order, how far flipping each cell lowers the margin."""
    return gradient(lowered, rows) * (2 * rows - 1)


def fgsm(task: CraftingTask) -> Perturbed:
    """The fast gradient sign method, with a step of 1. A step under 0.5 would vanish on rounding."""
    gains = _flip_gains(task.lowered, task.rows)
    return np.where(gains > 0, 1 - task.rows, task.rows), gains


def bim(task: CraftingTask) -> Perturbed:
    """The basic iterative method: many small steps against the gradient's sign."""
    rows = task.rows
    total = np.zeros(task.rows.shape)
    for _ in range(BIM_STEPS):
        grad = gradient(task.lowered, rows)
        rows = np.clip(rows - BIM_STEP * np.sign(grad), 0, 1)
        total += grad
    return rows, total * (2 * task.rows - 1)


def jsma(task: CraftingTask) -> Perturbed:
    """The Jacobian saliency map attack: make the allowed flip of most gain until the row passes."""
    rows = task.rows.copy()
    importance = np.zeros(task.rows.shape)
    active = np.arange(len(rows))
    step = 0
    while len(active := active[task.lowered.score(rows[active]) > task.threshold]):
        step += 1
        unused = task.allowed[active] & (importance[active] == 0)
        gains = np.where(unused, _flip_gains(task.lowered, rows[active]), 0)
        helped = gains.max(axis=1) > 0
        active, column = active[helped], gains.argmax(axis=1)[helped]
        rows[active, column] = 1 - rows[active, column]
        importance[active, column] = 1 / step
    return rows, importance


def tree(task: CraftingTask) -> Perturbed:
    """Climb from the row's leaf to the nearest ancestor with an allowed path to a benign leaf."""
    form = task.lowered.form
    count, width = task.rows.shape
    if not isinstance(form, Forest) or len(form.roots) != 1:
        raise TypeError("the tree attack needs a single tree")
    benign = task.lowered.link(form.bias + form.span[0]) <= task.threshold
    # A path is ranked by the depth at which it leaves the row's own, then by the flips that it needs.
    # The rank is 0 along the row's own path, and -inf after a flip that the rules forbid.
    best_rank, best_path = np.full(count, -np.inf), np.full(count, -1)
    paths: list[dict[int, int]] = []
    pending: list[tuple[int, dict[int, int], Floats]] = [(int(form.roots[0]), {}, np.zeros(count))]
    while pending:
        node, path, rank = pending.pop()
        if not benign[node]:
            continue
        if (column := int(form.feature[node])) < 0:
            best_path[rank > best_rank] = len(paths)
            best_rank = np.maximum(best_rank, rank)
            paths.append(path)
            continue
        sides = [int((form.left if value <= form.threshold[node] else form.right)[node]) for value in (0, 1)]
        if column in path or sides[0] == sides[1]:
            pending.append((sides[path.get(column, 0)], path, rank))
            continue
        flipped = np.where(rank == 0, (len(path) - width) * (width + 1), rank - 1)
        flipped = np.where(task.allowed[:, column], flipped, -np.inf)
        for value, child in enumerate(sides):
            child_rank = np.where(task.rows[:, column] == value, rank, flipped)
            pending.append((child, path | {column: value}, child_rank))
    rows = task.rows.copy()
    for row in np.flatnonzero(best_path >= 0):
        rows[row, list(paths[best_path[row]])] = list(paths[best_path[row]].values())
    return rows, np.ones(rows.shape)


# On 0/1 features, a step against a linear model's weights takes the flips in the order that JSMA does.
METHODS: dict[str, Callable[[CraftingTask], Perturbed]] = {
    "bim": bim,
    "fgsm": fgsm,
    "jsma": jsma,
    "tree": tree,
    "svm": jsma,
}


def attacks_for(lowered: Lowered) -> tuple[str, ...]:
    """The attacks that the paper runs on this kind of model. It has none for a forest."""
    if isinstance(lowered.form, Forest):
        return ("tree",) if len(lowered.form.roots) == 1 else ()
    return {Dense: ("bim", "fgsm", "jsma"), Linear: ("svm",)}.get(type(lowered.form), ())


def flippable(threat: Threat, rows: Floats, columns: Ints | slice = slice(None)) -> Bools:
    """The cells of dense rows over these columns that the rules let flip. A missing cell stays as it is."""
    up, down = threat.increase & ~(threat.high < 1), threat.decrease & ~(threat.low > 0)
    return threat.binary[columns] & (((rows == 0) & up[columns]) | ((rows == 1) & down[columns]))


def craft(
    name: str, lowered: Lowered, threat: Threat, X: Matrix, budget: float = np.inf, threshold: float = 0.5
) -> Proposals:
    """One valid candidate for each row, in order, which may have no edits and need not evade.

    Where the attack's flips cost more than `budget`, those that matter most are kept.
    """
    parts = [Proposals.none()]
    for block in blocks(X.shape[0], 4 * X.shape[1]):
        raw = to_dense(X[block])
        task = CraftingTask(lowered, threshold, np.nan_to_num(lowered.filled(raw)), flippable(threat, raw))
        moved, importance = METHODS[name](task)
        row, column = np.nonzero(task.allowed & ((moved >= 0.5) != (raw == 1)))
        order = np.lexsort((-importance[row, column] / np.maximum(threat.price[column], 1e-12), row))
        row, column = row[order], column[order]
        start = np.searchsorted(row, np.arange(len(raw) + 1))
        parts.append(Proposals(np.arange(block.start, block.stop), start, column, 1 - raw[row, column]))
    return cut_to_rules(threat, X, Proposals.joined(*parts), budget)


def crafted_rows(
    name: str, lowered: Lowered, threat: Threat, X: Matrix, budget: float = np.inf, threshold: float = 0.5
) -> Matrix:
    """`X` with the edits of `craft` made, sparse if it is."""
    return apply(threat, X, craft(name, lowered, threat, X, budget, threshold)).X


def cut_to_rules(threat: Threat, X: Matrix, flips: Proposals, budget: float) -> Proposals:
    """Each candidate cut to its first flips within the budget, less those that break a constraint."""
    spent = threat.price[flips.column]
    if threat.combine != "max":
        total = np.concatenate([[0], np.cumsum(spent**threat.exponent)])
        spent = (total[1:] - total[flips.start[flips.owner]]) ** (1 / threat.exponent)
    flips = _keep_flips(flips, settle(spent) <= budget)
    if not (threat.constraints or threat.derived):
        return flips
    valid = apply(threat, X, flips).valid[flips.owner]
    constrained = {column for rule in threat.constraints for column in rule.columns()}
    constrained.update(*(formula.columns() for _, formula in threat.derived))
    return _keep_flips(flips, valid | ~np.isin(flips.column, list(constrained)))


def _keep_flips(flips: Proposals, kept: Bools) -> Proposals:
    start = np.concatenate([[0], np.cumsum(kept)])[flips.start]
    return Proposals(flips.row, start, flips.column[kept], flips.value[kept])
