"""The guard's Python interface: any model that the user holds, and rows in any container."""

import threading
from collections.abc import Callable, Mapping
from dataclasses import replace

import numpy as np
from scipy import sparse

from redan.core.arrays import Ints, Matrix, take_columns
from redan.core.errors import InputError
from redan.data import Table, align, table_from
from redan.data.memory import inputs_from
from redan.data.table import indicator
from redan.models import unset
from redan.models.detector import Detector, Options
from redan.models.inputs import open_alone
from redan.stateful.guard import Answer, Guard
from redan.stateful.settings import GuardSettings

# The most copies of the model that are kept open, one for each type of input.
_MAX_OPEN = 16
# The most text values of earlier batches with which the model is opened again.
_MAX_KEPT_VALUES = 1000

# The values of each text column.
TextValues = Mapping[str, tuple[str, ...]]


class Guarded:
    """What `redan.guard` returns.

    How a model is called depends on its input: the container, the types of the columns, and for some
    libraries the text values. So it is opened once for each type of input that comes. Were it opened only for
    the first, one client's batch could change the verdicts of another's.
    `options_for` gives the options with which to open it for a batch.
    """

    def __init__(
        self,
        model: object,
        options_for: Callable[[object], Options],
        settings: GuardSettings,
        secret: bytes | None,
    ) -> None:
        self._model = model
        self._options_for = options_for
        self._settings = settings
        self._secret = secret
        # Made for the first rows, since only they show the columns of some models.
        self._guard: Guard | None = None
        # The model as opened for each type of input, and the text values that it was opened with.
        self._opened: dict[object, tuple[Detector, TextValues]] = {}
        self._starting = threading.Lock()

    def predict(self, X: object, client: str = "") -> Ints:
        """1 for each row of `X` that is flagged, otherwise 0. Each row is one query by `client`."""
        return self.answer(X, client).flagged.astype(np.int64)

    def answer(self, X: object, client: str = "") -> Answer:
        """The verdicts on the rows `X` of `client`, with alerts for your log."""
        rows = _as_rows(X)
        guard = self._started(X, rows)
        scores = None
        with guard.model_lock:
            inputs = _inputs(rows, guard.model)
            # Redan's own models read every type of input alike.
            if not guard.model.native and not guard.pool:
                detector = self._opened_for(X, rows, guard.model)
                scores = detector.score(inputs if detector is guard.model else _inputs(rows, detector))
        return guard.answer(inputs, str(client), scores)

    def preload(self, X: object) -> None:
        """Remember the rows `X` as known bad, for good."""
        rows = _as_rows(X)
        guard = self._started(X, rows)
        with guard.model_lock:
            inputs = _inputs(rows, guard.model)
        guard.preload(inputs)

    def fork(self, table: Table, audit_options: Options) -> Guard:
        """A copy for an audit of `table` to question, which leaves no trace in this guard."""
        if self._guard:
            return self._guard.copy()
        options = self._options_for(table).with_data(container=audit_options.data.container)
        return Guard(open_alone(self._model, options, table), options.threshold, self._settings, self._secret)

    def _started(self, X: object, rows: Table | Matrix) -> Guard:
        with self._starting:
            if self._guard is None:
                table = _as_table(rows)
                options = self._options_for(X)
                detector = _with_columns(open_alone(self._model, options, table), table)
                self._opened[_input_type(X, rows)] = detector, table.categories
                self._guard = Guard(detector, options.threshold, self._settings, self._secret)
            return self._guard

    def _opened_for(self, X: object, rows: Table | Matrix, first: Detector) -> Detector:
        """The model as it is to be called for the batch `X`. `first` is as it was opened for the first."""
        input_type = _input_type(X, rows)
        detector, kept_values = self._opened.get(input_type, (None, {}))
        if detector is not None and not _has_new_values(rows, detector):
            return detector
        # The columns are put in the first batch's order, which a model without names relies on.
        table, _ = _align_to_model(_as_table(rows), first)
        values = dict(table.categories)
        if sum(map(len, kept_values.values())) < _MAX_KEPT_VALUES:
            values = {name: tuple(sorted({*own, *kept_values.get(name, ())})) for name, own in values.items()}
        detector = open_alone(self._model, self._options_for(X), replace(table, categories=values))
        if detector.digest != first.digest:
            raise InputError(f"{self._model} has changed since the guard was made. Make a new guard.")
        if detector.names is None and detector.width is not None:
            detector = replace(detector, names=first.names)
        else:
            detector = _with_columns(detector, table)
        if input_type not in self._opened and len(self._opened) == _MAX_OPEN:
            del self._opened[next(iter(self._opened))]
        self._opened[input_type] = detector, values
        return detector


def _with_columns(detector: Detector, table: Table) -> Detector:
    """The detector, with the table's names if it has none. A row then means the same in any column order."""
    aligned, source = _align_to_model(table, detector)
    names = tuple(aligned.names[column] for column in source) if aligned.named else None
    return replace(detector, names=detector.names or names, width=len(source))


def _as_rows(X: object) -> Table | Matrix:
    """A numeric matrix as it is, since making a table of one row costs more than scoring it."""
    if (type(X) is np.ndarray or isinstance(X, sparse.sparray | sparse.spmatrix)) and X.dtype.kind in "biuf":
        return X
    return _as_table(X)


def _as_table(X: object) -> Table:
    return X if isinstance(X, Table) else table_from(X)


def _inputs(rows: Table | Matrix, detector: Detector) -> Matrix:
    """The rows in the order of the model's inputs. This may call the model."""
    if not isinstance(rows, Table):
        return inputs_from(rows, detector.names, detector.width)
    table, source = _align_to_model(unset.table_for(detector, rows, Options()), detector)
    return take_columns(table.X, source)


def _align_to_model(table: Table, detector: Detector) -> tuple[Table, Ints]:
    return align(table, detector.names, detector.width, own_model=detector.native)


def _input_type(X: object, rows: Table | Matrix) -> tuple[object, ...]:
    """All that the way to call a model depends on, apart from text values."""
    if isinstance(rows, Table):
        return type(X), rows.dtype, frozenset(rows.dtypes.items())
    return type(X), rows.dtype


def _has_new_values(rows: Table | Matrix, detector: Detector) -> bool:
    """Whether a text column that the detector reads has a value for which it has no indicator."""
    if not isinstance(rows, Table) or not rows.categories:
        return False
    names = set(detector.names or ())
    read = {name.partition("=")[0] for name in names} & rows.categories.keys()
    return any(indicator(column, value) not in names for column in read for value in rows.categories[column])
