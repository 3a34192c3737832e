"""Which search suits a problem."""

from redan.models.forms import Argmax, Blend, Neighbours, Pool
from redan.search.argmax import ArgmaxSearch
from redan.search.pools import PoolSearch
from redan.search.problem import Problem, Search


def plan(problem: Problem) -> Search:
    """The strongest search that is sound for the problem's form and rules."""
    from redan.search.flips.search import BUILDERS, FlipSearch

    threat, lowered = problem.threat, problem.lowered
    if lowered is not None and isinstance(lowered.form, Pool):
        return PoolSearch(problem, lowered.form, plan)
    if lowered is not None and isinstance(lowered.form, Argmax):
        return ArgmaxSearch(problem, lowered.form, plan)
    moving = {column for _, formula in threat.derived for column in formula.columns() if threat.free[column]}
    if moving or not threat.binary[threat.free].all():
        from redan.search.blackbox import numeric
        from redan.search.boxes import packing, search

        return search.BoxSearch(problem) if packing.supported(lowered) else numeric.SamplingSearch(problem)
    # A constraint that is not linear is left out of the search, which is sound, and kept by the referee.
    if lowered is not None and type(lowered.form) in BUILDERS:
        return FlipSearch(problem, lowered)
    if lowered is not None and isinstance(lowered.form, Blend | Neighbours):
        from redan.search.flips.leaning import LeaningSearch

        return LeaningSearch(problem, lowered)
    from redan.search.blackbox import ScoreSearch

    return ScoreSearch(problem)
