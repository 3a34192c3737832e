"""Which edits to ask about next, where numeric columns are free: flows, for one.

Every round a row draws edits of several kinds: those that worked for other rows, moves towards a benign
row, random ones, and its own evasion cut back. Trees fitted on the benign rows and on all answers so far
give each a chance of passing, and the row asks where that chance, times the saving, is greatest.
"""

from typing import Any

import numpy as np

from redan.attacks.belief import worth
from redan.attacks.meter import Answers, Grant, Meter
from redan.core.arrays import Bools, Floats, Ints, Matrix, take_columns, to_dense
from redan.rules.edits import Proposals, apply
from redan.rules.threat import Threat
from redan.search.blackbox.edit_space import EditSpace, one_hot_groups

# Edits drawn of each kind, and the trees that judge them.
DRAWS, TREES = 8, 16
# The trees learn from this many benign rows and latest answers, over at most this many columns.
BENIGN, REMEMBERED, COLUMNS = 1500, 6000, 256
# They are fitted again once the answers have grown by this factor.
GROWTH = 1.25
# An edit that goes no further than one that failed keeps this share of its chance.
SHADOW = 0.05
# Edits up to this many budgets are stepping stones for a row that has found nothing cheaper.
REACH = 4


class Stretching:
    """A `Tactic`. An edit is a change to each free column."""

    def __init__(self, meter: Meter, grant: Grant) -> None:
        self.meter, self.threat, self.budget = meter, grant.threat, grant.budget
        self.rng, threat = np.random.default_rng(grant.seed), grant.threat
        self.free = np.flatnonzero(threat.free)
        self.width, self.ceiling = len(self.free), REACH * self.budget
        self.cohort = int(np.clip(2**18 // len(threat.names), 1, 1024))
        # The columns of a one-hot group move as one.
        self.unit = np.arange(self.width)
        for group in one_hot_groups(threat):
            members = np.flatnonzero(np.isin(self.free, group))
            self.unit[members] = members[:1]
        benign = grant.benign[np.sort(self.rng.permutation(grant.benign.shape[0])[:BENIGN])]
        self.donors = to_dense(take_columns(benign, self.free))
        self.seen = np.argsort(threat.frozen, kind="stable")[:COLUMNS]
        self.benign = self._features(benign)
        self.answered, self.passed = self.benign[:0], np.empty(0, bool)
        self.trees: list[Any] = []
        self.answers = self.due = 0
        # Evasions that other rows can try: as changes, and as the values that they reach.
        self.worked, self.reached = np.empty((2, 0, self.width))

    def begin(self, rows: Ints) -> None:
        self.rows, X = rows, self.meter.X[rows]
        self.old = to_dense(take_columns(X, self.free))
        self.low, self.high = np.zeros((2, *self.old.shape))
        for row, space in enumerate(EditSpace.of(self.threat, X, self.ceiling)):
            at = np.searchsorted(self.free, space.columns[~space.missing])
            for ends, own in ((self.low, space.low), (self.high, space.high)):
                ends[row, at] = (own - space.old)[~space.missing]
        self.old = np.nan_to_num(self.old)
        self.failed = np.zeros((len(rows), 0, self.width), np.float32)
        self._remember(X, np.zeros(len(rows), bool))

    def choose(self, rows: Ints, best: Floats, cost: Floats, noisy: bool) -> tuple[Floats, Bools]:
        if self.answers >= self.due:
            self._fit()
        edits = self._draw(rows, best, cost)
        shape, each = edits.shape[:2], edits.reshape(-1, self.width)
        applied = apply(self.threat, self.meter.X, self.proposals(np.repeat(rows, shape[1]), each))
        cells = self._features(applied.X)
        chance = np.mean([tree.predict(cells, check_input=False) for tree in self.trees], axis=0).reshape(
            shape
        )
        # The trees may not have seen the row's own last answers, and know little of what none has tried.
        chance = chance + 0.03 * self.rng.random(shape)
        for failed in self.failed[rows].transpose(1, 0, 2)[:, :, None]:
            chance[((edits * failed >= 0) & (np.abs(edits) <= 1.01 * np.abs(failed))).all(axis=2)] *= SHADOW
        value = chance * worth(applied.cost.reshape(shape), cost[:, None], self.budget, self.ceiling)
        value[~applied.valid.reshape(shape) | ~edits.any(axis=2)] = 0
        return edits[np.arange(len(rows)), value.argmax(axis=1)], value.max(axis=1) > 1e-6

    def proposals(self, rows: Ints, edits: Floats) -> Proposals:
        owner, at = np.nonzero(edits)
        start, column = np.searchsorted(owner, np.arange(len(rows) + 1)), self.free[at]
        value = self.old[rows[owner], at] + edits[owner, at]
        value = np.where(self.threat.integer[column], np.round(value), value)
        return Proposals(
            self.rows[rows], start, column, value.clip(self.threat.low[column], self.threat.high[column])
        )

    def learn(self, rows: Ints, edits: Floats, answers: Answers) -> None:
        failed = np.zeros((len(self.rows), 1, self.width), np.float32)
        failed[rows[~answers.passed], 0] = edits[~answers.passed]
        self.failed = np.concatenate([self.failed[:, -63:], failed], axis=1)
        sent = self.proposals(rows[answers.valid], edits[answers.valid])
        passed, threshold = answers.passed.astype(float), self.meter.threshold
        if threshold is not None and (near := ~answers.passed & np.isfinite(answers.score)).any():
            # With scores, a near miss is worth something.
            above = answers.score[near] - threshold
            passed[near] = 0.3 * (1 - above / above.max())
        self._remember(apply(self.threat, self.meter.X, sent).X, passed[answers.valid])
        new = edits[answers.passed]
        reached = np.where(new != 0, self.old[rows[answers.passed]] + new, np.nan)
        self.worked, self.reached = (
            np.vstack([self.worked, new])[-512:],
            np.vstack([self.reached, reached])[-512:],
        )

    def _features(self, X: Matrix) -> Floats:
        """Cells on a logarithmic scale, since the trees cut at uniformly drawn places."""
        return np.arcsinh(1e3 * np.nan_to_num(to_dense(take_columns(X, self.seen))).clip(-1e30, 1e30)).astype(
            np.float32
        )

    def _remember(self, X: Matrix, passed: Floats | Bools) -> None:
        self.answered = np.vstack([self.answered, self._features(X)])[-REMEMBERED:]
        self.passed = np.concatenate([self.passed, passed])[-REMEMBERED:]
        self.answers += len(passed)

    def _fit(self) -> None:
        from sklearn.tree import ExtraTreeRegressor

        X, y = np.vstack([self.benign, self.answered]), np.r_[np.ones(len(self.benign)), self.passed]
        # Benign rows are far from the edits that matter, and nobody has asked about them.
        weight = np.r_[np.full(len(self.benign), 0.3), np.ones(len(self.passed))]
        seeds = self.rng.integers(2**31, size=TREES)
        self.trees = [
            ExtraTreeRegressor(max_features=0.6, random_state=seed).fit(X, y, weight) for seed in seeds
        ]
        self.due = int(min(GROWTH * self.answers, self.answers + REMEMBERED / 2)) + 1

    def _draw(self, rows: Ints, best: Floats, cost: Floats) -> Floats:
        """Rows by edits by free columns."""
        rng, shape = self.rng, (len(rows), DRAWS, self.width)
        old, low, high = (part[rows, None] for part in (self.old, self.low, self.high))

        def uniform(least: float = 0.0, most: float = 1.0) -> Floats:
            return rng.uniform(least, most, (*shape[:2], 1))

        def some() -> Bools:
            keys = rng.random(shape)[..., self.unit]
            return (keys < self.width ** -(uniform() ** 2)) | (keys == keys.min(axis=2, keepdims=True))

        def sample(table: Floats) -> Floats:
            return table[rng.integers(len(table), size=shape[:2])]

        def scattered() -> Floats:
            ends = np.where((low >= 0) | ((high > 0) & (rng.random(shape) < 0.5)), high, low)
            return ends * some() * np.where(rng.random(shape) < 0.5, 1, 10 ** (-3 * rng.random(shape) ** 2))

        towards = np.nan_to_num(sample(self.donors) - old) * some() if len(self.donors) else scattered()
        kinds = [scattered(), towards]
        if len(self.worked):
            kinds.append(sample(self.worked) * np.where(uniform() < 0.5, 1, uniform(0.5, 1.5)))
            kinds.append(np.nan_to_num(sample(self.reached) - old))
        held, mine = np.isfinite(cost)[:, None, None], best[:, None]
        kinds.append(np.where(held, mine * np.where(some(), uniform() * (uniform() < 0.6), 1), scattered()))
        kinds.append(
            np.where(
                held, mine * np.exp(uniform() * rng.normal(size=shape)) ** (uniform() < 0.5), scattered()
            )
        )
        edits = _within(np.concatenate(kinds, axis=1), low, high)
        # Most edits aim a little below the cost to beat, and some far below.
        beat = np.where(cost <= self.budget, 0.98 * cost, self.budget)[:, None, None]
        depth = rng.random((*edits.shape[:2], 1))
        caps = beat * 10 ** (-1.5 * np.maximum(1.25 * depth - 0.25, 0) ** 3)
        caps = np.where(~held & (rng.random(caps.shape) < 0.25), 0.9 * self.ceiling, caps)
        caps[:, -DRAWS:] *= np.where(held, uniform(0.5, 1), 1)
        return _within(self._rounded(edits * affordable(self.threat, edits, caps), old), low, high)

    def _rounded(self, edits: Floats, old: Floats) -> Floats:
        """Whole numbers where the rules want them, and elsewhere three digits, which read well."""
        digit = 10 ** (np.floor(np.log10(np.maximum(np.abs(edits), 1e-30))) - 2)
        whole = np.where(edits > 0, np.floor(old + edits + 1e-9), np.ceil(old + edits - 1e-9)) - old
        whole = np.where(self.threat.binary[self.free], np.round(edits), whole * (whole * edits > 0))
        return np.where(
            self.threat.integer[self.free], whole, np.trunc(edits / digit + 1e-9 * np.sign(edits)) * digit
        )


def _within(edits: Floats, low: Floats, high: Floats) -> Floats:
    """The nearest changes in the same direction. A cell that starts outside its range may stay there."""
    clipped = edits.clip(low, high)
    return np.where(clipped * edits > 0, clipped, 0)


def affordable(threat: Threat, changes: Floats, caps: Floats) -> Floats:
    """The share of each change, over the free columns, that keeps its edit's cost within the cap."""
    spent = np.abs(changes) * threat.price[threat.free]
    spent = spent.sum(axis=-1, keepdims=True) if threat.combine == "sum" else spent
    return np.divide(caps, spent, out=np.ones_like(spent), where=spent > caps)
