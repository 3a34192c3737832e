"""The search of models that jump: votes and nearest neighbours, where no slack on the margin covers rounding.

Each is searched as an exact model with every doubt settled for the attacker, which gives the proof. Where
the library then flags that evasion, it is searched again with every doubt settled against the attacker.
"""

import threading
from dataclasses import replace

import numpy as np

from redan.core.arrays import Floats, Ints, Matrix, to_csr
from redan.models.forms import Blend, Link, Lowered, Neighbours, Step
from redan.models.forms.blend import plain_forms
from redan.rules.edits import Proposals, apply
from redan.search.flips.blend import Leaning
from redan.search.flips.neighbours import Race
from redan.search.flips.search import FlipSearch
from redan.search.problem import Findings, Problem


class LeaningSearch:
    """For a `Blend` or `Neighbours`, where every free column is 0/1 and none is derived."""

    batch = 64
    elastic = True

    def __init__(self, problem: Problem, lowered: Lowered) -> None:
        self.problem, self.lowered, form = problem, lowered, lowered.form
        self.name = f"{type(form).__name__.lower()}-search"
        self.forms = plain_forms(form)
        # Slack grows with the number of edits, so nothing is claimed of evasions far beyond the budget.
        prices = np.sort(problem.threat.price[problem.threat.free])
        self.horizon = 3 * problem.budget + prices.max(initial=1) + 1
        spent = np.cumsum(prices) if problem.threat.combine == "sum" else prices
        self.flips = int(np.count_nonzero(spent <= 1.001 * self.horizon))
        self.least = np.maximum(self._slacks(to_csr(np.zeros((1, form.width))))[:, 0], 1e-300)
        # A lean of 0 guesses how the library breaks ties between neighbours.
        self.retries = (0, 1) if isinstance(form, Neighbours) else (1,)
        self.searches: dict[tuple[int, int], FlipSearch] = {}
        self.lock = threading.Lock()

    def __call__(self, X: Matrix) -> Findings:
        X = to_csr(X)
        lower, parts = np.zeros(X.shape[0]), [Proposals.none()]
        # Rows share a search when their slacks are within the same power of two of the least.
        with np.errstate(divide="ignore", over="ignore"):
            grade = np.maximum(np.ceil(np.log2(self._slacks(X) / self.least[:, None]).max(axis=0)), 0)
        for value in np.unique(grade[grade < 1000]):
            rows = np.flatnonzero(grade == value)
            found = self._search(int(value), -1)(X[rows])
            lower[rows] = np.minimum(found.lower, self.horizon)
            parts.append(replace(found.proposals, row=rows[found.proposals.row]))
            for lean in self.retries:
                if not len(again := self._refused(X, parts[-1])):
                    break
                more = self._search(int(value), lean)(X[again]).proposals
                parts.append(replace(more, row=again[more.row]))
        return Findings(lower, Proposals.joined(*parts))

    def _slacks(self, X: Matrix) -> Floats:
        """Members by rows. A missing cell may stay, take the model's fill, or be set to 1."""
        fill = np.ones(X.shape[1]) if self.lowered.fill is None else np.fmax(np.abs(self.lowered.fill), 1)
        cells = replace(self.lowered, fill=fill).filled(X)
        slacks = (form.doubt if isinstance(form, Neighbours) else form.slack for form in self.forms)
        return np.array([slack(cells, self.flips) for slack in slacks])

    def _refused(self, X: Matrix, proposals: Proposals) -> Ints:
        """The rows that have proposals, none of which the library passes."""
        if not len(proposals.row):
            return proposals.row
        passed = self.problem.score(apply(self.problem.threat, X, proposals).X) <= self.problem.threshold
        return np.setdiff1d(proposals.row, proposals.row[passed])

    def _search(self, grade: int, lean: int) -> FlipSearch:
        with self.lock:
            if (grade, lean) not in self.searches:
                settled = _settled(self.lowered, self.problem.threshold, lean, self.least * 2.0**grade)
                self.searches[grade, lean] = FlipSearch(self.problem, settled)
            return self.searches[grade, lean]


def _settled(lowered: Lowered, threshold: float, lean: int, slacks: Floats) -> Lowered:
    form = lowered.form
    if isinstance(form, Neighbours):
        flagged = _levels(lowered, lean) > threshold
        if flagged[0] or not flagged[-1]:
            return Lowered(
                Race(form, 1), Link((Step("table", xs=(0.0,), ys=(threshold + 2.0 * flagged[0] - 1,)),))
            )
        if lean == 0:
            bias = form.likeness.bias - np.linspace(0, slacks[0], len(form.malicious))
            form = replace(form, likeness=replace(form.likeness, bias=bias))
        race = Race(form, int(np.argmax(flagged)), -lean * slacks[0])
        verdict = Step("above"), Step("affine", 2.0, threshold - 1)
        return Lowered(race, Link(verdict), lowered.fill)
    assert isinstance(form, Blend)
    terms: list[tuple[Lowered, float, float]] = []
    for member, weight, slack in zip(form.members, form.weights, slacks, strict=True):
        if not isinstance(member.form, Neighbours):
            terms.append((member, weight, slack))
            continue
        # A vote's score is its lowest level, and one rise for each race that a malicious point wins.
        levels = _levels(member, lean)
        for place, rise in enumerate(np.diff(levels), 1):
            if rise > 0 or place == 1:
                ends = (levels[0], levels[1]) if place == 1 else (0.0, rise)
                link = Link((Step("above"), Step("table", xs=(0.0, 1.0), ys=ends)))
                terms.append((Lowered(Race(member.form, place, -lean * slack), link), weight, 0.0))
    members, weights, shifts = zip(*terms, strict=True)
    blend = replace(form, members=members, weights=np.array(weights))
    return replace(lowered, form=Leaning(blend, lean, np.array(shifts)))


def _levels(lowered: Lowered, lean: int) -> Floats:
    """A vote's score at each number of malicious neighbours, leaning one way."""
    assert isinstance(lowered.form, Neighbours)
    count = lowered.form.count
    return lowered.link(np.arange(count + 1) / count + lean * lowered.form.rounding, lean)
