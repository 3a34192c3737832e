"""An audit's summary and curve. Each figure is exact, and none needs all the rows in memory."""

from collections import Counter

import numpy as np

from redan.auditor.rows import STATUSES, Part
from redan.core.arrays import Floats, Ints, cells_at
from redan.core.limits import UNLIMITED
from redan.core.spool import Spool, Values
from redan.report.records import AuditSummary, CurvePoint, EditUse, ExampleEvasion, FamilyCounts
from redan.rules.edits import broken
from redan.rules.threat import Threat, settle
from redan.rules.wording import sentences
from redan.search.problem import Problem

CURVE_POINTS = 100
# A sampled curve also has these multiples of each power of ten, for at most this many powers.
ROUND_COSTS = (1, 1.5, 2, 3, 4, 5, 7)
DECADES = 15
MOST_FEATURES = 30
EXAMPLES = 11
# The largest families are listed, out of the first names that occur. The others share one entry.
MOST_FAMILIES = 50
COUNTED_FAMILIES = 100_000
OTHERS = "(others)"


def summarise(problem: Problem, parts: Spool[Part], benign: Values) -> AuditSummary:
    """Counts and medians."""
    threat = problem.threat
    lower, upper = Values(), Values()
    statuses = np.zeros(len(STATUSES), np.int64)
    uses = np.zeros(2 * len(threat.names), np.int64)
    exact = unscored = broke = 0
    for part in parts:
        bounds = part.outcome.bounds
        lower.add(bounds.lower)
        upper.add(bounds.upper)
        statuses += np.bincount(part.statuses(problem.budget), minlength=len(STATUSES))
        np.add.at(uses, _uses(problem, part), 1)
        exact += int((bounds.lower == bounds.upper).sum())
        unscored += int(np.isnan(part.chunk.scores).sum())
        broke += int(broken(threat, part.chunk.X).any(axis=1).sum())
    missed, evaded, proven, still_open = statuses.tolist()
    total = int(statuses.sum())
    return {
        "malicious": total,
        "detected": lower.count,
        "missed": missed,
        "evaded": evaded,
        "proven": proven,
        "open": still_open,
        "exact": exact,
        "evasion_rate": evaded / lower.count if lower.count else None,
        "proven_share": proven / total,
        # A row with no evasion counts as the dearest.
        "median_lower": _median(lower),
        "median_upper": _median(upper),
        "benign": benign.count,
        "false_positives": benign.above(problem.threshold),
        "features": _most_used(threat, uses),
        "examples": _examples(problem, parts, upper),
        "frozen": [threat.names[column] for column in np.flatnonzero(threat.frozen)],
        "unscored": unscored,
        "broke_constraints": broke,
        "families": _families(parts, problem.budget),
    }


def _median(costs: Values) -> float | None:
    median = float(settle(costs.median()))
    return median if np.isfinite(median) else None


def _uses(problem: Problem, part: Part) -> Ints:
    """The edits of the evasions within the budget, each as twice its column, plus 1 for an increase."""
    edits = part.outcome.bounds.within(problem.budget)
    old = cells_at(part.chunk.X, part.outcome.caught[edits.row[edits.owner]], edits.column)
    rises = np.where(np.isnan(old), edits.value > 0, edits.value > old)
    return (2 * edits.column + rises)[problem.threat.free[edits.column]]


def _most_used(threat: Threat, uses: Ints) -> list[EditUse]:
    """The edits that evasions within the budget use most."""
    keys = np.flatnonzero(uses)
    return [
        {
            "name": threat.names[key // 2],
            "change": (("remove", "add") if threat.binary[key // 2] else ("decrease", "increase"))[key % 2],
            "evasions": int(uses[key]),
        }
        for key in keys[np.argsort(-uses[keys], kind="stable")[:MOST_FEATURES]]
    ]


def _examples(problem: Problem, parts: Spool[Part], upper: Values) -> list[ExampleEvasion]:
    """Evasions within the budget, evenly spaced from the cheapest to the dearest."""
    count = upper.count - upper.above(problem.budget)
    ranks = np.linspace(0, count - 1, min(EXAMPLES, count)).astype(int)
    costs = np.array(upper.ranked(ranks.tolist()))
    # Each one's place among the rows of its cost, which go by their order in the input.
    places = ranks - sum(np.searchsorted(np.sort(piece), costs) for piece in upper)
    examples: dict[int, ExampleEvasion] = {}
    for part in parts:
        bounds, caught = part.outcome.bounds, part.outcome.caught
        found = bounds.upper[bounds.edits.row]
        ties = [np.flatnonzero(found == cost) for cost in costs]
        here = [at for at, tied in enumerate(ties) if 0 <= places[at] < len(tied)]
        edits = bounds.edits.take(np.array([ties[at][places[at]] for at in here], np.int64))
        said = sentences(problem.threat, part.X, edits) if here else []
        for at, row, says in zip(here, part.chunk.rows[caught[edits.row]].tolist(), said, strict=True):
            examples[at] = {"row": row, "cost": float(costs[at]), "says": says}
        places -= np.array([len(tied) for tied in ties], np.int64)
    return [examples[at] for at in range(len(ranks))]


def _families(parts: Spool[Part], budget: float) -> list[FamilyCounts]:
    """The counts of each family, the largest first. `median` is as `median_upper`."""
    sizes = Counter[str]()
    for part in parts:
        for name, size in Counter(part.chunk.family.tolist()).items():
            sizes[name if name in sizes or len(sizes) < COUNTED_FAMILIES else OTHERS] += size
    names = sorted(sizes.keys() - {OTHERS}, key=lambda name: (-sizes[name], name))[:MOST_FAMILIES]
    names += [OTHERS] if len(sizes) > len(names) else []
    counts = np.zeros((len(names), len(STATUSES)), np.int64)
    costs = [Values(1 / 64) for _ in names]
    place = {name: at for at, name in enumerate(names)}
    for part in parts:
        group = np.array([place.get(name, len(names) - 1) for name in part.chunk.family.tolist()])
        np.add.at(counts, (group, part.statuses(budget)), 1)
        caught = group[part.outcome.caught]
        for at in np.unique(caught):
            costs[at].add(part.outcome.bounds.upper[caught == at])
    return [
        FamilyCounts(
            name=name,
            malicious=missed + evaded + proven + still_open,
            missed=missed,
            evaded=evaded,
            proven=proven,
            open=still_open,
            median=_median(cost),
        )
        for name, (missed, evaded, proven, still_open), cost in zip(
            names, counts.tolist(), costs, strict=True
        )
    ]


def curve(parts: Spool[Part], budget: float) -> list[CurvePoint]:
    """The shares proven and unbroken at each cost where they change, or at chosen costs if those are many."""
    steps: Floats = np.empty(0)
    least, most = budget, 0.0
    for part in parts:
        costs = np.concatenate(part.bounds())
        costs = costs[costs <= budget]
        least, most = costs[costs > 0].min(initial=least), costs[costs < budget].max(initial=most)
        steps = np.union1d(steps, costs) if len(steps) <= CURVE_POINTS else steps
    if len(steps) > CURVE_POINTS:
        end = most if budget >= UNLIMITED else budget
        # Even steps alone would hide evasions that cost a small part of the budget.
        powers = np.arange(np.floor(np.log10(least)), np.log10(end))[:DECADES]
        small = np.outer(10.0**powers, ROUND_COSTS).ravel()
        steps = np.unique(settle(np.r_[np.linspace(0, end, CURVE_POINTS + 1), small[small < end]]))
    elif budget <= CURVE_POINTS:
        steps = np.union1d(steps, np.arange(np.floor(budget) + 1))
    steps = np.union1d(steps, [0, budget])
    total = 0
    within = np.zeros((2, len(steps)), np.int64)
    for part in parts:
        total += len(part.chunk.rows)
        within += [np.searchsorted(np.sort(costs), steps, "right") for costs in part.bounds()]
    points = zip(steps.tolist(), *((total - within) / total).tolist(), strict=True)
    return [CurvePoint(budget=cost, proven=proven, unbroken=unbroken) for cost, proven, unbroken in points]
