"""Universal adversarial perturbations: one set of flips for many rows. It builds on `attacks.transfer`.

The paper is "Effectiveness of Moving Target Defenses for Adversarial Attacks in ML-based Malware Detection".
"""

from collections import Counter
from collections.abc import Sequence
from functools import partial

import numpy as np

from redan.attacks.crafting import cut_to_rules, flippable, gradient
from redan.attacks.meter import Attack, Claims, Grant, Meter
from redan.attacks.transfer import Transfer, learning_set, substitutes, transfer_examples, try_in_turn
from redan.core.arrays import Floats, Ints, Matrix, cells_at, to_dense
from redan.models.forms import Forest, Lowered
from redan.rules.costs import total
from redan.rules.edits import Proposals

MAX_FLIPS = 10
# The optimised set is grown on this many rows, trying this many flips at each step.
MAX_ROWS = 256
SHORTLIST = 24


def shared_flip_sets(examples: Proposals) -> Proposals:
    """The paper's universal examples: those whose set of flips also serves another row."""
    sets = [
        frozenset(zip(examples.column[first:end].tolist(), examples.value[first:end].tolist(), strict=True))
        for first, end in zip(examples.start, examples.start[1:], strict=False)
    ]
    rows = Counter(flips for flips, _ in set(zip(sets, examples.row.tolist(), strict=True)))
    return examples.take(np.flatnonzero([rows[flips] > 1 for flips in sets]))


def greedy_flip_set(
    models: Sequence[Lowered], grant: Grant, X: Matrix, flips: int = MAX_FLIPS
) -> tuple[Ints, Floats]:
    """Columns and their values, chosen one at a time to lower the substitutes' mean score on `X` most."""
    threat = grant.threat
    rows = to_dense(X[np.random.default_rng(grant.seed).permutation(X.shape[0])[:MAX_ROWS]])
    chosen: dict[int, float] = {}

    def mean_score(cells: Floats) -> float:
        return float(np.mean([model.score(cells) for model in models]))

    def with_flip(column: int, value: float) -> Floats:
        cells = rows.copy()
        cells[allowed[:, column], column] = value
        return cells

    for _ in range(flips):
        spent = np.full(len(threat.price), total(threat.combine, threat.price[list(chosen)]))
        with_each = total(threat.combine, np.column_stack([spent, threat.price]))
        allowed = flippable(threat, rows) & (with_each <= grant.budget * (1 + 1e-9))
        allowed[:, list(chosen)] = False
        known = np.nan_to_num(rows)
        grad = sum(gradient(model, known) for model in models if not isinstance(model.form, Forest))
        # To first order, the gain of setting each column to 0, and then of setting each to 1.
        gain = np.r_[(grad * (allowed & (rows == 1))).sum(0), -(grad * (allowed & (rows == 0))).sum(0)]
        moves = np.argsort(-gain, kind="stable")[: min(SHORTLIST, np.count_nonzero(gain > 0))]
        trials = [(int(move % rows.shape[1]), float(move // rows.shape[1])) for move in moves]
        scores = [mean_score(with_flip(*trial)) for trial in trials]
        if not trials or min(scores) >= mean_score(rows):
            break
        column, value = trials[int(np.argmin(scores))]
        rows = with_flip(column, value)
        chosen[column] = value
    return np.array(list(chosen), np.int64), np.array(list(chosen.values()))


def propose_for_each_row(grant: Grant, X: Matrix, columns: Ints, values: Floats) -> Proposals:
    """One candidate for each row: the set, less the flips that the row does not need or may not make."""
    count = X.shape[0]
    row = np.repeat(np.arange(count), len(columns))
    column, value = np.tile(columns, count), np.tile(values, count)
    kept = cells_at(X, row, column) == 1 - value
    start = np.searchsorted(row[kept], np.arange(count + 1))
    flips = Proposals(np.arange(count), start, column[kept], value[kept])
    return cut_to_rules(grant.threat, X, flips, grant.budget)


def universal_attack(meter: Meter, grant: Grant, optimise: bool = False) -> Claims:
    """Shared sets of flips, or one grown greedily, on substitutes that know the true labels (gray box)."""
    name = "uap-optimised" if optimise else "uap"
    settings = Transfer(gray=True)
    grant.need_flips(name)
    grant.need_benign(name)
    if not optimise:
        examples = transfer_examples(meter, grant, settings).evading(settings.theta)
        return try_in_turn(meter, shared_flip_sets(examples))
    X, y = learning_set(meter, grant, settings)
    flips = greedy_flip_set(substitutes(X, y, seed=grant.seed), grant, X[np.flatnonzero(y)])
    return try_in_turn(meter, propose_for_each_row(grant, meter.X, *flips))


ATTACKS = [
    Attack("uap", "transfer", universal_attack),
    Attack("uap-optimised", "transfer", partial(universal_attack, optimise=True)),
]
