"""The cheapest evasion of a kernel machine on numeric columns, by best-first branch and bound over boxes.

Invariant: every valid edit that costs at most the cap and may pass lies in one of the boxes. The rules narrow
a box, `kernel_bounds` discards it, or two boxes that cover it replace it. Each evasion lowers the cap.
"""

import numpy as np

from redan.core.arrays import Bools, Floats, Matrix, to_dense
from redan.models.forms import Kernel, Lowered
from redan.rules.edits import Proposals, apply
from redan.rules.threat import COST_MARGIN
from redan.search.boxes.program import CompiledRules, FormulaProgram
from redan.search.boxes.propagate import narrow
from redan.search.boxes.reach import reset_box, start_row
from redan.search.boxes.registers import INTERVAL, Records, copy_intervals, kernel
from redan.search.kernel_bounds import QuadraticBound
from redan.search.problem import Findings, Problem, reported_bounds

# The multiplications that a row may take at effort 1, and as many as a support vector's own term is worth.
_WORK, _WORK_PER_TERM = 1e10, 600
# The share of that for a row that is evaded, and for each of the lower caps that an undecided row tries.
_SMALL_SHARE = 0.1
_LOWER_CAPS = (0.6, 0.2)
# The share of an evasion's cost by which the proof may stay short of it: at first, and then if that takes
# little work, for real numbers and for whole ones.
_WIDE_GAP, _GAP, _NO_GAP = 0.04, 0.01, 1e-12
# The boxes that are bounded at once, and the best of them in which evasions are tried.
_BATCH, _TRIED = 64, 4
# Those trials go these shares of the way to the bound's minimiser.
_SHARES = np.array([0.0, 0.3, 0.5, 0.7, 0.85, 1 - 1e-9])
# The most products of a support vector's slopes in two columns that are held.
_MOST_PRODUCTS = 2**25
# A cut is just off the middle, so that it seldom leaves a whole number in both halves.
_CUT = 0.499


def suits(lowered: Lowered | None) -> bool:
    form = lowered and lowered.form
    return isinstance(form, Kernel) and bool((form.likeness.square <= 0).all())


class KernelSearch:
    """Proves a lower bound for each row and proposes the cheapest evasion found."""

    name = "kernel-search"
    batch = 16
    # The search that takes its open rows may steer by the model's scores.
    elastic = False

    def __init__(self, problem: Problem) -> None:
        assert problem.lowered is not None and isinstance(problem.lowered.form, Kernel)
        self.problem, self.lowered, self.form = problem, problem.lowered, problem.lowered.form
        likeness = self.form.likeness
        self.is_read = abs(likeness.pull).sum(axis=1) + abs(likeness.linear) + abs(likeness.square) > 0
        self.rules = CompiledRules(problem.threat, np.flatnonzero(self.is_read))

    def __call__(self, X: Matrix) -> Findings:
        lower, found = np.zeros(X.shape[0]), [Proposals.none()]
        for i, row in enumerate(to_dense(X)):
            search = _RowSearch(self, row)
            with np.errstate(all="ignore"):
                lower[i] = search.run()
            found.append(Findings(lower, search.best).proposals_for(np.array([i])))
        return Findings(reported_bounds(lower, self.problem.budget), Proposals.joined(*found))


class _RowSearch:
    """A box is an INTERVAL for each of the rules' free and derived `columns`."""

    def __init__(self, search: KernelSearch, row: Floats) -> None:
        self.search, self.problem, self.row = search, search.problem, row
        self.columns = search.rules.columns[: search.rules.program.n_moving]
        self.best, self.cheapest = Proposals.none(), np.inf

    def run(self) -> float:
        """Search, and return a cost up to which nothing passes."""
        form, threat, old = self.search.form, self.problem.threat, self.row[self.columns]
        limit = self.problem.budget * COST_MARGIN + 1e-300
        root = self._narrowed(np.full((1, len(old)), np.array((-np.inf, np.inf, True), INTERVAL)), limit)
        is_read = self.search.is_read[self.columns]
        if not len(root) or root["maybe_nan"][0, is_read].any():
            return 0.0
        sizes = np.abs(self.row)
        sizes[self.columns] = np.maximum(sizes[self.columns], np.maximum(-root["lo"][0], root["hi"][0]))
        # The library's error, and as much again for the bound's restatement of its likenesses.
        slack = 2 * form.slack(np.where(self.search.is_read, sizes, 0)[None])[0]
        self.needed = self.search.lowered.link.cuts(self.problem.threshold)[1] + slack
        self.moving = np.flatnonzero(is_read & ((root["lo"][0] != old) | (root["hi"][0] != old)))
        self.box_work = len(form.dual) * (len(self.moving) ** 2 / 2 + _WORK_PER_TERM)
        if not (np.isfinite(slack) and len(self.moving) and self.box_work <= _MOST_PRODUCTS):
            return 0.0
        # Any other column may move anywhere in its box.
        is_priced = threat.free & ~threat.binary & (threat.combine == "sum")
        self.price = np.where(is_priced, threat.price, 0.0)[self.columns[self.moving]]
        cells = np.where(self.search.is_read, self.row, 0)
        self.bound = QuadraticBound(form, cells, self.columns[self.moving], self.price)
        proven = self._prove(root, limit, _WIDE_GAP, 1.0)
        if proven and self.cheapest < np.inf:
            gap = _NO_GAP if (threat.integer | threat.binary)[threat.free].all() else _GAP
            return self._prove(root, self.cheapest * (1 - gap), gap, _SMALL_SHARE / 4) or proven
        for share in _LOWER_CAPS:
            proven = proven or self._prove(root, share * min(limit, self.cheapest), _WIDE_GAP, _SMALL_SHARE)
        return proven

    def _prove(self, boxes: Records, cap: float, gap: float, share: float) -> float:
        """The final cap, `gap` under any find, if no box is left within this share of the work; else 0."""
        old, bounds = self.row[self.columns[self.moving]], np.zeros(1)
        work, most_work = 0.0, share * _WORK * self.problem.effort
        while len(boxes):
            if work > most_work:
                return 0.0
            order = np.argsort(bounds, kind="stable")
            batch, boxes, bounds = boxes[order[:_BATCH]], boxes[order[_BATCH:]], bounds[order[_BATCH:]]
            batch = self._narrowed(batch, cap)
            work += len(batch) * self.box_work
            # Each box is expanded at its cheapest point, from which every move adds its own price.
            low, high = batch["lo"][:, self.moving], batch["hi"][:, self.moving]
            origin = np.where(self.price > 0, np.clip(old, low, high), (low + high) / 2)
            spare = np.maximum(cap * COST_MARGIN - np.abs(origin - old) @ self.price, 0)[:, None]
            reach = np.hstack([high - origin, origin - low])
            bound, moves, looseness = self.bound(origin - old, reach, spare, self.needed)
            left = np.flatnonzero(~(bound > 0))
            if not len(left):
                continue
            tried = left[np.argsort(bound[left], kind="stable")[:_TRIED]]
            if self._try_points(batch[tried], origin[tried] + moves[tried]):
                cap = min(cap, self.cheapest * (1 - gap))
                most_work = min(most_work, work + _SMALL_SHARE * _WORK * self.problem.effort)
            if cap == 0 or not reach[left].any(axis=1).all():
                return 0.0
            looseness = np.where(np.isfinite(looseness), looseness, 1e200 * reach * self.bound.scale)
            direction = np.where(reach > 0, looseness, -1)[left].argmax(axis=1)
            is_down, j = np.divmod(direction, len(old))
            cut = origin[left, j] + (1 - 2 * is_down) * reach[left, direction] * _CUT
            cut = np.where(self.price[j] > 0, cut, low[left, j] + _CUT * (high - low)[left, j])
            below, above, each = batch[left], batch[left], np.arange(len(left))
            below["hi"][each, self.moving[j]] = above["lo"][each, self.moving[j]] = cut
            boxes = np.concatenate([boxes, below, above], dtype=INTERVAL)
            bounds = np.concatenate([bounds, bound[left], bound[left]])
        return cap

    def _narrowed(self, boxes: Records, cap: float) -> Records:
        """What the rules leave of the boxes within the cap, without the empty ones."""
        rules = self.search.rules
        binding, is_left = np.zeros(len(rules.program.constraints), bool), np.zeros(len(boxes), bool)
        _narrow_boxes(
            rules.program, rules.new_registers(), self.row[rules.columns], binding, cap, boxes, is_left
        )
        return boxes[is_left]

    def _try_points(self, boxes: Records, ends: Floats) -> bool:
        """Try points from each box's cheapest to its end. True if one is the cheapest evasion so far."""
        threat, old = self.problem.threat, self.row[self.columns]
        starts = np.where(boxes["maybe_nan"], old, np.clip(old, boxes["lo"], boxes["hi"]))
        moves = np.zeros(starts.shape)
        moves[:, self.moving] = np.nan_to_num(ends - starts[:, self.moving])
        moves = _SHARES[:, None, None] * moves
        is_whole = (threat.integer | threat.binary)[self.columns]
        points = (starts + np.where(is_whole, np.trunc(moves * (1 + 1e-8)), moves)).reshape(-1, len(old))
        point, j = np.nonzero((np.abs(points - old) > 0) & threat.free[self.columns])
        bounds = np.searchsorted(point, np.arange(len(points) + 1))
        trials = Proposals(np.zeros(len(points), np.int64), bounds, self.columns[j], points[point, j])
        applied = apply(threat, self.row[None], trials)
        is_cheap = (applied.cost < self.cheapest) & (applied.cost <= self.problem.budget)
        wanted = np.flatnonzero(applied.valid & is_cheap)
        if len(wanted):
            wanted = wanted[self.search.lowered.score_range(applied.X[wanted])[1] <= self.problem.threshold]
        if len(wanted):
            best = wanted[[applied.cost[wanted].argmin()]]
            self.best, self.cheapest = trials.take(best), float(applied.cost[best[0]])
        return bool(len(wanted))


@kernel
def _narrow_boxes(
    program: FormulaProgram,
    registers: Records,
    row: Floats,
    binding: Bools,
    cap: float,
    boxes: Records,
    is_left: Bools,
) -> None:
    start_row(program, registers, binding, row)
    for i in range(len(boxes)):
        reset_box(program, registers)
        copy_intervals(boxes[i], registers, program.n_moving)
        is_left[i] = narrow(program, registers, binding, cap, np.nan)
        copy_intervals(registers, boxes[i], program.n_moving)
