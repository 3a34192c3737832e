"""The model and its guard, ready to answer. One thread at a time uses an engine."""

import secrets
from contextlib import suppress
from dataclasses import replace

import numpy as np

from redan.api import settle_base
from redan.auditor.binding import bind, open_for, own_threshold
from redan.core.arrays import Matrix, take_columns
from redan.core.errors import InputError
from redan.data import Table, align, read_table
from redan.data.table import numbered
from redan.defenses.guard import Answer, Guard
from redan.models.detector import Detector, Options
from redan.models.load import as_detector
from redan.service.rows import Kinds, Reader, text_columns
from redan.service.scoring import faithful, hastened, kinds_from, probes
from redan.service.settings import Settings

_SAMPLE = 64


class Engine:
    """`digest`, if given, is the one that the model's file must still have."""

    def __init__(self, settings: Settings, secret: bytes, digest: str | None = None) -> None:
        # A service acts on its verdicts, so a convention in doubt is refused and not guessed.
        options = replace(settings.options, given_threshold=settings.threshold is not None, gated=True)
        library, X, kinds = _with_data(settings, options) if settings.data else _alone(settings, options)
        if digest not in (None, library.digest):
            raise InputError(f"{settings.model} has changed since the service started. Restart the service.")
        names = library.names or numbered(X.shape[1])
        lowered = faithful(library, X)
        self.reader = Reader(names, kinds or kinds_from(lowered, names), settings.most_rows)
        given = settings.threshold
        self.threshold, self.origin = own_threshold(library) if given is None else (given, "given")
        self.detector = library
        # A saved model is its own form. A library has its own view of a text column with two values set.
        if lowered and getattr(library.score, "__self__", None) is not lowered and not self.reader.texts:
            self.detector = hastened(library, lowered, self.threshold)
        self._library, self._probes, self._expected = library, X, (library.score(X), self.detector.score(X))
        self.guard = settings.guard and Guard(self.detector, self.threshold, settings.guard, secret)
        self._live = library.session(secrets.randbits(64)) if library.session else None
        if self.guard and settings.known_bad:
            self.guard.preload(_known_bad(settings, names))

    def answer(self, X: Matrix, client: str) -> Answer:
        if self.guard:
            return self.guard.answer(X, client)
        scores = (self._live or self.detector.score)(X)
        return Answer(scores > (0.5 if self._live else self.threshold), [], np.isnan(scores))

    def fault(self) -> str | None:
        """What is wrong with the model in memory, if anything."""
        now = (self._library.score(self._probes), self.detector.score(self._probes))
        if not np.allclose(now, self._expected, rtol=1e-5, atol=1e-7, equal_nan=True):
            return "it scores its test rows differently"
        return None


def _alone(settings: Settings, options: Options) -> tuple[Detector, Matrix, None]:
    detector = as_detector(settings.model, options)
    width = len(detector.names) if detector.names else detector.width
    if not width:
        raise InputError(
            f"{settings.model} does not say how many features it reads. Give --data with some rows."
        )
    return replace(detector, width=width), probes(width), None


def _with_data(settings: Settings, options: Options) -> tuple[Detector, Matrix, Kinds]:
    assert settings.data is not None
    table = read_table([settings.data], settings.labels, need_labels=False)
    model, table = settle_base(settings.model, table, options)
    detector = open_for(model, table, options)
    bound = bind(detector, table, options)
    table = bound.table
    numeric = () if table.open_ended else [table.names[j] for j in np.flatnonzero(~table.zero_one)]
    rows = np.unique(np.linspace(0, len(table) - 1, _SAMPLE).astype(int))
    kinds = Kinds(numeric, closed=_unlisted(settings, options, detector, table))
    return bound.detector, table.X[rows].astype(np.float64), kinds


def _unlisted(settings: Settings, options: Options, detector: Detector, table: Table) -> set[str]:
    """The text columns whose values the model's file does not list. It may know some that the data lacks."""
    columns = table.categories.keys() & text_columns(detector.names or ()).keys()
    with suppress(InputError):
        return columns and columns - text_columns(as_detector(settings.model, options).names or ()).keys()
    return columns


def _known_bad(settings: Settings, names: tuple[str, ...]) -> Matrix:
    """The malicious rows of the files, or all their rows if they have no labels."""
    table = read_table(list(settings.known_bad), settings.labels, need_labels=False)
    if table.y is not None:
        table = table.take(np.flatnonzero(table.y == 1))
    if not len(table):
        raise InputError(f"{table.source} has no malicious rows. Name their label with --malicious.")
    table, source = align(table, names, len(names))
    return take_columns(table.X, source)
