"""Which flips to ask about next, on 0/1 features.

Each row keeps a shortlist of moves. Every round it draws sets of them from its belief, and asks about the
one whose chance of passing, times what that would save, is greatest.
"""

import numpy as np
from scipy import sparse
from scipy.special import expit, logit

from redan.attacks.belief import Local, Shared, worth
from redan.attacks.crafting import flippable
from redan.attacks.meter import Answers, Grant, Meter
from redan.core.arrays import Bools, Floats, Ints, Matrix, cells_at, to_csr, to_dense
from redan.rules.edits import Proposals

SETS, SHORTLIST, LONGEST = 24, 48, 192
# Of a wider table, only the features that most rows have are tried. Benign rows are sampled likewise.
COLUMNS, BENIGN = 4096, 8192
# In logits: how far a move's gain varies between rows, alone and as a share of the gain.
SPREAD, SHARE = 0.35, 0.35
# In logits: what a sum of gains cannot explain, against a steady target and against a random one.
NOISE, NOISY = 0.35, 1.0
# In logits: what a feature is expected to weigh if no benign row has it, and the negative if all do.
# Without this, a row whose sets keep failing turns to ever rarer additions, which a hardened model punishes.
UNUSUAL = 0.7
# A set with less chance of passing than this is not worth a query.
HOPELESS = 1e-5
# A move is one flip, and up to this many more that the constraints demand with it.
PARTNERS = 3


class Flipping:
    """A `Tactic`. An edit says which moves of the row's shortlist are made."""

    def __init__(self, meter: Meter, grant: Grant) -> None:
        self.meter, self.threat, self.budget = meter, grant.threat, grant.budget
        self.rng = np.random.default_rng(grant.seed)
        benign = grant.benign[np.sort(self.rng.permutation(grant.benign.shape[0])[:BENIGN])]
        self.benign, count = _ones(benign), benign.shape[0]
        self.weights = UNUSUAL * (count - 2.0 * self.benign.sum(axis=0)) / max(count, 1)
        free, common = np.flatnonzero(self.threat.free), self.benign.sum(axis=0) + _ones(meter.X).sum(axis=0)
        self.columns = np.sort(free[np.argsort(-common[free], kind="stable")[:COLUMNS]])
        prices = self.threat.price[self.columns]
        self.unit = float(np.median(prices[prices > 0])) if prices.any() else 1.0
        self.summed = self.threat.combine == "sum"
        self.ceiling = max(2 * self.budget, self.budget + 16 * self.unit)
        fitting = self.budget / self.unit if self.summed and prices.all() else LONGEST
        self.width = int(min(max(SHORTLIST, 1.2 * fitting), LONGEST, len(self.columns)))
        self.cohort = max(1, 2**22 // max(self.width**2, 4096))
        self.keys = self.rng.integers(2**48, size=len(self.threat.names))
        self.bound = bool(self.threat.constraints or self.threat.derived)
        self.noise, self.scale = NOISE, 0.0

    def begin(self, rows: Ints) -> None:
        self.rows, self.X = rows, self.meter.X[rows]
        self.shared = Shared(self.benign, _ones(self.X), self.weights)
        cells = to_dense(self.X[:, self.columns], np.float32)
        # +1 where a flip clears the cell, -1 where it sets it, and 0 where the rules allow neither.
        self.way = flippable(self.threat, cells, self.columns) * np.where(cells == 1, 1, -1).astype(np.int8)
        self.listed = np.zeros((len(rows), self.width), np.int64)
        # FlipSets that have been part of a pass stay on the shortlist.
        self.kept = np.zeros(self.listed.shape, bool)
        # Rows, their sets, whether those passed, and their margins. Unedited, every row is flagged.
        self.history: list[tuple[Ints, Bools, Bools, Floats]] = [
            (np.arange(len(rows)), self.kept.copy(), np.zeros(len(rows), bool), np.full(len(rows), np.nan))
        ]
        self.asked = np.zeros((len(rows), 1), np.int64)
        self.partners: dict[tuple[int, int], Ints] = {}
        self.turn = self.due = 0

    def choose(self, rows: Ints, best: Floats, cost: Floats, noisy: bool) -> tuple[Floats, Bools]:
        if self.turn >= self.due or (noisy and self.noise != NOISY):
            self.noise, self.due = NOISY if noisy else NOISE, int(1.4 * self.turn) + 1
            self._rethink()
        self.turn += 1
        sets = self._draw(rows, best > 0, cost)
        price = self.price[rows, None] * sets
        costs = price.sum(axis=2) if self.summed else price.max(axis=2)
        chance = np.exp(self.local.log_passing(rows, sets, self.noise))
        value = np.maximum(chance, 1e-200) * worth(costs, cost[:, None], self.budget, self.ceiling)
        # A row with no evasion yet asks however poor its chances seem: its belief may be wrong.
        value[(chance < HOPELESS) & (cost[:, None] <= self.budget)] = 0
        asked = np.isin(self._key(rows, sets), self.asked[rows])
        value[~sets.any(axis=2) | (asked & ~(noisy & (cost[:, None] > self.budget)))] = 0
        return sets[np.arange(len(rows)), value.argmax(axis=1)].astype(float), value.max(axis=1) > 0

    def proposals(self, rows: Ints, edits: Floats) -> Proposals:
        owner, slot = np.nonzero(edits)
        flips, width = self.flips[rows[owner], slot], len(self.threat.names)
        owner, column = np.divmod(np.unique((owner[:, None] * width + flips)[flips >= 0]), width)
        start = np.searchsorted(owner, np.arange(len(rows) + 1))
        return Proposals(self.rows[rows], start, column, 1 - cells_at(self.X, rows[owner], column))

    def learn(self, rows: Ints, edits: Floats, answers: Answers) -> None:
        sets, keys = edits > 0, np.zeros(len(self.rows), np.int64)
        keys[rows] = self._key(rows, sets[:, None])[:, 0]
        self.asked = np.column_stack([self.asked, keys])
        rows, sets, passed = rows[answers.valid], sets[answers.valid], answers.passed[answers.valid]
        margin = self._margins(answers.score[answers.valid])
        self.kept[rows[passed]] |= sets[passed]
        self.history.append((rows, sets, passed, margin))
        self.local.observe(rows, sets, passed, margin, self.noise)
        made, shape = self.proposals(rows, sets.astype(float)), (len(rows), len(self.threat.names))
        changes = sparse.csr_array((2 * made.value - 1, made.column, made.start), shape=shape)
        self.shared.add(rows, changes, np.where(np.isnan(margin), ~passed, expit(margin)))

    def _key(self, rows: Ints, sets: Bools) -> Ints:
        """A number that stands for each set of each row."""
        moves = self.keys[self.columns[self.listed[rows]]]
        return np.einsum("rck,rk->rc", sets, moves) + (rows[:, None] << 40)

    def _margins(self, scores: Floats) -> Floats:
        """Scores as logits above the threshold. NaN where a score says no more than its verdict."""
        threshold = self.meter.threshold
        if threshold is None or not np.isfinite(scores).any():
            return np.full(len(scores), np.nan)
        with np.errstate(divide="ignore", invalid="ignore"):
            if 0 < threshold < 1 and not ((scores < 0) | (scores > 1)).any() and not self.scale:
                margins = logit(scores) - logit(threshold)
            else:
                self.scale = self.scale or float(np.nanmedian(np.abs(scores - threshold))) / 3
                margins = np.where(np.isin(scores, (-1, 0, 1)), np.nan, (scores - threshold) / self.scale)
        return np.where(np.abs(margins) < 30, margins, np.nan)

    def _rethink(self) -> None:
        """Fit the shared model again, renew the shortlists by it, and replay each row's answers."""
        self.shared.fit()
        self.weights = weights = self.shared.weights
        doubt = np.sqrt(self.shared.doubt**2 + SPREAD**2 + (SHARE * weights) ** 2)
        hope = self.way * weights[self.columns] + doubt[self.columns] * self.rng.random(self.way.shape) * 1.5
        prices = self.threat.price[self.columns]
        merit = hope / (prices + 0.01 * self.unit) if self.summed else hope - 1e3 * (prices > self.budget)
        merit[self.way == 0] = -np.inf
        owner, slot = np.nonzero(self.kept)
        merit[owner, self.listed[owner, slot]] = np.inf
        chosen = np.argpartition(-merit, self.width - 1, axis=1)[:, : self.width]
        # A move that stays keeps its place. One that goes was only in sets that failed, and is forgotten.
        same = self.listed[:, :, None] == chosen[:, None] if self.turn else np.zeros((*chosen.shape, 1), bool)
        stays = np.asarray(same.any(axis=2))
        self.listed[~stays] = chosen[~np.broadcast_to(same.any(axis=1), chosen.shape)]

        self._complete()
        flips, made = np.maximum(self.flips, 0), self.flips >= 0
        owner = np.broadcast_to(np.arange(len(flips))[:, None, None], flips.shape)
        way = (2 * np.nan_to_num(cells_at(self.X, owner.ravel(), flips.ravel())) - 1).reshape(flips.shape)
        price = self.threat.price[flips] * made
        self.price = price.sum(axis=2) if self.summed else price.max(axis=2)
        gain = (way * weights[flips] * made).sum(axis=2)
        self.local = Local(self.shared.margins(), gain, doubt[flips[..., 0]])
        for rows, sets, passed, margin in self.history:
            sets &= stays[rows]
            self.local.observe(rows, sets, passed, margin, self.noise)

    def _complete(self) -> None:
        """Set `flips`, the columns that each listed move changes, padded with -1."""
        usable = np.take_along_axis(self.way, self.listed, axis=1) != 0
        self.flips = np.where(usable, self.columns[self.listed], -1)[..., None]
        if not self.bound:
            return
        from redan.search.blackbox.flip_sets import FlipSets

        self.flips = np.pad(self.flips, ((0, 0), (0, 0), (0, PARTNERS)), constant_values=-1)
        for row, flips in enumerate(self.flips):
            moves = FlipSets(self.threat, to_dense(self.X[row : row + 1])[0])
            slots = np.flatnonzero(usable[row])
            singles = np.argmax(moves.column == flips[slots, :1], axis=1)[:, None]
            broken = ~moves.valid(singles)
            for slot, single in zip(slots[broken], singles[broken], strict=True):
                if (key := (row, int(flips[slot, 0]))) not in self.partners:
                    sets = moves.repaired(single[None], self.rng)
                    sets = sets[
                        (sets == single).any(axis=1) & ~np.isnan(moves.row[moves.column[sets]]).any(axis=1)
                    ]
                    cheapest = moves.column[sets[np.argsort(moves.cost(sets), kind="stable")[:1]]].ravel()
                    self.partners[key] = cheapest[np.argsort(cheapest != key[1], kind="stable")][
                        : 1 + PARTNERS
                    ]
                flips[slot] = -1
                flips[slot, : len(self.partners[key])] = self.partners[key]

    def _draw(self, rows: Ints, best: Bools, cost: Floats) -> Bools:
        """Rows by SETS by moves: the best moves by a draw from the belief, up to a drawn cost."""
        gain, doubt = (part[:, None] for part in self.local.moves(rows))
        shape, rng = (len(rows), SETS, self.width), self.rng
        daring = np.linspace(0, 1.5, SETS, dtype=np.float32)[:, None]
        drawn = gain + doubt * (daring * rng.standard_normal(shape, np.float32))
        # A third of the draws stay close to the evasion in hand.
        drawn[:, 1::3] += (best * 2 * doubt[:, 0])[:, None]
        hopeless = np.where(cost <= self.budget, 0, -rng.random(len(rows)) * (self.turn > 2))
        usable = (drawn > hopeless[:, None, None]) & (self.flips[rows, None, :, 0] >= 0)
        # A move that looks good may be what gives a row away, so a stuck row sometimes does without a few.
        stuck = np.isinf(cost) & (self.turn > 3) & (rng.random(len(rows)) < 0.5)
        usable[stuck] &= rng.random((np.count_nonzero(stuck), 1, self.width)) > 0.3
        share = np.where(rng.random(shape[:2]) < 0.5, 1, rng.uniform(0.15, 1, shape[:2]))
        cap = share * np.minimum(cost, self.ceiling)[:, None] * (1 - 2e-3)
        cap[:, ::4] = np.where(
            cost[:, None] > self.budget, share[:, ::4] * self.budget * (1 + 1e-9), cap[:, ::4]
        )
        price = self.price[rows, None]
        usable &= price <= cap[..., None]
        merit = np.where(usable, drawn / (price + 0.01 * self.unit) if self.summed else drawn, -np.inf)
        if self.bound:
            usable &= ~self._outranked(rows, merit)
        if not self.summed:
            return usable
        order = np.argsort(-merit, axis=2)
        within = np.take_along_axis(price * usable, order, axis=2).cumsum(axis=2) <= cap[..., None]
        sets = np.empty(shape, bool)
        np.put_along_axis(sets, order, within, axis=2)
        return sets & usable

    def _outranked(self, rows: Ints, merit: Floats) -> Bools:
        """FlipSets that share a flip with a better one, as two values of a one-hot group do."""
        beaten = np.zeros(merit.shape, bool)
        for at, flips in enumerate(self.flips[rows]):
            for column in np.unique(flips[:, 1:][flips[:, 1:] >= 0]):
                rivals = np.flatnonzero((flips == column).any(axis=1))
                own = merit[at][:, rivals]
                beaten[at][:, rivals] |= own < own.max(axis=1, keepdims=True)
        return beaten


def _ones(X: Matrix) -> Matrix:
    return to_csr(X == 1)
