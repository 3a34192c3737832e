"""The search of a model behind stages, which it restates as a plain model under rules with more formulas.

Each output of a stage becomes a derived column, whose formula has the library's rounding as ranges. One that
no edit can move is worked out once a row. On 0/1 edits, a function of one free column is affine.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import cache, cached_property, partial

import numpy as np
from scipy import sparse

from redan.core.arrays import Bools, Floats, Ints, Matrix, blocks, take_columns, to_csr, to_dense
from redan.models.detector import NotLowerable
from redan.models.forms import Forest, Form, LinearForest, Lowered, Preprocessed
from redan.models.forms.composite import map_forms, simple_forms
from redan.models.forms.substitution import Substitution
from redan.rules.edits import Proposals
from redan.rules.expressions import Expression
from redan.rules.threat import Threat
from redan.search.bins import Bins, BinSearch
from redan.search.boxes.program import CompiledRules
from redan.search.boxes.reach import reachable_intervals
from redan.search.flips.normalised import normalised_cells, times_norm
from redan.search.flips.rescaled import RescaledSearch, needs_rescaling
from redan.search.problem import Findings, Problem, Search
from redan.search.products import without_products
from redan.search.sequence import SearchSequence
from redan.search.stage_formulas import StageFormulas, rounded, widened

Planner = Callable[[Problem], Search]
# Over more 0/1 columns than this, boxes bound nothing behind a norm, and the scores alone find more evasions.
_MOST_NORMALISED = 256
# The forms that split on their inputs, which must then stay columns of their own.
_TREES = (Forest, LinearForest)


def plan_behind_stages(problem: Problem, on_flips: Planner | None, on_numbers: Planner) -> Search:
    """`on_flips` plans a search of 0/1 edits, if the rules allow only those, and `on_numbers` any other."""
    general = cache(lambda: PreprocessedSearch(problem, on_flips, on_numbers))
    assert problem.lowered is not None
    cells = normalised_cells(problem.lowered) if on_flips else None
    if on_flips and cells is not None and (flips := _behind_norm(problem, cells, on_flips)):
        return NormalisedSearch(flips, np.diff(cells.indptr) > 0, general)
    leaves = (form for form in simple_forms(problem.lowered.form) if isinstance(form, Preprocessed))
    normalised = max((stage.width for form in leaves for stage in form.stages if stage.norm), default=0)
    if on_flips and normalised > _MOST_NORMALISED:
        raise NotLowerable(
            f"a step divides {normalised:,} columns by their norm, as TF-IDF does, which Redan follows only "
            "into trees, a linear model or a ReLU network that read nothing else. norm=None gives proofs"
        )
    if not on_flips and (bins := Bins.of(problem)):
        return SearchSequence(problem, BinSearch(problem, bins, on_numbers), lambda _: general())
    if not on_flips and (plain := without_products(problem)):
        has_stages = isinstance(plain.lowered and plain.lowered.form, Preprocessed)
        network = plan_behind_stages(plain, None, on_numbers) if has_stages else on_numbers(plain)
        return SearchSequence(problem, network, lambda _: general(), only_failures=True)
    if not on_flips or general().flips:
        return general()
    # Boxes are weak on 0/1 columns, where few enough edits can each be tried.
    sequence = SearchSequence(problem, general(), lambda rest: on_flips(replace(rest, lowered=None)))
    sequence.elastic = False
    return sequence


def _behind_norm(problem: Problem, cells: Matrix, on_flips: Planner) -> Search | None:
    """The search of flips, for a model that reads only these `normalised_cells`."""
    from redan.search.flips.normalised_forest import NormalisedForestSearch

    if problem.lowered and isinstance(getattr(problem.lowered.form, "inner", None), Forest):
        build = partial(NormalisedForestSearch, cells=cells)
        return RescaledSearch(problem, build) if needs_rescaling(problem) else build(problem)
    restated = times_norm(problem, cells)
    return on_flips(restated) if restated else None


class NormalisedSearch:
    """Hands `flips` the rows that have only 0 and 1 in `columns`, and the `general` search the rest."""

    def __init__(self, flips: Search, columns: Bools, general: Callable[[], Search]) -> None:
        self._flips, self._columns, self._general = flips, columns, general
        self.name, self.batch, self.elastic = flips.name, flips.batch, flips.elastic

    def __call__(self, X: Matrix) -> Findings:
        suits = are_bits(X, self._columns)
        return shared_out(X, [(suits, self._flips), (~suits, lambda rest: self._general()(rest))])


class PreprocessedSearch:
    """Searches the wider problem: by flips where that is sound, and otherwise over numbers."""

    def __init__(self, problem: Problem, on_flips: Planner | None, on_numbers: Planner) -> None:
        assert problem.lowered is not None
        self._problem = problem
        self._lowered = problem.lowered
        self._on_numbers = on_numbers
        threat = problem.threat
        self._width = len(threat.names)
        builder = StageFormulas(self._width, self._lowered.fill)
        self._leaves = [form for form in simple_forms(self._lowered.form) if isinstance(form, Preprocessed)]
        self._inputs = {id(form): builder.inputs_of(form) for form in self._leaves}
        self._formulas = {column: formula for formula, column in builder.columns.items()}
        self._threat = widened(threat, self._formulas, frozen=0)
        # The derived columns that no edit moves. After all the derived ones come their values and errors.
        self._fixed = self._width + np.flatnonzero(~self._threat.movable[self._width :])
        self._value = len(self._threat.names) + np.arange(len(self._fixed))
        self._error = self._value + len(self._fixed)
        self._total = len(self._threat.names) + 2 * len(self._fixed)
        self.flips = on_flips and self._flip_search(on_flips)
        first = self.flips or self._numbers
        self.name, self.batch, self.elastic = first.name, first.batch, first.elastic

    def __call__(self, X: Matrix) -> Findings:
        every_row = np.arange(X.shape[0])
        return shared_out(
            X, [(every_row[block], self._search) for block in blocks(len(every_row), self._total)]
        )

    def _search(self, X: Matrix) -> Findings:
        rows, is_sure = self._widen(X)
        if self.flips:
            suits = are_bits(X, self._problem.threat.free) & self._is_exact_for_trees(rows)
            findings = shared_out(rows, [(suits, self.flips), (~suits, lambda rest: self._numbers(rest))])
        else:
            findings = self._numbers(rows)
        return replace(findings, lower=np.where(is_sure, findings.lower, 0.0))

    @cached_property
    def _unedited(self) -> CompiledRules:
        """The formulas under rules that allow no edit, which enclose a row's derived columns."""
        fixed = np.zeros(len(self._threat.names), bool)
        formulas = tuple(self._formulas.items())
        threat = replace(self._threat, increase=fixed, decrease=fixed, derived=formulas, constraints=())
        return CompiledRules(threat, np.array(list(self._formulas)))

    def _derive(self, X: Matrix) -> Floats:
        """The rows, followed by the derived columns without any rounding."""
        cells = list(to_dense(X).T)
        for formula in self._formulas.values():
            cells.append(np.broadcast_to(formula.evaluate(cells.__getitem__), X.shape[0]))
        return np.column_stack(cells)

    def _errors(self, rows: Floats, columns: Ints) -> Floats:
        """How far the library may be from these derived columns; NaN where it may have a gap or a number."""
        if not len(columns):
            return np.empty((len(rows), 0))
        rules = self._unedited
        found = reachable_intervals(rules, rules.rows(rows), 0.0)[:, rules.register[columns]]
        with np.errstate(invalid="ignore"):
            error = np.maximum(found["hi"] - rows[:, columns], rows[:, columns] - found["lo"])
        error = np.where(found["lo"] >= found["hi"], 0.0, error)
        return np.where(found["maybe_nan"] & (found["lo"] <= found["hi"]), np.nan, error)

    def _widen(self, X: Matrix) -> tuple[Floats, Bools]:
        """The rows with all the further columns, and whether the errors among those are known."""
        rows = self._derive(X)
        errors = self._errors(rows, self._fixed)
        is_known = np.isfinite(errors)
        widened_rows = np.hstack([rows, rows[:, self._fixed], np.where(is_known, errors, 0.0)])
        return widened_rows, np.all(is_known, axis=1)

    def _restated(self, threat: Threat, substitute: Callable[[Form, Ints], Form]) -> Problem:
        """The problem over all the columns. `substitute` gives the form for an inner one and its inputs."""

        def plain(form: Form) -> Form:
            if isinstance(form, Preprocessed):
                return substitute(form.inner, self._inputs[id(form)])
            return form.remap(np.arange(self._width), self._total)

        fill = self._lowered.fill
        if fill is not None:
            fill = np.pad(fill, (0, self._total - self._width), constant_values=np.nan)
        return replace(
            self._problem,
            threat=threat,
            score=lambda X: self._problem.score(X[:, : self._width]),
            lowered=Lowered(map_forms(plain, self._lowered.form), self._lowered.link, fill),
        )

    def _reading_values(self, inputs: Ints) -> Substitution:
        """Each input as its own column, or a fixed one as its value and its error."""
        source, error_source = np.arange(self._total), np.full(self._total, -1)
        source[self._fixed], error_source[self._fixed] = self._value, self._error
        zeros = np.zeros(len(inputs))
        return Substitution(self._total, source[inputs], zeros + 1, zeros, error_source[inputs], zeros)

    @cached_property
    def _numbers(self) -> Search:
        formulas = dict(self._formulas)
        for column, value, error in zip(self._fixed.tolist(), self._value, self._error, strict=True):
            cell, bound = (Expression("column", column=int(each)) for each in (value, error))
            formulas[column] = rounded(cell, bound)

        def substitute(form: Form, inputs: Ints) -> Form:
            if isinstance(form, _TREES):
                return form.remap(inputs, self._total)
            return self._reading_values(inputs).into(form)

        threat = widened(self._problem.threat, formulas, frozen=2 * len(self._fixed))
        return self._on_numbers(self._restated(threat, substitute))

    def _flip_search(self, on_flips: Planner) -> Search | None:
        """The search of flips, if every derived input that moves is a function of one column, in a sum."""
        sources = [{column} for column in range(self._width)]
        for formula in self._formulas.values():
            sources.append(set().union(*(sources[column] for column in formula.columns())))
        moves = self._threat.movable
        moves[: self._width] = False
        moving = np.unique(np.concatenate([inputs[moves[inputs]] for inputs in self._inputs.values()]))
        in_trees = any(
            moves[self._inputs[id(form)]].any() for form in self._leaves if isinstance(form.inner, _TREES)
        )
        if in_trees or any(len(sources[column]) > 1 for column in moving):
            return None
        ends = self._derive(np.outer([0.0, 1.0], np.ones(self._width)))
        error = np.zeros(len(moves))
        error[moving] = self._errors(ends, moving).max(axis=0)
        if not np.isfinite(ends[:, moving] + error[moving]).all():
            return None
        source = np.array([min(own, default=-1) for own in sources])

        def substitute(form: Form, inputs: Ints) -> Form:
            values = self._reading_values(inputs)
            if isinstance(form, _TREES):
                return form.remap(values.source, self._total)
            is_affine = moves[inputs]
            at_zero, at_one = np.where(is_affine, ends[:, inputs], [[0.0], [1.0]])
            own_source = np.where(is_affine, source[inputs], values.source)
            affine = replace(
                values, source=own_source, scale=at_one - at_zero, shift=at_zero, error=error[inputs]
            )
            return affine.into(form)

        return on_flips(
            self._restated(widened(self._problem.threat, {}, self._total - self._width), substitute)
        )

    def _is_exact_for_trees(self, rows: Floats) -> Bools:
        """Whether the fixed columns that trees read have no error, which a search of flips cannot carry."""
        read = [self._inputs[id(form)] for form in self._leaves if isinstance(form.inner, _TREES)]
        return ~np.any(rows[:, self._error[np.isin(self._fixed, np.concatenate([[], *read]))]], axis=1)


def shared_out(X: Matrix, shares: list[tuple[Ints | Bools, Callable[[Matrix], Findings]]]) -> Findings:
    """The findings of several searches, each of its own share of the rows."""
    lower = np.zeros(X.shape[0])
    found = [Proposals.none()]
    for share, search in shares:
        if len(index := np.arange(len(lower))[share]):
            findings = search(X[index])
            lower[index] = findings.lower
            found.append(findings.proposals_for(index))
    return Findings(lower, Proposals.joined(*found))


def are_bits(X: Matrix, columns: Bools) -> Bools:
    """Whether each row has only 0 and 1 in these columns."""
    cells = to_csr(take_columns(X, np.flatnonzero(columns)))
    others = sparse.csr_array(
        ((cells.data != 0) & (cells.data != 1), cells.indices, cells.indptr), cells.shape
    )
    return others.sum(axis=1) == 0
