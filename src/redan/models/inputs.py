"""Opening a model for a table: the one way in for every command."""

import threading
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from scipy import sparse

from redan.core.arrays import Floats, Ints, Matrix, take_columns
from redan.data import Table, align
from redan.data.formats import svmlight
from redan.models.detector import Detector, Options
from redan.models.forms import Lowered
from redan.models.load import as_detector
from redan.models.remote import Remote
from redan.rules.resolve import with_actions
from redan.rules.schema import Rules


@dataclass(frozen=True)
class AlignedModel:
    """A detector that reads this table's columns, in this table's order."""

    detector: Detector
    table: Table
    # How the model was opened, and the place in the table of each of its inputs.
    options: Options
    source: Ints

    @property
    def threshold(self) -> float:
        """The threshold in force: the user's, or else the model's own."""
        return threshold_in_force(self.detector, self.options.threshold)[0]


def open_inputs(model: Any, table: Table, options: Options) -> AlignedModel:
    """Open `model` for `table`, and match their columns."""
    return bind(*settle_base(model, table, options), options)


def bind(
    model: Any, table: Table, options: Options, also: Iterable[str] = (), rules: Rules | None = None
) -> AlignedModel:
    """Open `model` for `table`, which keeps the model's columns and `also`, and gains the rules' actions."""
    detector, options = open_for(model, table, options), _options_for(table, options)
    table, source = align(table, detector.names, detector.width, also)
    table = table if rules is None else with_actions(rules, table)
    return AlignedModel(reading_columns(detector, source, table.names), table, options, source)


def reading_columns(detector: Detector, source: Ints, names: tuple[str, ...]) -> Detector:
    """The detector over the columns `names`, of which it reads those at `source`."""
    width, lock = len(names), threading.Lock()
    same = np.array_equal(source, np.arange(width))

    def score(X: Matrix) -> Floats:
        if not X.shape[0]:
            return np.empty(0)
        X = X if same else take_columns(X, source)
        # The user's model need not be safe to call from two threads.
        with lock:
            return detector.score(X)

    def lower() -> Lowered:
        return detector.lower() if same else detector.lower().remap(source, width)

    changes: dict[str, Any] = {"score": score, "lower": lower, "names": names, "width": width}
    if start := detector.session:

        def session(seed: int) -> Callable[[Matrix], Floats]:
            live = start(seed)
            return lambda X: live(X if same else take_columns(X, source))

        changes["session"] = session
    return replace(detector, **changes)


def open_for(model: Any, table: Table, options: Options) -> Detector:
    """The detector, read with what the table shows about its input."""
    return as_detector(model, _options_for(table, options))


def settle_base(model: Any, table: Table, options: Options) -> tuple[Any, Table]:
    """Let the model decide an svmlight file's index base where the file leaves it open."""
    if isinstance(model, Remote) or not svmlight.base_is_guessed(table):
        return model, table
    detector = open_for(model, table, options)
    width = detector.width if detector.names is None else len(detector.names)
    return detector, table if width is None else svmlight.based_for(table, width, detector.score)


def _options_for(table: Table, options: Options) -> Options:
    options = options.with_data(
        dtype=table.dtype if options.precision is None else np.dtype(options.precision).type,
        names=table.names,
        categories=table.categories,
        gaps=table.gaps,
        dtypes=table.dtypes,
        parsed=table.parsed,
    )
    if options.data.container == "array" and sparse.issparse(table.X) and table.open_ended:
        options = options.with_data(container="sparse")
    return options


def threshold_in_force(detector: Detector, given: float | None = None) -> tuple[float, str]:
    """The threshold in force, and where it comes from: "given", "model" or "assumed"."""
    if given is not None:
        return float(given), "given"
    if detector.threshold is not None:
        return float(detector.threshold), "model"
    return 0.5 if detector.probability else 0.0, "assumed"
