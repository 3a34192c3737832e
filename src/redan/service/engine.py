"""The model and its guard, ready to answer. One thread at a time uses an engine."""

import secrets
from contextlib import suppress
from dataclasses import replace

import numpy as np

from redan.core import container
from redan.core.arrays import Matrix, take_columns, to_csr, to_dense
from redan.core.errors import InputError, IntegrityError
from redan.core.integrity import Watch
from redan.data import Table, align, read_table
from redan.data.cells import WIDE
from redan.data.table import numbered
from redan.models.detector import Detector, Options
from redan.models.forms import Lowered
from redan.models.graphs.reading import probes
from redan.models.inputs import bind, open_for, settle_base, threshold_in_force
from redan.models.load import as_detector
from redan.service.rows import Kinds, Reader, text_columns
from redan.service.scoring import faithful, hastened, kinds_from
from redan.service.settings import ServiceSettings
from redan.stateful import Answer, Guard, GuardSettings

_SAMPLE = 64


class Engine:
    """`digest`, if given, is the one that the model's file must still have."""

    def __init__(self, settings: ServiceSettings, secret: bytes, digest: str | None = None) -> None:
        # A service acts on its verdicts, so a convention in doubt is refused and not guessed.
        options = replace(settings.options, threshold=settings.threshold)
        library, X, table = _open(settings, options)
        if digest not in (None, library.digest):
            raise InputError(f"{settings.model} has changed since the service started. Restart the service.")
        self.threshold, self.origin = threshold_in_force(library, settings.threshold)
        self.detector, lowered = _quickest(library, X, self.threshold, settings)
        scorers = [library] if self.detector is library else [library, self.detector]
        self._tests = [(scorer.score, X, scorer.score(X)) for scorer in scorers]
        self._watch = Watch(lowered) if lowered else None
        if table is None:
            names = library.names or numbered(X.shape[1])
            kinds = kinds_from(lowered, names)
        else:
            bound = bind(self.detector, table, options)
            self.detector, table, names = bound.detector, bound.table, bound.table.names
            numeric = () if table.open_ended else [names[j] for j in np.flatnonzero(~table.zero_one)]
            closed = _unlisted(settings, options, library, table)
            kinds = Kinds(numeric, closed=closed, zero_one=bool(table.zero_one.all()) and not table.layout)
            X = _sample(table)
        self.reader = Reader(names, kinds, settings.most_rows)
        self._live = self.detector.session(secrets.randbits(64)) if self.detector.session else None
        self.guard = _guard(self.detector, self.threshold, settings, secret, X) if settings.guard else None
        if self.guard and settings.known_bad:
            self.guard.preload(_known_bad(settings, names))

    def answer(self, X: Matrix, client: str) -> Answer:
        if self.guard:
            return self.guard.answer(X, client)
        scores = (self._live or self.detector.score)(X)
        return Answer(scores > self.threshold, [], np.isnan(scores))

    def check(self) -> int:
        """The number of flipped bits that were repaired. Raises IntegrityError for any other damage."""
        repaired = self._watch.check() if self._watch else 0
        # A library keeps its parameters out of reach, so it is known by its answers.
        for score, X, expected in self._tests:
            if not np.allclose(score(X), expected, rtol=1e-5, atol=1e-7, equal_nan=True):
                raise IntegrityError("The model does not score its test rows as it did. Check the model.")
        return repaired


def _open(settings: ServiceSettings, options: Options) -> tuple[Detector, Matrix, Table | None]:
    """The model, rows in its column order to test it on, and the user's table."""
    if settings.data is None:
        detector = as_detector(settings.model, options)
        if not (width := len(detector.names) if detector.names else detector.width):
            raise InputError(f"{settings.model} does not say how many features it reads. Give --data.")
        return detector, probes(width) if width < WIDE else to_csr(probes(width)), None
    table = read_table([settings.data], settings.labels, need_labels=False)
    model, table = settle_base(settings.model, table, options)
    detector = open_for(model, table, options)
    aligned, source = align(table, detector.names, detector.width)
    return detector, take_columns(_sample(aligned), source), table


def _sample(table: Table) -> Matrix:
    X = table.X[np.unique(np.linspace(0, len(table) - 1, _SAMPLE).astype(int))]
    return to_dense(X) if X.shape[1] < WIDE else to_csr(X)


def _quickest(
    library: Detector, X: Matrix, threshold: float, settings: ServiceSettings
) -> tuple[Detector, Lowered | None]:
    """The detector to ask, and its form if that is known to be faithful."""
    with settings.model.open("rb") as file:
        if container.is_container(file.read(64)):
            return library, library.lower()
    lowered = faithful(library, X)
    # A library has its own view of a text column with two values set.
    plain = not text_columns(library.names or ())
    return hastened(library, lowered, threshold) if lowered and plain else library, lowered


def _guard(
    detector: Detector, threshold: float, settings: ServiceSettings, secret: bytes, X: Matrix
) -> Guard:
    # A rehearsal loads the compiled searches, so that no client waits for them.
    rehearsal = Guard(detector, threshold, GuardSettings(reach=4))
    rehearsal.preload(X[::2])
    rehearsal.answer(X)
    return Guard(detector, threshold, settings.guard, secret)


def _unlisted(settings: ServiceSettings, options: Options, detector: Detector, table: Table) -> set[str]:
    """The text columns whose values the model's file does not list. It may know some that the data lacks."""
    columns = table.categories.keys() & text_columns(detector.names or ()).keys()
    with suppress(InputError):
        return columns and columns - text_columns(as_detector(settings.model, options).names or ()).keys()
    return columns


def _known_bad(settings: ServiceSettings, names: tuple[str, ...]) -> Matrix:
    """The malicious rows of the files, or all their rows if they have no labels."""
    table = read_table(list(settings.known_bad), settings.labels, need_labels=False)
    if table.y is not None:
        table = table.take(np.flatnonzero(table.y == 1))
    if not len(table):
        raise InputError(f"{table.source} has no malicious rows. Name their label with --malicious.")
    table, source = align(table, names, len(names))
    return take_columns(table.X, source)
