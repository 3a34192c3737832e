"""The unit search of one row: how its work is shared between attacks and proofs.

The row is attacked first. Branch and bound then tries to close the gap to 1%, or on a hard row to under 5%,
or else to prove the budget: first over units, and then over boxes of inputs. If it runs out of work, the cost
is bisected. The proven bound rises only when a branch and bound finishes, so running out of work weakens it
and never makes it wrong.
"""

import numpy as np

from redan.core.arrays import Floats
from redan.core.limits import UNLIMITED
from redan.rules.threat import COST_MARGIN
from redan.search.problem import Problem
from redan.search.units import solver
from redan.search.units.attack import descend, trim
from redan.search.units.branch import FINISHED, FOUND, PAUSED, STUCK, branch_and_bound, start_search
from redan.search.units.graph import PackedGraph, Row
from redan.search.units.input_splits import split_inputs
from redan.search.units.workspace import UnitWorkspace, whole_problem

# The work that a row may take at effort 1: to close its gap, and while the budget itself is undecided.
STEPS = 1e7
OPEN_STEPS = 6e7
# The further work for splitting inputs. Under a `sum` cost that starts after STEPS, since it does better.
_BOX_STEPS = 2e8
# The share of `upper` by which `lower` may stay short of it: at first, on a hard row, and for whole numbers.
GAP = 0.01
WIDE_GAP = 0.045
NO_GAP = 1e-12
# The shares of STEPS after which a row counts as hard, and for each bisection and the try for no gap.
_EASY_SHARE = 0.01
_PROBE_SHARE = 0.1
# The share after which it also gets planes, and attacks of a second kind.
_STUBBORN_SHARE = 0.1
_BISECTIONS = 4
# The ranges are taken afresh once the cap falls under this share of the one for which they were taken.
_RESTART_SHARE = 0.8
_ATTACK_STEPS = 30
# The first step of an attack from the unedited row, and from a bound's minimiser, as shares of the radius.
_FAR, _NEAR = 3.0, 0.5
# The same for each further attack on a stubborn row, which goes on from the best evasion so far.
_STUBBORN_ATTACKS = (_FAR, 1.0, 1.0, 1.0, 1.0)
_ASCENT_STEPS = 12
# A subproblem that cannot be split gets this many more tries, with longer and finer ascents.
_RETRIES = 4
# The share of its cost that an evasion may give up for short decimals.
_SHORTENING = 5e-4
# HiGHS may break a constraint by this much.
_SOLVER_TOLERANCE = 1e-6
# Where tables and bisections start, if the budget has no limit.
_LARGE_COST = 1e3


class UnitRowSearch:
    """The search of the row that is loaded in `ws`, under these `limits` on the constraints' sums."""

    def __init__(
        self, problem: Problem, packed: PackedGraph, ws: UnitWorkspace, row: Row, limits: Floats
    ) -> None:
        self.problem, self.packed, self.ws, self.row, self.limits = problem, packed, ws, row, limits
        self.graph = packed.graph
        self.inputs = ws.nodes[: self.graph.n_inputs]
        ws.progress[:] = 0
        self.progress = ws.progress[0]
        self.progress["pass_margin"], self.progress["flag_margin"] = packed.cuts
        self.progress["sure_cost"] = self.progress["cheapest"] = np.inf
        # Every cost is a multiple of this, unless it is 0.
        is_whole = self.inputs["integer"] & (self.inputs["old"] % 1 == 0)
        self._unit = packed.unit if (is_whole | (self.inputs["price"] == 0)).all() else 0.0
        # Nothing that costs at most this passes.
        self._proven = -1.0
        # The cost up to which the derived columns are described.
        self._covered = UNLIMITED
        self._is_stubborn = False
        self._unsure: list[Floats] = []
        self._program: solver.LinearProgram | None = None
        self._limit = problem.budget * COST_MARGIN + 1e-300

    @property
    def _evaded(self) -> bool:
        return bool(self.progress["cheapest"] <= self.problem.budget * (1 + NO_GAP))

    def run(self) -> float:
        """Search, and return a cost below which nothing passes."""
        high = self.progress["cap"] = self.cover_budget()
        self.ws.point[:] = self.inputs["old"]
        self._attack(_FAR)
        if not self._prove(self._limit, GAP, 1.0):
            for turn in range(_BISECTIONS):
                high = max(self._cap(high, WIDE_GAP), 0.0)
                middle = np.sqrt(self._proven * high) if self._proven > 0 else high * 0.6 ** (2**turn)
                if not self._prove(middle, WIDE_GAP, _PROBE_SHARE):
                    high = middle
        elif self._evaded and (self.inputs["integer"] | (self.inputs["price"] == 0)).all():
            self._prove(self._limit, NO_GAP, _PROBE_SHARE)
        if self._unit and 0 <= self._proven < 1e9 * self._unit:
            return (np.floor(self._proven / self._unit) + 1) * self._unit
        return self._proven

    def cover_budget(self) -> float:
        """Describe the derived columns up to the budget, or a large cost if it is unlimited. Returns that."""
        cost = self._limit if self.problem.budget < UNLIMITED else _LARGE_COST
        self._cover(cost)
        return cost

    def _attack(self, length: float = _NEAR) -> None:
        self.progress["by_influence"] = self._is_stubborn and not self.progress["by_influence"]
        descend(self.graph, self.ws, _ATTACK_STEPS, length, min(self.problem.budget, self._covered))

    def _try_harder(self) -> bool:
        """Turn on what only pays for a network's stubborn rows. True if the search must start afresh."""
        if self._is_stubborn or self.graph.outputs == self.graph.n_inputs + len(self.graph.curves):
            return False
        self._is_stubborn = True
        self.ws.point[:] = self.inputs["old"]
        for length in _STUBBORN_ATTACKS:
            self._attack(length)
            if self.progress["sure_cost"] < np.inf:
                self.ws.point[:] = self.ws.best[0]
        self.progress["has_planes"] = self.graph.exponent == 1
        return self.graph.exponent == 1

    def _ask_solver(self, cap: float) -> None:
        """Have HiGHS find an evasion now, and the multipliers from now on."""
        self._program = solver.LinearProgram(self.graph, self.ws, self.limits)
        margin = self.progress["pass_margin"] - 2 * self.progress["noise"] - _SOLVER_TOLERANCE
        if (point := self._program.cheapest_point(cap, margin)) is not None:
            self.ws.point[:] = point
            self._attack()

    def _cover(self, cap: float) -> None:
        if self.packed.rules.nonlinear or self.packed.chains:
            self._covered = min(cap / (1 - 2 * WIDE_GAP), self._limit)
            self.packed.cover(self.row, self.ws, self._covered)
            # A point that only may pass was judged by coarser tables. The model itself is asked about it.
            if self.progress["cheapest"] < self.progress["sure_cost"]:
                self._unsure.append(self.ws.best[1].copy())
            self.progress["cheapest"] = self.progress["sure_cost"]

    def _cap(self, most: float, gap: float) -> float:
        """The highest cost up to `most` that is still worth searching; negative if none is."""
        cheapest, sure = self.progress["cheapest"], self.progress["sure_cost"]
        if cheapest == 0:
            return -1.0
        cap = min(most, cheapest * (1 - (min(gap, GAP) if self._evaded else NO_GAP)))
        if sure <= self._limit:
            cap = min(cap, sure * (1 - gap))
        if self._unit and 0 <= cap < 1e9 * self._unit:
            return float(np.floor(cap / self._unit) * self._unit * (1 + 1e-11) + 1e-300)
        return float(cap)

    def _prove(self, cap: float, gap: float, share: float) -> bool:
        """Search up to `cap`, or to `gap` under each find, on this share of the work. True if done."""
        progress, graph, ws = self.progress, self.graph, self.ws
        effort = self.problem.effort * share
        start = progress["work"]
        pause = _EASY_SHARE * STEPS * self.problem.effort
        started_at, retries = np.inf, 0
        while (cap := self._cap(cap, gap)) > self._proven:
            progress["cap"] = cap
            if cap < (1.0 if self._program else _RESTART_SHARE) * started_at:
                started_at = cap
                self._cover(cap)
                if not start_search(graph, ws, self.limits, whole_problem(graph, ws)):
                    return self._prove_by_boxes(cap, gap, share)
                if self._program:
                    self._program.set_multipliers()
            is_open = not self._evaded and share == 1
            end = start + effort * (OPEN_STEPS if is_open and not progress["has_planes"] else STEPS)
            work = min(progress["work"] + pause, end)
            outcome = branch_and_bound(graph, ws, work, _ASCENT_STEPS * 2**retries, 0.3**retries)
            if outcome == FINISHED:
                self._proven = cap
            elif progress["work"] > end:
                return is_open and self._prove_by_boxes(cap, gap, share)
            elif progress["work"] > _STUBBORN_SHARE * STEPS * self.problem.effort and self._try_harder():
                started_at = np.inf
            elif outcome != FOUND and not self._program and solver.suits(graph, ws):
                self._ask_solver(cap)
                started_at = np.inf
                continue
            elif retries < _RETRIES:
                self._attack()
            elif outcome == STUCK:
                cap *= 1 - GAP
            retries = retries + 1 if outcome == STUCK and retries < _RETRIES else 0
            if outcome == PAUSED:
                gap, pause = WIDE_GAP if gap >= GAP else gap, 3 * pause
        return True

    def _prove_by_boxes(self, cap: float, gap: float, share: float) -> bool:
        """As `_prove`, by splitting inputs."""
        self._try_harder()
        progress, effort = self.progress, self.problem.effort * share
        end = progress["work"] + effort * (_BOX_STEPS if share == 1 else STEPS)
        while (cap := self._cap(cap, WIDE_GAP if gap >= GAP else gap)) > self._proven:
            progress["cap"] = cap
            self._cover(cap)
            if self._evaded:
                end = min(end, progress["work"] + effort * STEPS)
            if self._is_stubborn and split_inputs(self.graph, self.ws, self.limits, end, self._attack):
                self._proven = cap
            elif progress["cheapest"] > cap:
                return False
        return True

    def points(self) -> list[Floats]:
        """The cheapest point that surely passes, and cheaper ones that only the model itself can decide."""
        progress, best = self.progress, self.ws.best
        if progress["sure_cost"] < np.inf:
            trim(self.graph, self.ws)
        sure = progress["sure_cost"]
        worth_asking = progress["cheapest"] < sure * (1 - _SHORTENING if sure <= self.problem.budget else 1)
        points = [*self._unsure, best[1].copy()] if worth_asking else [*self._unsure]
        if progress["sure_cost"] < np.inf:
            self._shorten_decimals()
            points.append(best[0].copy())
        return points

    def _shorten_decimals(self) -> None:
        """Round the changes of the sure point away from the row, if that costs next to nothing."""
        progress, inputs, best = self.progress, self.inputs, self.ws.best[0]
        change = best - inputs["old"]
        rounded = (change != 0) & ~inputs["integer"]
        allowed = min(progress["sure_cost"] * (1 + _SHORTENING), self.problem.budget)
        for digits in range(2, 6) if rounded.any() and allowed > progress["sure_cost"] else ():
            scale = 10 ** np.maximum(digits - np.floor(np.log10(np.abs(np.where(rounded, change, 1)))), 0)
            short = np.where(change > 0, np.ceil(best * scale), np.floor(best * scale)) / scale
            self.ws.point[:] = np.where(rounded, np.clip(short, inputs["least"], inputs["most"]), best)
            progress["sure_cost"] = allowed
            descend(self.graph, self.ws, 0, _NEAR, allowed)
            if progress["sure_cost"] < allowed:
                break
