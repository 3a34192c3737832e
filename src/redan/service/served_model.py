"""The model of a service, opened with its guard and its reader of rows. One thread at a time uses it."""

import secrets
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np

from redan.core import container
from redan.core.arrays import Bools, Matrix, take_columns, to_csr, to_dense
from redan.core.errors import InputError, IntegrityError
from redan.core.integrity import Watch
from redan.core.text import escape_controls, plural
from redan.data import Table, align, read_table
from redan.data.cells import SPARSE_FROM_COLUMNS
from redan.data.flows import zeek
from redan.data.table import default_names
from redan.models import unset
from redan.models.detector import Detector, Options
from redan.models.inputs import AlignedModel, open_alone, open_inputs, reading_columns, threshold_in_force
from redan.models.load import as_detector
from redan.models.saved import open_model
from redan.models.verdicts import probes
from redan.service.fast_path import FAST_FORMS, verified_form, with_fast_path
from redan.service.feature_kinds import kinds_from_model, kinds_from_table, text_columns
from redan.service.flow_records import flow_format
from redan.service.rows import RowReader, SparseRow
from redan.service.settings import ServiceSettings
from redan.stateful import Answer, Guard, GuardSettings

# The rows of --data on which the model is tested.
_TEST_ROWS = 64
_GUARD_MODES = {
    None: "The guard is off.",
    "none": "The guard raises alerts in the log, and changes no verdict. To have it block, give --block.",
    "known": "The guard raises alerts in the log, and blocks only exact copies of known-bad rows.",
    "client": "The guard blocks rows near a known-bad row, or near a flagged row of the same client.",
    "all": "The guard blocks rows near a known-bad row, or near a flagged row of any client.",
}


@dataclass(frozen=True, kw_only=True)
class ModelSummary:
    """What is being served. These are the fields of the log's `started` event."""

    model: str
    digest: str | None
    features: int
    # The features that take only 0 and 1, and those that take any number although they might be 0/1.
    binary_features: int
    unchecked_features: int
    threshold: float
    threshold_from: str
    # The guard's counters and its mode, if it is on.
    guard: dict[str, int] | None
    block: str | None
    api_keys: int
    notes: tuple[str, ...]

    def announcement(self, url: str) -> str:
        """What `redan serve` prints once it answers at `url`."""
        assumed = " (assumed: the model has none)" if self.threshold_from == "assumed" else ""
        lines = [
            f"Serving {self.model} at {url}/v1/predict; see {url}/docs.",
            f"It reads {plural(self.features, 'feature')} and flags scores above "
            f"{self.threshold:.6g}{assumed}.",
        ]
        if self.binary_features:
            lines.append(f"It accepts only 0 and 1 for {plural(self.binary_features, 'feature')}.")
        if self.unchecked_features:
            lines.append(
                "The model does not show which features are 0/1, so a client can send 1000 for one. "
                "To refuse that, give --data."
            )
        lines.append(_GUARD_MODES[self.block])
        if self.guard and self.guard["preloaded"]:
            lines.append(f"It knows {plural(self.guard['preloaded'], 'known-bad row')}.")
        if self.api_keys:
            lines.append(f"It accepts {plural(self.api_keys, 'API key')}.")
        else:
            lines.append("It needs no key, and answers only this machine.")
        return "\n".join(map(escape_controls, [*lines, *self.notes]))


class ServedModel:
    """Opens what `settings` name. `secret` is the guard's, and `digest` one that the file must still have."""

    def __init__(self, settings: ServiceSettings, secret: bytes, digest: str | None = None) -> None:
        self._settings = settings
        sample = read_table([settings.data], settings.labels, need_labels=False) if settings.data else None
        options = _with_precision(settings.options, sample)
        own = open_model(settings.model) if container.is_container_file(settings.model) else None
        library = open_alone(own or settings.model, options, sample)
        if digest not in (None, library.digest):
            raise InputError(f"{settings.model} has changed since the service started. Restart the service.")
        self.threshold, self._threshold_origin = threshold_in_force(library, options.threshold)
        self._single_precision = options.precision == "float32"

        aligned = None if sample is None else open_inputs(library, sample, options)
        inputs, test_rows = _inputs_and_test_rows(library, aligned, settings)
        converted = own.lowered if own else verified_form(library, test_rows)
        self.detector = library
        self._watch = Watch(own.lowered) if own else None
        # A library has its own view of a text column with two indicators set.
        if not own and converted and isinstance(converted.form, FAST_FORMS) and not text_columns(inputs):
            self.detector = with_fast_path(library, converted, self.threshold)
            self._watch = Watch(converted)
        scorers = [library] if self.detector is library else [library, self.detector]
        self._known_answers = [(scorer.score, test_rows, scorer.score(test_rows)) for scorer in scorers]

        if aligned is None:
            names = inputs
            kinds = kinds_from_model(inputs, converted, own)
        else:
            # Rows then come in the columns of --data, which may be more than the model reads.
            names = aligned.table.names
            kinds = kinds_from_table(aligned.table, _unlisted_text_columns(settings, library, aligned.table))
            self.detector = reading_columns(self.detector, aligned.source, names)
            test_rows = _spread_rows(aligned.table)
        self.reader = RowReader(
            names,
            kinds,
            max_rows=settings.rows_per_request,
            own_model=own is not None,
            unset_is_zero=_unset_is_zero(
                self.detector, names, test_rows, aligned.options if aligned else options
            ),
        )

        # A pool without a guard draws afresh for each query.
        self._score = (
            self.detector.session(secrets.randbits(64)) if self.detector.session else self.detector.score
        )
        self.guard = None
        if settings.guard:
            _warm_up_guard(self.detector, self.threshold, test_rows)
            self.guard = Guard(self.detector, self.threshold, settings.guard, secret)
            if settings.known_bad:
                self.guard.preload(self._rounded(_known_bad_rows(settings, self.detector, names)))

    def answer(self, rows: Sequence[SparseRow], client: str) -> Answer:
        """The verdicts on the `rows` that `client` sent."""
        X = self._rounded(self.reader.matrix(rows))
        if self.guard:
            answer = self.guard.answer(X, client)
        else:
            scores = self._score(X)
            answer = Answer(flagged=~(scores <= self.threshold), alerts=[], unscored=np.isnan(scores))
        if self.reader.likely_binary_columns:
            doubtful = self._passing_by_odd_numbers(rows, answer.flagged)
            answer.flagged[doubtful] = True
            answer.unscored[doubtful] = True
        return answer

    def scored_answer(self, rows: Sequence[SparseRow]) -> tuple[Answer, list[float]]:
        """The model's own verdicts and scores, for the operator. The guard neither sees nor changes them."""
        scores = self.detector.score(self._rounded(self.reader.matrix(rows)))
        return Answer(flagged=scores > self.threshold, alerts=[], unscored=np.isnan(scores)), scores.tolist()

    def check(self) -> int:
        """Repair flipped bits and return their number. Raises IntegrityError for any other damage."""
        repaired = self._watch.check() if self._watch else 0
        # A library keeps its parameters out of reach, so it is checked by its answers.
        for score, X, expected in self._known_answers:
            if not np.allclose(score(X), expected, rtol=1e-5, atol=1e-7, equal_nan=True):
                raise IntegrityError("The model does not score its test rows as it did. Check the model.")
        return repaired

    def summary(self) -> ModelSummary:
        return ModelSummary(
            model=self.detector.description,
            digest=self.detector.digest,
            features=len(self.reader.names),
            binary_features=len(self.reader.binary_columns),
            unchecked_features=len(self.reader.unchecked_columns),
            threshold=self.threshold,
            threshold_from=self._threshold_origin,
            guard=self.guard.counters() if self.guard else None,
            block=self.guard.settings.block if self.guard else None,
            api_keys=len(self._settings.keys.clients),
            notes=self.detector.notes,
        )

    def _passing_by_odd_numbers(self, rows: Sequence[SparseRow], flagged: Bools) -> list[int]:
        """The rows that pass, but would not with 0 or 1 in each feature that is likely to be 0/1."""
        passed = np.flatnonzero(~flagged).tolist()
        odd = {place: row for place in passed if (row := self.reader.as_binary(rows[place]))}
        if not odd:
            return []
        scores = self.detector.score(self._rounded(self.reader.matrix(list(odd.values()))))
        return [place for place, score in zip(odd, scores, strict=True) if not score <= self.threshold]

    def _rounded(self, X: Matrix) -> Matrix:
        if not self._single_precision:
            return X
        with np.errstate(over="ignore"):
            return X.astype(np.float32).astype(np.float64)


def _with_precision(options: Options, sample: Table | None) -> Options:
    """Settle the precision: float64, unless the user or a typed --data file says float32."""
    single = sample is not None and not sample.parsed and sample.dtype == np.float32
    precision = options.precision or ("float32" if single else "float64")
    return replace(options, precision=precision).with_data(dtype=np.dtype(precision).type)


def _inputs_and_test_rows(
    detector: Detector, aligned: AlignedModel[Table] | None, settings: ServiceSettings
) -> tuple[tuple[str, ...], Matrix]:
    """The names of the model's inputs, and rows of them: from --data if there is any, otherwise random."""
    if aligned is not None:
        names = tuple(aligned.table.names[column] for column in aligned.source)
        return names, take_columns(_spread_rows(aligned.table), aligned.source)
    names = detector.names or default_names(detector.width or 0)
    if not names:
        raise InputError(f"{settings.model} does not say how many features it reads. Give --data.")
    return names, _as_served(probes(len(names)))


def _as_served(X: Matrix) -> Matrix:
    """`X` in the container of `RowReader.matrix`."""
    return to_dense(X) if X.shape[1] < SPARSE_FROM_COLUMNS else to_csr(X)


def _spread_rows(table: Table) -> Matrix:
    return _as_served(table.X[np.unique(np.linspace(0, len(table) - 1, _TEST_ROWS).astype(int))])


def _unset_is_zero(detector: Detector, names: tuple[str, ...], test_rows: Matrix, options: Options) -> bool:
    """Whether a flow record's unset fields are 0. Refuses a model that leaves it in doubt."""
    columns = [column for column, name in enumerate(names) if name in zeek.UNSET_IS_ZERO]
    if detector.native:
        return bool(columns)
    if options.unset is not None or flow_format({name.partition("=")[0] for name in names}).meter != "zeek":
        return options.unset == "zero"
    rows = np.array([to_dense(test_rows)] * 2)
    rows[0][:, columns], rows[1][:, columns] = np.nan, 0
    as_missing, as_zero = map(detector.score, rows)
    needs_zeros = bool(np.isnan(as_missing).all())
    if not needs_zeros and not np.array_equal(as_missing, as_zero, equal_nan=True):
        raise InputError(
            "The model tells an unset cell of a Zeek record from 0. Give --unset missing or --unset zero, "
            "as it was trained."
        )
    return needs_zeros


def _warm_up_guard(detector: Detector, threshold: float, X: Matrix) -> None:
    """Make a throw-away guard load every compiled search, so that no client waits for one."""
    guard = Guard(detector, threshold, GuardSettings(reach=4))
    guard.preload(X[::2])
    guard.answer(X)


def _unlisted_text_columns(settings: ServiceSettings, detector: Detector, table: Table) -> frozenset[str]:
    """The text columns whose values come from --data. The model may know others, which go unread."""
    columns = frozenset(table.categories.keys() & text_columns(detector.names or ()).keys())
    if columns:
        # A model that cannot be opened without the data lists none.
        with suppress(InputError):
            return columns.difference(text_columns(as_detector(settings.model, settings.options).names or ()))
    return columns


def _known_bad_rows(settings: ServiceSettings, detector: Detector, names: tuple[str, ...]) -> Matrix:
    """The malicious rows of the --known-bad files, or all their rows if they have no labels."""
    table = read_table(list(settings.known_bad), settings.labels, need_labels=False)
    if table.y is not None:
        table = table.take(np.flatnonzero(table.y == 1))
    if not len(table):
        raise InputError(f"{table.source} has no malicious rows. Name their label with --malicious.")
    table = unset.table_for(detector, table, settings.options)
    table, source = align(table, names, len(names), own_model=detector.native)
    return take_columns(table.X, source)
