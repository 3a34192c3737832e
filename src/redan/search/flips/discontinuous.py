"""The search of flips for models whose score jumps, by directed rounding: blends and nearest neighbours.

A rounding error inside such a model can change a whole vote, so no slack on the final margin covers it.
Each is searched as an exact model with every error settled for the attacker, which gives the proof. Where
the library then flags that evasion, it is searched again with every error settled against the attacker.
"""

import threading
from dataclasses import replace

import numpy as np

from redan.core.arrays import Floats, Ints, Matrix, to_csr
from redan.models.forms import Blend, Link, Lowered, Neighbours, Step
from redan.models.forms.composite import simple_forms
from redan.rules.edits import Proposals
from redan.search.flips.blend import DirectedRounding
from redan.search.flips.neighbours import NeighbourRankMargin
from redan.search.flips.search import FlipSearch
from redan.search.problem import Findings, Problem

# Directions of rounding. The last guesses that the library breaks ties between neighbours by their order.
_FOR_ATTACKER, _AGAINST_ATTACKER, _BY_ORDER = -1, 1, 0
# A larger power of two would overflow. A row whose slack needs one is left without a proof.
_MAX_EXPONENT = 1000


class DiscontinuousSearch:
    """For a `Blend` or `Neighbours`, where every free column is 0/1 and none is derived."""

    batch = 64
    elastic = True

    def __init__(self, problem: Problem, lowered: Lowered) -> None:
        form = lowered.form
        self.problem = problem
        self.name = f"{type(form).__name__.lower()}-search"
        self._lowered = lowered
        self._members = simple_forms(form)
        # Slack grows with the number of flips, so nothing is claimed of evasions far beyond the budget.
        prices = np.sort(problem.threat.price[problem.threat.free])
        self._max_lower = 3 * problem.budget + prices.max(initial=1) + 1
        costs = np.cumsum(prices) if problem.threat.combine == "sum" else prices
        self._max_flips = int(np.count_nonzero(costs <= 1.001 * self._max_lower))
        # The row of zeros has the least slack.
        self._least_slacks = np.maximum(self._slacks(to_csr(np.zeros((1, form.width))))[:, 0], 1e-300)
        self._retries = (
            (_BY_ORDER, _AGAINST_ATTACKER) if isinstance(form, Neighbours) else (_AGAINST_ATTACKER,)
        )
        self._searches: dict[tuple[int, int], FlipSearch] = {}
        self._lock = threading.Lock()

    def __call__(self, X: Matrix) -> Findings:
        X = to_csr(X)
        lower = np.zeros(X.shape[0])
        found = [Proposals.none()]
        # A row's slacks are rounded up to the least ones times a power of two, so that rows share searches.
        with np.errstate(divide="ignore", over="ignore"):
            ratios = self._slacks(X) / self._least_slacks[:, None]
            exponents = np.maximum(np.ceil(np.log2(ratios).max(axis=0)), 0)
        for exponent in np.unique(exponents[exponents < _MAX_EXPONENT]).astype(int).tolist():
            rows = np.flatnonzero(exponents == exponent)
            findings = self._search(exponent, _FOR_ATTACKER)(X[rows])
            lower[rows] = np.minimum(findings.lower, self._max_lower)
            found.append(findings.proposals_for(rows))
            for direction in self._retries:
                refuted = self._refuted(X, found[-1])
                if not len(refuted):
                    break
                found.append(self._search(exponent, direction)(X[refuted]).proposals_for(refuted))
        return Findings(lower, Proposals.joined(*found))

    def _slacks(self, X: Matrix) -> Floats:
        """Members by rows. A missing cell may stay, take the model's fill, or be set to 1."""
        fill = self._lowered.fill
        largest_fill = np.ones(X.shape[1]) if fill is None else np.fmax(np.abs(fill), 1)
        cells = replace(self._lowered, fill=largest_fill).filled(X)
        slacks = (form.doubt if isinstance(form, Neighbours) else form.slack for form in self._members)
        return np.array([slack(cells, self._max_flips) for slack in slacks])

    def _refuted(self, X: Matrix, proposals: Proposals) -> Ints:
        """The rows that have proposals, none of which the library passes."""
        return np.setdiff1d(proposals.row, proposals.row[self.problem.passes(X, proposals)])

    def _search(self, exponent: int, direction: int) -> FlipSearch:
        with self._lock:
            if (exponent, direction) not in self._searches:
                slacks = self._least_slacks * 2.0**exponent
                if isinstance(self._lowered.form, Neighbours):
                    exact = _exact_vote(self._lowered, self.problem.threshold, direction, slacks[0])
                else:
                    exact = _exact_blend(self._lowered, direction, slacks)
                self._searches[exponent, direction] = FlipSearch(self.problem, exact)
            return self._searches[exponent, direction]


def _exact_vote(lowered: Lowered, threshold: float, direction: int, slack: float) -> Lowered:
    """A model without slack whose score is threshold + 1 where the vote flags, and else threshold - 1."""
    vote = lowered.form
    assert isinstance(vote, Neighbours)
    flagged = _vote_scores(lowered, direction) > threshold
    if flagged[0] or not flagged[-1]:
        constant = threshold + (2.0 if flagged[0] else 0.0) - 1
        return Lowered(NeighbourRankMargin(vote, place=1), Link((Step("table", xs=(0.0,), ys=(constant,)),)))
    if direction == _BY_ORDER:
        bias = vote.likeness.bias - np.linspace(0, slack, len(vote.malicious))
        vote = replace(vote, likeness=replace(vote.likeness, bias=bias))
    deciding = NeighbourRankMargin(vote, place=int(np.argmax(flagged)), handicap=-direction * slack)
    return Lowered(deciding, Link((Step("above"), Step("affine", 2.0, threshold - 1))), lowered.fill)


def _exact_blend(lowered: Lowered, direction: int, slacks: Floats) -> Lowered:
    """The blend without slack. A vote among its members becomes one member for each step of its score."""
    blend = lowered.form
    assert isinstance(blend, Blend)
    terms: list[tuple[Lowered, float, float]] = []
    for member, weight, slack in zip(blend.members, blend.weights, slacks, strict=True):
        if not isinstance(member.form, Neighbours):
            terms.append((member, weight, slack))
            continue
        scores = _vote_scores(member, direction)
        for place, rise in enumerate(np.diff(scores), start=1):
            if rise > 0 or place == 1:
                # The first step also carries the score of a vote with no malicious neighbour.
                ends = (scores[0], scores[1]) if place == 1 else (0.0, rise)
                step = NeighbourRankMargin(member.form, place, handicap=-direction * slack)
                link = Link((Step("above"), Step("table", xs=(0.0, 1.0), ys=ends)))
                terms.append((Lowered(step, link), weight, 0.0))
    members, weights, member_slacks = zip(*terms, strict=True)
    blend = replace(blend, members=members, weights=np.array(weights))
    return replace(lowered, form=DirectedRounding(blend, direction, np.array(member_slacks)))


def _vote_scores(lowered: Lowered, direction: int) -> Floats:
    """A vote's score at each number of malicious neighbours, rounded in one direction."""
    vote = lowered.form
    assert isinstance(vote, Neighbours)
    return lowered.link(np.arange(vote.count + 1) / vote.count + direction * vote.rounding, direction)
