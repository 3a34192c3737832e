"""Choosing the search for a problem, from the model's form and the kind of edits that the rules allow."""

from dataclasses import replace

from redan.models.codes import require_valid_codes
from redan.models.forms import Argmax, Blend, Dense, Kernel, Linear, Neighbours, Pool, Preprocessed
from redan.models.forms.composite import has_linear_leaves, map_forms, simple_forms
from redan.rules.threat import Threat
from redan.search.argmax import ArgmaxSearch
from redan.search.flips.rescaled import RescaledSearch, needs_rescaling
from redan.search.normalisation import without_denominators
from redan.search.pools import PoolSearch
from redan.search.problem import Problem, Search
from redan.search.sequence import SearchSequence

# With up to this many free columns, splitting their ranges beats splitting a network's units.
_FEW_COLUMNS = 6
# The same where they pass through curves such as log1p, which only splitting their ranges straightens.
_FEW_CURVED_COLUMNS = 10
# The share of the effort for a search that is run for its attack alone.
_ATTACK_EFFORT = 0.02


def plan(problem: Problem) -> Search:
    """The strongest search that is sound for the problem."""
    from redan.search.flips import dense

    form = None if problem.lowered is None else problem.lowered.form
    if form is not None:
        require_valid_codes(form, problem.threat)
    if isinstance(form, Pool):
        return PoolSearch(problem, form, plan)
    if isinstance(form, Argmax):
        return ArgmaxSearch(problem, form, plan)
    if form is not None and any(isinstance(part, Preprocessed) for part in simple_forms(form)):
        from redan.search.preprocessed import plan_behind_stages

        return plan_behind_stages(problem, plan if _only_flips(problem.threat) else None, _numeric_search)
    suits_flips = form is None or (not has_linear_leaves(form) and dense.supports(form))
    if not (suits_flips and _only_flips(problem.threat)):
        return _numeric_search(problem)
    return RescaledSearch(problem, _flip_search) if needs_rescaling(problem) else _flip_search(problem)


def _only_flips(threat: Threat) -> bool:
    """Whether every free column is 0/1, and no derived column follows from one."""
    inputs = [column for _, formula in threat.derived for column in formula.columns()]
    return bool(threat.binary[threat.free].all() and not threat.free[inputs].any())


def _flip_search(problem: Problem) -> Search:
    from redan.search.flips import wide_network
    from redan.search.flips.discontinuous import DiscontinuousSearch
    from redan.search.flips.search import BUILDERS, FlipSearch

    lowered = problem.lowered
    if lowered is not None and isinstance(lowered.form, Dense) and wide_network.suits(problem, lowered.form):
        return wide_network.WideNetworkSearch(problem, lowered, lowered.form)
    if lowered is not None and type(lowered.form) in BUILDERS:
        return FlipSearch(problem, lowered)
    if lowered is not None and isinstance(lowered.form, Blend | Neighbours):
        return DiscontinuousSearch(problem, lowered)
    from redan.search.blackbox import ScoreSearch

    return ScoreSearch(problem)


def _kernels_as_networks(problem: Problem) -> Problem:
    """Over numeric edits, a kernel machine is bounded as a network is."""
    lowered = problem.lowered
    if lowered is None or not any(isinstance(form, Kernel) for form in simple_forms(lowered.form)):
        return problem
    form = map_forms(lambda form: form.as_network() if isinstance(form, Kernel) else form, lowered.form)
    return replace(problem, lowered=replace(lowered, form=form))


def _numeric_search(problem: Problem) -> Search:
    from redan.search import kernel_boxes
    from redan.search.envelopes import EnvelopeSearch

    if problem.lowered is not None and has_linear_leaves(problem.lowered.form):
        return EnvelopeSearch(problem, plan)
    if kernel_boxes.suits(problem.lowered):
        return _kernel_search(problem, kernel_boxes.KernelSearch(problem))
    return _bounding_search(problem)


def _kernel_search(problem: Problem, first: Search) -> Search:
    """Under a sum of costs or on few columns, the machine as a network adds little but its attack."""
    if problem.threat.combine != "sum" and problem.threat.free.sum() > _FEW_CURVED_COLUMNS:
        return SearchSequence(problem, first, _bounding_search)
    first = SearchSequence(problem, first, _bounding_search, only_failures=True)
    return SearchSequence(replace(problem, effort=problem.effort * _ATTACK_EFFORT), first, _bounding_search)


def _bounding_search(problem: Problem) -> Search:
    from redan.search.blackbox import numeric, open_rows
    from redan.search.boxes import packing, search

    problem = without_denominators(_kernels_as_networks(problem))
    if not packing.can_bound(problem.lowered):
        return numeric.SamplingSearch(problem)
    if problem.lowered is not None and isinstance(problem.lowered.form, Dense | Linear):
        form = problem.lowered.form
        first = _network_search(problem, form)
        is_curved = isinstance(form, Dense) and not form.plain
        has_many_columns = problem.threat.free.sum() > _FEW_COLUMNS
        return open_rows.SampledWhereOpen(problem, first) if is_curved and has_many_columns else first
    trees = search.BoxSearch(problem)
    # Trees on many formulas give the branching no hint of which free columns to move.
    if problem.threat.free.sum() > _FEW_CURVED_COLUMNS and trees.program.n_moving > trees.program.n_free:
        return open_rows.SampledWhereOpen(problem, trees)
    return trees


def _network_search(problem: Problem, form: Dense | Linear) -> Search:
    """Splitting inputs and splitting units, in the order that suits the rules."""
    from redan.search.boxes.packing import columns_read
    from redan.search.boxes.search import BoxSearch
    from redan.search.units.search import UnitSearch

    assert problem.lowered is not None
    threat = problem.threat
    constrained = [column for constraint in threat.constraints for column in constraint.columns()]
    read = threat.with_inputs([*columns_read(problem.lowered).tolist(), *constrained])
    moving = threat.free[list(read)].sum()
    # Without rules that tie columns together, a box's bound on a plain linear model is exact.
    is_one_sum = isinstance(form, Linear) and len(form.layer.bias) == 1
    exact = is_one_sum and not (threat.constraints or threat.derived)
    is_curved = any(formula.linear() is None for _, formula in threat.derived)
    if moving <= _FEW_COLUMNS and is_curved:
        # Where few columns drive such formulas, only splitting those columns makes the bounds meet.
        return BoxSearch(problem, retry=True)
    has_logs = isinstance(form, Dense) and any("log" in layer.names for layer in form.layers)
    if moving <= (_FEW_CURVED_COLUMNS if is_curved or has_logs else _FEW_COLUMNS) or exact:
        return SearchSequence(problem, BoxSearch(problem), UnitSearch)
    units = UnitSearch(problem)
    return SearchSequence(problem, units, BoxSearch, only_failures=units.covers_rules)
