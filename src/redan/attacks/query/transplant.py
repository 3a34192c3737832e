"""A query attack: transplant benign features until the row passes.

The paper is "Effectiveness of Moving Target Defenses for Adversarial Attacks in ML-based Malware Detection".
"""

from collections.abc import Iterator
from functools import partial
from itertools import islice

import numpy as np

from redan.attacks.crafting import flippable
from redan.attacks.meter import Attack, Claims, Grant, Meter
from redan.core.arrays import Bools, Floats, Ints, to_dense
from redan.rules.costs import total
from redan.rules.edits import Proposals
from redan.rules.threat import settle

# A row gives up after this many donors that bring nothing new.
MAX_USELESS_DONORS = 20


def query_attack(meter: Meter, grant: Grant, gray: bool = False) -> Claims:
    """Black-box: take on a random donor's cells in random order. Gray-box: add the commonest benign features.

    A row stops at its limit of queries, and never spends more than the budget on edits.
    """
    name = "query-gray" if gray else "query-black"
    grant.need_flips(name)
    grant.need_benign(name)
    threat = grant.threat
    rng = np.random.default_rng(grant.seed)
    frequency = np.asarray((grant.benign == 1).sum(axis=0)).ravel()
    commonest = np.argsort(-frequency, kind="stable")[: np.count_nonzero(frequency)]
    plans: list[Iterator[tuple[int, float]]] = []
    for row in range(meter.X.shape[0]):
        cells = to_dense(meter.X[row : row + 1])[0]
        allowed = flippable(threat, cells) & (threat.price <= grant.budget)
        additions = commonest[(allowed & (cells == 0))[commonest]]
        columns = additions.tolist() if gray else _donor_columns(grant, cells, allowed, rng)
        # Flips that the rules refuse take no query, so a plan is longer than the limit.
        planned = np.fromiter(islice(columns, 2 * meter.limit), np.int64)
        plans.append(zip(planned.tolist(), (1 - cells[planned]).tolist(), strict=True))

    edits: list[dict[int, float]] = [{} for _ in plans]
    spent = np.zeros(len(plans))
    claims = []
    rows = np.flatnonzero(meter.open)
    while len(rows):
        steps = {row: step for row in rows.tolist() if (step := next(plans[row], None))}
        rows = np.array(list(steps), np.int64)
        price = threat.price[[column for column, _ in steps.values()]]
        asked = rows[settle(total(threat.combine, np.column_stack([spent[rows], price]))) <= grant.budget]
        trials = _proposals(asked, [edits[row] | dict([steps[row]]) for row in asked.tolist()])
        answers = meter.ask(trials)
        for row in asked[answers.valid].tolist():
            edits[row].update([steps[row]])
        spent[asked[answers.valid]] = answers.cost[answers.valid]
        claims.append(meter.claim(trials.take(np.flatnonzero(answers.passed))))
        rows = np.setdiff1d(rows[meter.open[rows]], asked[answers.passed])
    return Claims.joined(*claims)


def _donor_columns(grant: Grant, cells: Floats, allowed: Bools, rng: np.random.Generator) -> Iterator[int]:
    """The cells in which one random donor after another differs from the row."""
    unused = allowed.copy()
    useless = 0
    while useless < MAX_USELESS_DONORS:
        donor = int(rng.integers(grant.benign.shape[0]))
        differing = np.flatnonzero(unused & (to_dense(grant.benign[donor : donor + 1])[0] == 1 - cells))
        unused[differing] = False
        useless += not len(differing)
        yield from rng.permutation(differing).tolist()


def _proposals(rows: Ints, edits: list[dict[int, float]]) -> Proposals:
    columns = np.array([column for row_edits in edits for column in row_edits], np.int64)
    values = np.array([value for row_edits in edits for value in row_edits.values()], np.float64)
    return Proposals(rows, np.cumsum([0, *map(len, edits)]), columns, values)


ATTACKS = [
    Attack("query-black", "labels", query_attack),
    Attack("query-gray", "labels", partial(query_attack, gray=True)),
]
