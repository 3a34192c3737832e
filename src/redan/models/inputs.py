"""Opening a model for a table: the one way in for every command.

A model is opened with the user's options and the facts of the table, and its inputs are matched to the
table's columns. Where an option is left in doubt (an `Ambiguity`), the model is opened once for each
plausible value. Each result is a *reading* of the model. An audit covers all the readings. Other commands use
the likeliest one, and are refused if another would give any row a different verdict.
"""

import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import reduce
from typing import Generic, Literal, Self

import numpy as np

from redan.core.arrays import Floats, Ints, Matrix, stored_cells, take_columns
from redan.core.errors import InputError
from redan.data import BaseTable, Table, align
from redan.data.formats import svmlight
from redan.data.positional import in_model_order, with_every_column
from redan.data.table import TableT
from redan.data.tokens import with_tokens
from redan.models import unset
from redan.models.detector import Ambiguity, Detector, Options
from redan.models.forms import Lowered
from redan.models.load import as_detector
from redan.models.remote import Remote
from redan.models.verdicts import check_assumed_threshold
from redan.rules.resolve import with_actions
from redan.rules.schema import Rules

ThresholdOrigin = Literal["given", "model", "assumed", "fpr"]
# Rows and dense cells in one call of the model. A library may round a row differently in another batch, so
# the calls are cut by the table's shape alone, never by how it was read.
SCORED_ROWS = 2**17
SCORED_CELLS = 2**25
# The rows whose scores must bear out a threshold that is assumed.
THRESHOLD_SAMPLE = 2_000


@dataclass(frozen=True)
class AlignedModel(Generic[TableT]):
    """One reading of a model, as a detector over the columns of `table`."""

    detector: Detector
    # The user's table, cut down to the columns that the model or the rules read.
    table: TableT
    # How the model was opened.
    options: Options
    # The column of `table` that each of the model's inputs comes from.
    source: Ints
    # The same reading over the model's own inputs, and the table with all its columns.
    unaligned: Detector
    full_table: TableT
    # The options that are in doubt, and the model's readings under their other values.
    ambiguities: tuple[Ambiguity, ...] = ()
    alternatives: tuple["AlignedModel[TableT]", ...] = ()

    @property
    def threshold(self) -> float:
        """The threshold in force: the user's, or else the model's own."""
        return threshold_in_force(self.detector, self.options.threshold)[0]

    @property
    def threshold_origin(self) -> ThresholdOrigin:
        return threshold_in_force(self.detector, self.options.threshold)[1]

    @property
    def readings(self) -> tuple["AlignedModel[TableT]", ...]:
        """Every plausible reading, this one first."""
        return (self, *self.alternatives)

    def with_columns(self, names: Iterable[str], rules: Rules | None = None) -> Self:
        """The same readings over a table that also has the columns `names`, and the actions of `rules`."""
        table, source = _align(self.full_table, self.unaligned, names)
        if rules is not None:
            table = with_actions(rules, table)
        return self._over(table, source)

    def _over(self, table: TableT, source: Ints) -> Self:
        return replace(
            self,
            detector=_over_table(self.unaligned, table, source, self.options),
            table=table,
            source=source,
            alternatives=tuple(other._over(table, source) for other in self.alternatives),
        )


def open_inputs(
    model: object, table: TableT, options: Options, also: Iterable[str] = ()
) -> AlignedModel[TableT]:
    """Open a model to score the rows of `table`. A doubt that changes any row's verdict is refused.

    `model` is as for `as_detector`. The table keeps the columns `also`, though the model does not read them.
    """
    aligned = open_readings(model, table, options, also)
    require_agreement(aligned, aligned.ambiguities)
    if aligned.detector.threshold is None and options.threshold is None and not options.calibrating:
        sample = aligned.table.first_chunk().X[:THRESHOLD_SAMPLE]
        check_assumed_threshold(aligned.detector, aligned.detector.score(sample))
    return aligned


def open_alone(model: object, options: Options, sample: BaseTable | None = None) -> Detector:
    """Open a model to score rows that are yet to come. Any doubt is refused, since no rows can rule it out.

    `model` is as for `as_detector`. `sample` has rows like those to come, to show their columns and types.
    """
    detector = as_detector(model, options if sample is None else _with_facts(options, sample))
    if detector.ambiguities:
        raise _refusal(detector.ambiguities[0], "which can change its verdicts")
    return detector


def open_readings(
    model: object, table: TableT, options: Options, also: Iterable[str] = ()
) -> AlignedModel[TableT]:
    """As `open_inputs`, for a caller that covers every one of the result's `readings`."""
    detector = as_detector(model, _with_facts(options, table))
    if (split := reduce(with_tokens, detector.tokenizers, table)) is not table:
        return open_readings(model, split, options, also)
    table.require_features()
    detector, table = _with_whole_frame(model, detector, table, options)
    if (ordered := _in_model_order(table, detector)) is not table:
        return open_readings(model, ordered, options, also)
    table = unset.table_for(detector, _with_index_base(table, detector, model), options)
    if detector.native:
        table = _infinite_as_missing(table)
    options = _with_facts(options, table)
    columns, source = _align(table, detector, also)

    def reading(opened: Detector, chosen: Options) -> AlignedModel:
        aligned = _over_table(opened, columns, source, chosen)
        doubts = tuple(doubt for doubt in aligned.ambiguities if getattr(chosen, doubt.option) is None)
        return AlignedModel(aligned, columns, chosen, source, opened, table, doubts)

    def others(likeliest: AlignedModel) -> Iterator[AlignedModel]:
        """One reading for each other combination of the values in doubt."""
        chosen = likeliest.options
        for doubt in likeliest.ambiguities:
            for value in doubt.values[1:]:
                varied = _with_choice(chosen, doubt, value, table)
                other = reading(as_detector(model, varied), varied)
                yield other
                yield from others(other)
            chosen = _with_choice(chosen, doubt, doubt.values[0], table)

    first = reading(detector, options)
    if shown := unset.shown_by_model(first.detector, columns, source):
        return open_readings(model, table, replace(options, unset=shown), also)
    return replace(first, alternatives=tuple(others(first)))


def require_agreement(aligned: AlignedModel, ambiguities: Iterable[Ambiguity]) -> None:
    """Refuse the first of `ambiguities` whose value alone changes the verdict of a row of the table."""
    for doubt in ambiguities:
        rivals = [other for other in aligned.alternatives if _differs_in(aligned, other) == [doubt]]
        for chunk in aligned.table.chunks():
            flagged = aligned.detector.score(chunk.X) > aligned.threshold
            for other in rivals:
                changed = np.flatnonzero(flagged != (other.detector.score(chunk.X) > other.threshold))
                if len(changed):
                    raise _refusal(doubt, f"and the verdict of row {chunk.rows[changed[0]]} depends on it")


def threshold_in_force(detector: Detector, given: float | None = None) -> tuple[float, ThresholdOrigin]:
    """The threshold above which a score is flagged, and where it comes from."""
    if given is not None:
        return float(given), "given"
    if detector.threshold is not None:
        return float(detector.threshold), "model"
    return 0.5 if detector.probability else 0.0, "assumed"


def rows_per_call(table: BaseTable) -> int:
    """How many rows to hand the model at once."""
    if table.is_sparse:
        return SCORED_ROWS // 4
    return min(SCORED_ROWS, max(1024, SCORED_CELLS // len(table.names)))


def reading_columns(detector: Detector, source: Ints, names: tuple[str, ...]) -> Detector:
    """The detector over the columns `names`, of which it reads those at `source`."""
    width = len(names)
    same = np.array_equal(source, np.arange(width))
    # The user's model need not be safe to call from two threads.
    lock = threading.Lock()

    def inputs(X: Matrix) -> Matrix:
        return X if same else take_columns(X, source)

    def score(X: Matrix) -> Floats:
        if not X.shape[0]:
            return np.empty(0)
        cells = inputs(X)
        with lock:
            return detector.score(cells)

    def lower() -> Lowered:
        return detector.lower() if same else detector.lower().remap(source, width)

    def session(seed: int) -> Callable[[Matrix], Floats]:
        assert detector.session is not None
        live = detector.session(seed)
        return lambda X: live(inputs(X))

    return replace(
        detector,
        score=score,
        lower=lower,
        session=None if detector.session is None else session,
        names=names,
        width=width,
    )


def _align(table: TableT, detector: Detector, also: Iterable[str]) -> tuple[TableT, Ints]:
    names, width = detector.names, detector.width
    return align(table, names, width, also, own_model=detector.native, unknown=detector.unknown_values)


def _over_table(detector: Detector, table: BaseTable, source: Ints, options: Options) -> Detector:
    return unset.read_unset(reading_columns(detector, source, table.names), table, source, options)


def _with_facts(options: Options, table: BaseTable) -> Options:
    """The options, with what the table shows about the model's input."""
    lists_features = options.data.container == "array" and table.implicit_zeros and table.is_sparse
    own_columns = set(table.columns) - {table.label}
    strings = {
        name: table.reread(table.columns.index(name)).cells
        for name in table.numeric_strings
        if table.reread is not None and name in table.columns
    }
    return options.with_data(
        dtype=table.dtype if options.precision is None else np.dtype(options.precision).type,
        container="sparse" if lists_features else options.data.container,
        names=table.names,
        categories=table.categories,
        # A placeholder such as "-" among the caller's strings is no missing cell to a model that reads text.
        gaps=table.gaps - {name for name, cells in strings.items() if not cells.has_nulls()},
        dtypes=table.dtypes,
        parsed=table.parsed,
        only_features=not table.index_base_open and (not own_columns or own_columns == set(table.names)),
        identifiers=len(own_columns - {*table.names, *table.categories}),
        originals=table.originals,
        numeric_strings={name: tuple(cells.drop_nulls().unique().sort()) for name, cells in strings.items()},
    )


def _with_whole_frame(
    model: object, detector: Detector, table: TableT, options: Options
) -> tuple[Detector, TableT]:
    """Hand a function the identifiers of the caller's frame too, if they change what it answers.

    A function names no columns, and one that reads them by position would silently get others.
    """
    is_function = detector.names is None and detector.width is None and not detector.stateful
    if not is_function or isinstance(model, Remote) or options.data.container not in ("pandas", "polars"):
        return detector, table
    whole = with_every_column(table)
    if whole is table:
        return detector, table
    opened = as_detector(model, _with_facts(options, whole))
    try:
        scores = opened.score(whole.first_chunk().X)
    except InputError:
        return detector, table
    with suppress(InputError):
        if np.array_equal(scores, detector.score(table.first_chunk().X), equal_nan=True):
            return detector, table
    return opened, whole


def _in_model_order(table: TableT, detector: Detector) -> TableT:
    """Let a model without names settle the order of the features that Redan made. A service is not probed."""
    if detector.names is not None or detector.width is None or detector.stateful:
        return table
    return in_model_order(table, detector.width, detector.probabilities)


def _with_index_base(table: TableT, detector: Detector, model: object) -> TableT:
    """Let the model settle an svmlight file's index base, if it is open. A service is not probed."""
    if table.zero_based and (detector.recipe or {}).get("index_base_open"):
        raise InputError(
            f"The indices of {table.source} start at 0, but the model's training file never used index 0, "
            "and was read from 1. Train it again with --index-base 0."
        )
    width = detector.width if detector.names is None else len(detector.names)
    if width is None or isinstance(model, Remote) or not table.index_base_open:
        return table
    return svmlight.based_for(table, width, detector.probabilities)


def _infinite_as_missing(table: TableT) -> TableT:
    """The table as Redan's own models read it, so that a search sees the cells that they do."""

    def missing(chunk: Table) -> Matrix:
        X = chunk.X.copy()
        stored_cells(X)[np.isinf(stored_cells(X))] = np.nan
        return X

    if table.zero_one.all() or not any(np.isinf(stored_cells(chunk.X)).any() for chunk in table.chunks()):
        return table
    return table.remade(missing)


def _with_choice(options: Options, doubt: Ambiguity, value: str, table: BaseTable) -> Options:
    return _with_facts(replace(options, **{doubt.option: value}), table)  # type: ignore[arg-type]


def _differs_in(likeliest: AlignedModel, other: AlignedModel) -> list[Ambiguity]:
    """The doubts in which `other` takes another value than the likeliest."""
    return [
        doubt
        for doubt in likeliest.ambiguities
        if getattr(other.options, doubt.option) not in (None, doubt.values[0])
    ]


def _refusal(doubt: Ambiguity, consequence: str) -> InputError:
    choices = " or ".join(f"--{doubt.option} {value}" for value in doubt.values)
    return InputError(f"Nothing shows {doubt.question}, {consequence}. Give {choices}, as you deploy it.")
