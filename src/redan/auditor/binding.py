"""Joining a model, a table and rules, so that all three speak of the same columns."""

import threading
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from scipy import sparse

from redan.core.arrays import Floats, Ints, Matrix, take_columns
from redan.core.errors import InputError
from redan.core.spool import Values
from redan.data import Table, align, svmlight
from redan.models.detector import Detector, Options
from redan.models.forms import Lowered
from redan.models.load import as_detector
from redan.models.remote import Remote
from redan.rules.choose import RulesSource, choose
from redan.rules.resolve import mentioned, resolve, with_actions
from redan.rules.schema import Rules
from redan.rules.threat import Threat


@dataclass(frozen=True)
class Bound:
    """A detector that reads this table's columns, in this table's order."""

    detector: Detector
    table: Table
    # How the model was opened, and the place in the table of each of its inputs.
    options: Options
    source: Ints


def bind(
    model: Any, table: Table, options: Options, also: Iterable[str] = (), rules: Rules | None = None
) -> Bound:
    """Open `model` for `table`, which keeps the model's columns and `also`, and gains the rules' actions."""
    detector, options = open_for(model, table, options), _options_for(table, options)
    table, source = align(table, detector.names, detector.width, also)
    table = table if rules is None else with_actions(rules, table)
    return Bound(reading_columns(detector, source, table.names), table, options, source)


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
    options = replace(
        options, dtype=table.dtype, names=table.names, categories=table.categories, gaps=table.gaps
    )
    if options.container == "array" and sparse.issparse(table.X) and table.open_ended:
        options = replace(options, container="sparse")
    return options


def bind_rules(model: Any, table: Table, options: Options, given: RulesSource) -> tuple[Bound, Rules, Threat]:
    """As `bind`, keeping too the columns that only the rules read."""
    detector = open_for(model, table, options)
    bound = bind(detector, table, options)
    # A flow preset works from the whole record, whichever of its columns the model reads.
    rules, source = choose(given, table if table.layout else bound.table)
    if (also := mentioned(rules, table) - set(bound.table.names)) or rules.actions:
        bound = bind(detector, table, options, sorted(also), rules)
    return bound, rules, resolve(rules, bound.table, source)


def threshold_in_force(detector: Detector, given: float | None = None) -> tuple[float, str]:
    """The threshold in force, and where it comes from: "given", "model" or "assumed"."""
    if given is not None:
        return float(given), "given"
    if detector.threshold is not None:
        return float(detector.threshold), "model"
    return 0.5 if detector.probability else 0.0, "assumed"


def refuse_constant(bound: Bound, *scores: Values) -> None:
    """A model that gives one score to everything is being misread, and any proof about it would be empty."""
    table, count = bound.table, sum(part.count for part in scores)
    low, high = min(part.low for part in scores), max(part.high for part in scores)
    if not count:
        raise InputError(
            f"The model can score no row of {table.source}. Fill missing cells as you did for training."
        )
    if bound.detector.stateful:
        return
    both = all(table.counts)
    if low != high or not (both or count >= 100):
        return
    rng = np.random.default_rng(0)
    probes = (rng.random((33, len(table.names))) < np.linspace(0, 1, 33)[:, None]).astype(np.uint8)
    if not both and not table.zero_one.all():
        # Flows of one attack often share a leaf in every tree, and so do rows of zeros and ones.
        probes = probes * np.where(table.zero_one, 1, np.round(10 ** rng.uniform(0, 8, probes.shape)))
    others = bound.detector.score(probes)
    if (others[~np.isnan(others)] == low).all():
        raise InputError(
            f"The model gives every row of {table.source} the same score, {low:.6g}. Check that it was "
            "fitted on these columns, at this scale; for XGBoost, try --zeros missing or --zeros value."
        )
