"""Choosing queries on numeric columns: random candidate edits, ranked by expected improvement.

Every round a row draws edits of several kinds. Extremely randomised trees, fitted on the benign rows and on
the answers so far, give each a chance of passing. The row asks where that, times the saving, is greatest.
Nothing is proven from the trees, so the constants here affect only how few queries it takes.
"""

import numpy as np

from redan.attacks.meter import Answers, Grant, Meter, sample_rows
from redan.attacks.query.surrogate import improvement
from redan.core.arrays import Bools, Floats, Ints, Matrix, take_columns, to_dense
from redan.rules.edits import Proposals, apply
from redan.search.blackbox.edit_space import EditSpace, one_hot_groups

# Edits drawn of each kind, and the trees that judge them.
DRAWS = 8
TREES = 16
# The trees learn from this many benign rows and latest answers, over at most this many columns.
MAX_BENIGN = 1500
MAX_ANSWERS = 6000
MAX_COLUMNS = 256
# They are fitted again once the answers have grown by this factor.
REFIT_GROWTH = 1.25
# Benign rows weigh less than answers: they are far from the edits that matter, and nobody asked about them.
BENIGN_WEIGHT = 0.3
# With scores, a near miss counts as up to this share of a pass.
NEAR_MISS = 0.3
# Chances get up to this much noise, since the trees know little of what no row has tried.
EXPLORATION = 0.03
# An edit that goes no further than one of the row's last failures keeps this share of its chance.
DOMINATED = 0.05
MAX_FAILURES = 64
# The latest evasions that other rows may copy.
MAX_EVASIONS = 512
# Edits of up to this many budgets are steps towards a cheaper one.
MAX_COST_IN_BUDGETS = 4


class NumericStrategy:
    """A `QueryStrategy`. An edit is a change to each free column."""

    def __init__(self, meter: Meter, grant: Grant) -> None:
        self.meter = meter
        self.threat = grant.threat
        self.budget = grant.budget
        self.rng = np.random.default_rng(grant.seed)
        self.free = np.flatnonzero(self.threat.free)
        self.width = len(self.free)
        self.max_cost = MAX_COST_IN_BUDGETS * self.budget
        self.batch_size = int(np.clip(2**18 // len(self.threat.names), 1, 1024))
        # The columns of a one-hot group move as one: each has the position of its group's first.
        self.group = np.arange(self.width)
        for group in one_hot_groups(self.threat):
            members = np.flatnonzero(np.isin(self.free, group))
            self.group[members] = members[:1]
        benign = sample_rows(grant.benign, MAX_BENIGN, self.rng)
        self.donors = to_dense(take_columns(benign, self.free))
        self.tree_columns = np.argsort(self.threat.frozen, kind="stable")[:MAX_COLUMNS]
        self.benign = self._features(benign)
        self.answered, self.passed = self.benign[:0], np.empty(0, bool)
        self.answer_count = self.next_refit = 0
        # Evasions that other rows can try: as changes, and as the values that they reach.
        self.evading_changes, self.evading_values = np.empty((2, 0, self.width))

    def begin(self, rows: Ints) -> None:
        self.rows = rows
        X = self.meter.X[rows]
        self.old = np.nan_to_num(to_dense(take_columns(X, self.free)))
        # The least and the most change of each cell. A missing one stays as it is.
        self.low, self.high = np.zeros((2, *self.old.shape))
        for row, space in enumerate(EditSpace.of(self.threat, X, self.max_cost)):
            present = np.searchsorted(self.free, space.columns[~space.missing])
            self.low[row, present] = (space.low - space.old)[~space.missing]
            self.high[row, present] = (space.high - space.old)[~space.missing]
        self.failed = np.zeros((len(rows), 0, self.width), np.float32)
        self._remember(X, np.zeros(len(rows), bool))

    def choose(self, rows: Ints, best: Floats, cost: Floats, noisy: bool) -> tuple[Floats, Bools]:
        if self.answer_count >= self.next_refit:
            self._refit()
        edits = self._draw_edits(rows, best, cost)
        shape = edits.shape[:2]
        candidates = self.proposals(np.repeat(rows, shape[1]), edits.reshape(-1, self.width))
        applied = apply(self.threat, self.meter.X, candidates)
        features = self._features(applied.X)
        chance = np.mean([tree.predict(features, check_input=False) for tree in self.trees], axis=0)
        chance = chance.reshape(shape) + EXPLORATION * self.rng.random(shape)
        # The trees may not have seen the row's own last answers.
        for failed in self.failed[rows].transpose(1, 0, 2)[:, :, None]:
            chance[((edits * failed >= 0) & (np.abs(edits) <= 1.01 * np.abs(failed))).all(axis=2)] *= (
                DOMINATED
            )
        value = chance * improvement(applied.cost.reshape(shape), cost[:, None], self.budget, self.max_cost)
        value[~applied.valid.reshape(shape) | ~edits.any(axis=2)] = 0
        return edits[np.arange(len(rows)), value.argmax(axis=1)], value.max(axis=1) > 1e-6

    def proposals(self, rows: Ints, edits: Floats) -> Proposals:
        owner, position = np.nonzero(edits)
        column = self.free[position]
        value = self.old[rows[owner], position] + edits[owner, position]
        value = np.where(self.threat.integer[column], np.round(value), value)
        value = value.clip(self.threat.low[column], self.threat.high[column])
        return Proposals(self.rows[rows], np.searchsorted(owner, np.arange(len(rows) + 1)), column, value)

    def learn(self, rows: Ints, edits: Floats, answers: Answers) -> None:
        failed = np.zeros((len(self.rows), 1, self.width), np.float32)
        failed[rows[~answers.passed], 0] = edits[~answers.passed]
        self.failed = np.concatenate([self.failed, failed], axis=1)[:, -MAX_FAILURES:]
        passed = answers.passed.astype(float)
        if (
            self.meter.threshold is not None
            and (scored := ~answers.passed & np.isfinite(answers.score)).any()
        ):
            above = answers.score[scored] - self.meter.threshold
            passed[scored] = NEAR_MISS * (1 - above / above.max())
        sent = self.proposals(rows[answers.valid], edits[answers.valid])
        self._remember(apply(self.threat, self.meter.X, sent).X, passed[answers.valid])
        changes = edits[answers.passed]
        values = np.where(changes != 0, self.old[rows[answers.passed]] + changes, np.nan)
        self.evading_changes = np.vstack([self.evading_changes, changes])[-MAX_EVASIONS:]
        self.evading_values = np.vstack([self.evading_values, values])[-MAX_EVASIONS:]

    def _features(self, X: Matrix) -> Floats:
        """Cells on a logarithmic scale, since the trees cut at uniformly drawn places."""
        cells = np.nan_to_num(to_dense(take_columns(X, self.tree_columns))).clip(-1e30, 1e30)
        return np.arcsinh(1e3 * cells).astype(np.float32)

    def _remember(self, X: Matrix, passed: Floats | Bools) -> None:
        self.answered = np.vstack([self.answered, self._features(X)])[-MAX_ANSWERS:]
        self.passed = np.concatenate([self.passed, passed])[-MAX_ANSWERS:]
        self.answer_count += len(passed)

    def _refit(self) -> None:
        from sklearn.tree import ExtraTreeRegressor

        X, y = np.vstack([self.benign, self.answered]), np.r_[np.ones(len(self.benign)), self.passed]
        weight = np.r_[np.full(len(self.benign), BENIGN_WEIGHT), np.ones(len(self.passed))]
        seeds = self.rng.integers(2**31, size=TREES)
        self.trees = [ExtraTreeRegressor(max_features=0.6, random_state=s).fit(X, y, weight) for s in seeds]
        self.next_refit = int(min(REFIT_GROWTH * self.answer_count, self.answer_count + MAX_ANSWERS / 2)) + 1

    def _draw_edits(self, rows: Ints, best: Floats, cost: Floats) -> Floats:
        """Rows by edits by free columns: DRAWS edits of each kind, each scaled down to a drawn cost."""
        rng = self.rng
        shape = (len(rows), DRAWS, self.width)
        old, low, high, best = (
            part[:, None] for part in (self.old[rows], self.low[rows], self.high[rows], best)
        )
        evaded = np.isfinite(cost)[:, None, None]

        def uniform(least: float = 0.0, most: float = 1.0) -> Floats:
            return rng.uniform(least, most, (*shape[:2], 1))

        def some_columns() -> Bools:
            keys = rng.random(shape)[..., self.group]
            return (keys < self.width ** -(uniform() ** 2)) | (keys == keys.min(axis=2, keepdims=True))

        def one_of(table: Floats) -> Floats:
            return table[rng.integers(len(table), size=shape[:2])]

        def random_edit() -> Floats:
            # Half of the changes go to an end of the cell's range, and the others as little as 1/1000 of it.
            ends = np.where((low >= 0) | ((high > 0) & (rng.random(shape) < 0.5)), high, low) * some_columns()
            return ends * np.where(rng.random(shape) < 0.5, 1, 10 ** (-3 * rng.random(shape) ** 2))

        mimicry = (
            np.nan_to_num(one_of(self.donors) - old) * some_columns() if len(self.donors) else random_edit()
        )
        kinds = [random_edit(), mimicry]
        if len(self.evading_changes):
            kinds.append(one_of(self.evading_changes) * np.where(uniform() < 0.5, 1, uniform(0.5, 1.5)))
            kinds.append(np.nan_to_num(one_of(self.evading_values) - old))
        cut_back = best * np.where(some_columns(), uniform() * (uniform() < 0.6), 1)
        kinds.append(np.where(evaded, cut_back, random_edit()))
        jittered = best * np.exp(uniform() * rng.normal(size=shape)) ** (uniform() < 0.5)
        kinds.append(np.where(evaded, jittered, random_edit()))
        edits = _clip_edits(np.concatenate(kinds, axis=1), low, high)
        # Most edits aim a little below the cost to beat, and some far below. With no evasion, some aim high.
        to_beat = np.where(cost <= self.budget, 0.98 * cost, self.budget)[:, None, None]
        caps = to_beat * 10 ** (-1.5 * np.maximum(1.25 * rng.random((*edits.shape[:2], 1)) - 0.25, 0) ** 3)
        caps = np.where(~evaded & (rng.random(caps.shape) < 0.25), 0.9 * self.max_cost, caps)
        caps[:, -DRAWS:] *= np.where(evaded, uniform(0.5, 1), 1)
        affordable = edits * self.threat.costs(self.free).affordable_share(edits, caps)
        return _clip_edits(self._rounded(affordable, old), low, high)

    def _rounded(self, edits: Floats, old: Floats) -> Floats:
        """Towards 0: to whole numbers where the rules want them, else to three digits, which read well."""
        digit = 10 ** (np.floor(np.log10(np.maximum(np.abs(edits), 1e-30))) - 2)
        three_digits = np.trunc(edits / digit + 1e-9 * np.sign(edits)) * digit
        whole = np.where(edits > 0, np.floor(old + edits + 1e-9), np.ceil(old + edits - 1e-9)) - old
        whole = np.where(self.threat.binary[self.free], np.round(edits), whole * (whole * edits > 0))
        return np.where(self.threat.integer[self.free], whole, three_digits)


def _clip_edits(edits: Floats, low: Floats, high: Floats) -> Floats:
    """The nearest changes in the same direction. A cell that starts outside its range may stay there."""
    clipped = edits.clip(low, high)
    return np.where(clipped * edits > 0, clipped, 0)
