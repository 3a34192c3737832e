"""The search for a classifier whose verdict is its top class, built from searches of its leads.

A row passes when some benign class is ahead of every malicious one. So the cost of an evasion is the
minimum, over the benign classes, of the cost of bringing all the leads over that class down at once.
"""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from redan.core.arrays import Bools, Floats, Matrix
from redan.models.forms import Argmax, Blend, Dense, Forest, Linear, Link, Lowered, Step
from redan.rules.edits import Proposals
from redan.search.problem import EvasionCollector, Findings, Problem, Search

# A sum of hinges counts as 0 up to here, since the searches allow each term a rounding error.
_HINGE_TOLERANCE = 1e-11
# A hinge is level beyond this lead. That only weakens the bounds of rows that are far from passing.
_HINGE_END = 2.0**20
# Numeric searches stop once their two bounds are this close, so a further search has nothing to add.
_CLOSE_ENOUGH = 1.01


class ArgmaxSearch:
    """Searches each lead alone, and then, for the rows that this leaves undecided, all of them at once.

    The dearest single lead gives a lower bound. It is exact whenever that lead's evasion passes the model,
    which is the common case. The joint search minimises the sum of the hinges max(0, lead - cut), which is
    0 exactly where no lead is above the cut.
    """

    name = "argmax-search"
    batch = 64
    elastic = False

    def __init__(self, problem: Problem, form: Argmax, plan: Callable[[Problem], Search]) -> None:
        assert problem.lowered is not None
        self.problem = problem
        self.lowered = problem.lowered
        self.plan = plan
        self.leads = form.leads
        # Each lead as a model of its own, which flags a row unless that lead lets it pass.
        self.alone = [[self._as_model(lead) for lead in group] for group in form.leads]
        self.searches = [[plan(replace(problem, lowered=model)) for model in group] for group in self.alone]
        self.joint = [self._joint_searches(group) for group in form.leads]

    def _as_model(self, lead: Lowered) -> Lowered:
        outer = self.lowered.link
        link = Link((*lead.link.steps, *outer.steps), max(lead.link.error, outer.error))
        return Lowered(lead.form, link, self.lowered.fill)

    def _joint_searches(self, leads: tuple[Lowered, ...]) -> list[Search]:
        """The searches of all these leads at once. Only the first one's bounds are proofs."""
        if len(leads) == 1:
            return []
        if not all(isinstance(lead.form, Forest | Linear | Dense) for lead in leads):
            # A blend cannot hold blends, so only the model's own scores can guide the search.
            return [self.plan(replace(self.problem, lowered=None))]
        surely_passes, may_pass = self.lowered.link.cuts(self.problem.threshold)
        # The second search keeps clear of rounding, for the rows whose first evasion the model flags.
        cuts = (may_pass, surely_passes - 2 * _HINGE_TOLERANCE)
        return [self._hinge_search(leads, cut) for cut in cuts if np.isfinite(cut)]

    def _hinge_search(self, leads: tuple[Lowered, ...], cut: float) -> Search:
        problem = self.problem
        hinge = Step("table", xs=(cut, cut + _HINGE_END), ys=(0.0, _HINGE_END))
        members = [replace(lead, link=replace(lead.link, steps=(*lead.link.steps, hinge))) for lead in leads]
        total = Lowered(Blend(tuple(members), np.ones(len(members))), fill=self.lowered.fill)

        def score(X: Matrix) -> Floats:
            scores = problem.score(X)
            return np.where(
                scores <= problem.threshold, 0.0, scores - problem.threshold + 2 * _HINGE_TOLERANCE
            )

        return self.plan(replace(problem, score=score, lowered=total, threshold=_HINGE_TOLERANCE))

    def __call__(self, X: Matrix) -> Findings:
        evasions = EvasionCollector(self.problem, X, also_passes=self._pass_without_luck)
        # Benign classes by rows.
        lower = np.zeros((len(self.leads), X.shape[0]))
        for bound, models, searches in zip(lower, self.alone, self.searches, strict=True):
            for model, search in zip(models, searches, strict=True):
                ahead = model.score(X) > self.problem.threshold
                rows = np.flatnonzero(ahead & self._undecided(bound, evasions.upper))
                bound[rows] = np.maximum(bound[rows], evasions.run(search, rows))
        for bound, searches in zip(lower, self.joint, strict=True):
            for search in searches:
                rows = np.flatnonzero(self._undecided(bound, evasions.upper))
                if search is searches[0]:
                    bound[rows] = np.maximum(bound[rows], evasions.run(search, rows))
                else:
                    evasions.run(search, rows)
        return Findings(lower.min(axis=0), evasions.proposals())

    def _undecided(self, lower: Floats, upper: Floats) -> Bools:
        threat = self.problem.threat
        closeness = 1.0 if threat.binary[threat.free].all() else _CLOSE_ENOUGH
        return (lower <= self.problem.budget) & ((upper > self.problem.budget) | (lower * closeness < upper))

    def _pass_without_luck(self, X: Matrix, proposals: Proposals) -> Bools:
        """Which edits pass wherever their ranged columns fall, as far as the leads' bounds can tell."""
        from redan.search.boxes import packing, search

        models = [model for group in self.alone for model in group]
        if not self.problem.threat.ranged or not all(map(packing.can_bound, models)):
            return np.ones(len(proposals.row), bool)

        def confirms(model: Lowered) -> Bools:
            return search.BoxSearch(replace(self.problem, lowered=model)).confirms(X, proposals)

        return np.any([np.all([confirms(model) for model in group], axis=0) for group in self.alone], axis=0)
