"""Choosing queries on 0/1 features: Thompson sampling of sets of flips, ranked by expected improvement.

A move is one flip, with any others that the constraints demand. Each row keeps a shortlist of moves. Every
round it draws their gains from its posterior several times, packs the best moves of each draw under a cap on
cost, and asks about the set whose chance of passing, times what that would save, is greatest.
Nothing is proven from the surrogates, so the constants here affect only how few queries it takes.
"""

import numpy as np
from scipy import sparse
from scipy.special import expit, logit

from redan.attacks.crafting import flippable
from redan.attacks.meter import Answers, Grant, Meter, sample_rows
from redan.attacks.query.surrogate import MIN_SAVING, GlobalSurrogate, RowPosterior, improvement
from redan.core.arrays import Bools, Floats, Ints, cells_at, to_csr, to_dense
from redan.rules.edits import Proposals
from redan.search.blackbox.flip_sets import FlipSets

# The sets that a row draws each round, and the widest of their draws, in posterior standard deviations.
DRAWS = 24
EXPLORATION = 1.5
MIN_SHORTLIST, MAX_SHORTLIST = 48, 192
# Of a wider table, only the commonest features are tried. Benign rows are sampled.
MAX_COLUMNS = 4096
MAX_BENIGN = 8192
# The surrogate is fitted again once the number of rounds has grown by this factor.
REFIT_GROWTH = 1.4
# In logits: how far a move's gain varies between rows, alone and as a share of the gain.
GAIN_STD, RELATIVE_GAIN_STD = 0.35, 0.35
# In logits: what a sum of gains cannot explain, against a steady target and against a random one.
STEADY_NOISE, RANDOM_NOISE = 0.35, 1.0
# In logits: a feature's prior weight if no benign row has it, and the negative if all do.
# Without this, a row whose sets keep failing turns to ever rarer additions, which a hardened model punishes.
RARE_FEATURE_WEIGHT = 0.7
# A score this many logits from the threshold has saturated, and says no more than its verdict.
MAX_LOGIT = 30
# A set with less chance of passing than this is not worth a query.
MIN_CHANCE = 1e-5
# The most flips in one move.
MOVE_SIZE = 4


class BinaryStrategy:
    """A `QueryStrategy`. An edit says which moves of the row's shortlist are made."""

    def __init__(self, meter: Meter, grant: Grant) -> None:
        self.meter = meter
        # Costs here are raised to this power, at which they add up.
        self.exponent = grant.threat.exponent
        self.threat = grant.threat.with_additive_prices()
        self.budget = grant.budget**self.exponent
        self.rng = np.random.default_rng(grant.seed)
        self.benign = to_csr(sample_rows(grant.benign, MAX_BENIGN, self.rng) == 1)
        count = self.benign.shape[0]
        ones = self.benign.sum(axis=0)
        self.weights = RARE_FEATURE_WEIGHT * (count - 2.0 * ones) / max(count, 1)
        free = np.flatnonzero(self.threat.free)
        frequency = ones + to_csr(meter.X == 1).sum(axis=0)
        self.columns = np.sort(free[np.argsort(-frequency[free], kind="stable")[:MAX_COLUMNS]])
        prices = self.threat.price[self.columns]
        typical_price = float(np.median(prices[prices > 0])) if prices.any() else 1.0
        # Added to each price that divides a gain, since some are 0.
        self.price_floor = 0.01 * typical_price
        self.summed = self.threat.combine == "sum"
        # An evasion above the budget is a step towards a cheaper one.
        self.max_cost = max(2 * self.budget, self.budget + 16 * typical_price)
        affordable = self.budget / typical_price if self.summed and prices.all() else MAX_SHORTLIST
        self.width = int(min(max(MIN_SHORTLIST, 1.2 * affordable), MAX_SHORTLIST, len(self.columns)))
        # At most 1,024 rows, whose covariance matrices take 16 MB.
        self.batch_size = max(1, 2**22 // max(self.width**2, 4096))
        self.column_hashes = self.rng.integers(2**48, size=len(self.threat.names))
        self.constrained = bool(self.threat.constraints or self.threat.derived)
        self.noise = STEADY_NOISE
        # One logit in the units of a score that is no probability, or 0 until such a score is seen.
        self.score_scale = 0.0

    def begin(self, rows: Ints) -> None:
        self.rows = rows
        self.X = self.meter.X[rows]
        count = len(rows)
        self.surrogate = GlobalSurrogate(self.benign, to_csr(self.X == 1), self.weights)
        cells = to_dense(self.X[:, self.columns], np.float32)
        # +1 where a flip clears the cell, -1 where it sets it, and 0 where the rules allow neither.
        self.sign = flippable(self.threat, cells, self.columns) * np.where(cells == 1, 1, -1).astype(np.int8)
        # Positions in `columns`. A move that has been part of a pass is pinned to the shortlist.
        self.shortlist = np.zeros((count, self.width), np.int64)
        self.pinned = np.zeros(self.shortlist.shape, bool)
        # Rows, their sets, whether those passed, and their margins. Unedited, every row is flagged.
        self.history: list[tuple[Ints, Bools, Bools, Floats]] = [
            (np.arange(count), self.pinned.copy(), np.zeros(count, bool), np.full(count, np.nan))
        ]
        self.asked_hashes = np.zeros((count, 1), np.int64)
        self.repairs: dict[tuple[int, int], Ints] = {}
        self.round = self.next_refit = 0

    def choose(self, rows: Ints, best: Floats, cost: Floats, noisy: bool) -> tuple[Floats, Bools]:
        if self.round >= self.next_refit or (noisy and self.noise != RANDOM_NOISE):
            self.noise = RANDOM_NOISE if noisy else STEADY_NOISE
            self.next_refit = int(REFIT_GROWTH * self.round) + 1
            self._refit()
        self.round += 1
        cost = cost**self.exponent
        sets = self._draw_sets(rows, best > 0, cost)
        chance = self.posterior.pass_chance(rows, sets, self.noise)
        saving = improvement(
            self._total(self.price[rows, None] * sets), cost[:, None], self.budget, self.max_cost
        )
        value = np.maximum(chance, 1e-200) * saving
        # A row with no evasion yet asks however poor its chances seem, and may ask a random target twice.
        evaded = cost[:, None] <= self.budget
        repeated = np.isin(self._hashes(rows, sets), self.asked_hashes[rows])
        value[((chance < MIN_CHANCE) & evaded) | (repeated & (evaded | (not noisy))) | ~sets.any(axis=2)] = 0
        return sets[np.arange(len(rows)), value.argmax(axis=1)].astype(float), value.max(axis=1) > 0

    def proposals(self, rows: Ints, edits: Floats) -> Proposals:
        owner, slot = np.nonzero(edits)
        flips = self.flips[rows[owner], slot]
        width = len(self.threat.names)
        # Moves may share a flip, which is made once.
        owner, column = np.divmod(np.unique((owner[:, None] * width + flips)[flips >= 0]), width)
        start = np.searchsorted(owner, np.arange(len(rows) + 1))
        return Proposals(self.rows[rows], start, column, 1 - cells_at(self.X, rows[owner], column))

    def learn(self, rows: Ints, edits: Floats, answers: Answers) -> None:
        hashes = np.zeros(len(self.rows), np.int64)
        hashes[rows] = self._hashes(rows, edits[:, None] > 0)[:, 0]
        self.asked_hashes = np.column_stack([self.asked_hashes, hashes])
        rows, sets, passed = rows[answers.valid], edits[answers.valid] > 0, answers.passed[answers.valid]
        margin = self._margins(answers.score[answers.valid])
        self.pinned[rows[passed]] |= sets[passed]
        self.history.append((rows, sets, passed, margin))
        self.posterior.observe(rows, sets, passed, margin, self.noise)
        made = self.proposals(rows, sets.astype(float))
        changes = sparse.csr_array(
            (2 * made.value - 1, made.column, made.start), (len(rows), self.X.shape[1])
        )
        self.surrogate.add(rows, changes, np.where(np.isnan(margin), ~passed, expit(margin)))

    def _total(self, prices: Floats) -> Floats:
        return prices.sum(axis=2) if self.summed else prices.max(axis=2)

    def _hashes(self, rows: Ints, sets: Bools) -> Ints:
        """A Zobrist-style hash of each set of each row: the sum of its moves' random keys, and the row's."""
        keys = self.column_hashes[self.columns[self.shortlist[rows]]]
        return np.einsum("rck,rk->rc", sets, keys) + (rows[:, None] << 40)

    def _margins(self, scores: Floats) -> Floats:
        """Scores as logits above the threshold. NaN where a score says no more than its verdict."""
        threshold = self.meter.threshold
        if threshold is None or not np.isfinite(scores).any():
            return np.full(len(scores), np.nan)
        with np.errstate(divide="ignore", invalid="ignore"):
            if 0 < threshold < 1 and not ((scores < 0) | (scores > 1)).any() and not self.score_scale:
                margins = logit(scores) - logit(threshold)
            else:
                # The first answers are taken to lie 3 logits away. A score of -1, 0 or 1 is a label.
                self.score_scale = self.score_scale or float(np.nanmedian(np.abs(scores - threshold))) / 3
                margins = np.where(
                    np.isin(scores, (-1, 0, 1)), np.nan, (scores - threshold) / self.score_scale
                )
        return np.where(np.abs(margins) < MAX_LOGIT, margins, np.nan)

    def _refit(self) -> None:
        """Fit the surrogate again, renew the shortlists by it, and replay each row's answers."""
        self.surrogate.fit()
        self.weights = self.surrogate.weights
        std = np.sqrt(self.surrogate.weight_std**2 + GAIN_STD**2 + (RELATIVE_GAIN_STD * self.weights) ** 2)
        stays = self._renew_shortlist(std[self.columns])
        self._complete_moves()
        flips, is_flip = np.maximum(self.flips, 0), self.flips >= 0
        owner = np.broadcast_to(np.arange(len(flips))[:, None, None], flips.shape)
        sign = (2 * np.nan_to_num(cells_at(self.X, owner.ravel(), flips.ravel())) - 1).reshape(flips.shape)
        self.price = self._total(self.threat.price[flips] * is_flip)
        gain = (sign * self.weights[flips] * is_flip).sum(axis=2)
        self.posterior = RowPosterior(self.surrogate.margins(), gain, std[flips[..., 0]])
        for rows, sets, passed, margin in self.history:
            # A move that has left the shortlist was only in sets that failed, and is forgotten.
            sets &= stays[rows]
            self.posterior.observe(rows, sets, passed, margin, self.noise)

    def _renew_shortlist(self, std: Floats) -> Bools:
        """List the moves of most optimistic gain for their price. Returns the slots that keep their move."""
        gain = self.sign * self.weights[self.columns] + std * self.rng.random(self.sign.shape) * EXPLORATION
        prices = self.threat.price[self.columns]
        merit = gain / (prices + self.price_floor) if self.summed else gain - 1e3 * (prices > self.budget)
        merit[self.sign == 0] = -np.inf
        owner, slot = np.nonzero(self.pinned)
        merit[owner, self.shortlist[owner, slot]] = np.inf
        chosen = np.argpartition(-merit, self.width - 1, axis=1)[:, : self.width]
        same = (self.shortlist[:, :, None] == chosen[:, None]) & (self.round > 0)
        stays = same.any(axis=2)
        self.shortlist[~stays] = chosen[~same.any(axis=1)]
        return stays

    def _complete_moves(self) -> None:
        """Set `flips`: rows by shortlist by the columns that the move changes, padded with -1."""
        usable = np.take_along_axis(self.sign, self.shortlist, axis=1) != 0
        self.flips = np.where(usable, self.columns[self.shortlist], -1)[..., None]
        if not self.constrained:
            return
        self.flips = np.pad(self.flips, ((0, 0), (0, 0), (0, MOVE_SIZE - 1)), constant_values=-1)
        for row, flips in enumerate(self.flips):
            space = FlipSets(self.threat, to_dense(self.X[row : row + 1])[0])
            slots = np.flatnonzero(usable[row])
            singles = np.argmax(space.column == flips[slots, :1], axis=1)[:, None]
            invalid = ~space.valid(singles)
            for slot, single in zip(slots[invalid], singles[invalid], strict=True):
                key = (row, int(flips[slot, 0]))
                if key not in self.repairs:
                    self.repairs[key] = self._cheapest_repair(space, single)
                flips[slot] = -1
                flips[slot, : len(self.repairs[key])] = self.repairs[key]

    def _cheapest_repair(self, space: FlipSets, single: Ints) -> Ints:
        """The columns of the cheapest valid set that has the flip `single`, that flip first. May be empty."""
        sets = space.repaired(single[None], self.rng)
        sets = sets[(sets == single).any(axis=1) & ~np.isnan(space.row[space.column[sets]]).any(axis=1)]
        columns = space.column[sets[np.argsort(space.cost(sets), kind="stable")[:1]]].ravel()
        return columns[np.argsort(columns != space.column[single], kind="stable")][:MOVE_SIZE]

    def _draw_sets(self, rows: Ints, best: Bools, cost: Floats) -> Bools:
        """Rows by DRAWS by moves: the best moves by a draw from the posterior, up to a drawn cost."""
        gain, std = (part[:, None] for part in self.posterior.gains(rows))
        shape = (len(rows), DRAWS, self.width)
        rng = self.rng
        temperature = np.linspace(0, EXPLORATION, DRAWS, dtype=np.float32)[:, None]
        drawn = gain + std * (temperature * rng.standard_normal(shape, np.float32))
        # A third of the draws stay close to the evasion in hand.
        drawn[:, 1::3] += (best * 2 * std[:, 0])[:, None]
        # After the first rounds, a row with no evasion also takes moves that look a little harmful.
        min_gain = np.where(cost <= self.budget, 0, -rng.random(len(rows)) * (self.round > 2))
        usable = (drawn > min_gain[:, None, None]) & (self.flips[rows, None, :, 0] >= 0)
        # A move that looks good may be what gives a row away, so a stuck row sometimes does without a few.
        stuck = np.isinf(cost) & (self.round > 3) & (rng.random(len(rows)) < 0.5)
        usable[stuck] &= rng.random((np.count_nonzero(stuck), 1, self.width)) > 0.3
        # Half of the caps are just under the cost to beat, and half lower. A quarter aim at the budget.
        share = np.where(rng.random(shape[:2]) < 0.5, 1, rng.uniform(0.15, 1, shape[:2]))
        cap = share * np.minimum(cost, self.max_cost)[:, None] * (1 - 2 * MIN_SAVING)
        cap[cost > self.budget, ::4] = share[cost > self.budget, ::4] * self.budget * (1 + 1e-9)
        price = self.price[rows, None]
        usable &= price <= cap[..., None]
        merit = np.where(usable, drawn / (price + self.price_floor) if self.summed else drawn, -np.inf)
        if self.constrained:
            usable &= ~self._outranked(rows, merit)
        if not self.summed:
            return usable
        # A greedy knapsack: the moves in order of gain for their price, until the cap is reached.
        order = np.argsort(-merit, axis=2)
        fits = np.take_along_axis(price * usable, order, axis=2).cumsum(axis=2) <= cap[..., None]
        sets = np.empty(shape, bool)
        np.put_along_axis(sets, order, fits, axis=2)
        return sets & usable

    def _outranked(self, rows: Ints, merit: Floats) -> Bools:
        """Moves that share a flip with a better one, as two values of a one-hot group do."""
        outranked = np.zeros(merit.shape, bool)
        for k, flips in enumerate(self.flips[rows]):
            for column in np.unique(flips[:, 1:][flips[:, 1:] >= 0]):
                rivals = np.flatnonzero((flips == column).any(axis=1))
                merits = merit[k][:, rivals]
                outranked[k][:, rivals] |= merits < merits.max(axis=1, keepdims=True)
        return outranked
