"""From any model that has a lowered form to a `.redan` file that repairs itself."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from redan.core import container, signing
from redan.core.arrays import Matrix, take_columns
from redan.core.errors import InputError
from redan.core.text import counted
from redan.data import Table, align
from redan.faults.scrub import Scrubbed, scrub
from redan.models.detector import Detector, NotLowerable, Options
from redan.models.forms import DOUBLE, Forest, Step
from redan.models.inputs import open_for, threshold_in_force
from redan.models.load import as_detector
from redan.models.parity import checked
from redan.models.saved import KIND, Model, model_from
from redan.models.verdicts import probes
from redan.training.fit import in_double


@dataclass(frozen=True)
class Protected:
    # The bytes of the protected file, and how many the plain one has.
    file: bytes
    plain_size: int
    description: str
    signed: bool
    scrubbed: Scrubbed | None
    notes: tuple[str, ...]


def protect(
    model: Any,
    table: Table | None = None,
    options: Options = Options(),  # noqa: B008
    *,
    threshold: float | None = None,
    scrubbing: bool = False,
    kept: int | None = None,
) -> Protected:
    """Protect a model file or a fitted object. It is signed if the environment holds a model key.

    A model from another library is converted, and compared with its library on `table`, or else on
    synthetic rows. `scrubbing` needs the table; `kept` is as in `scrub`.
    """
    key, notes = signing.model_key(), list[str]()
    if scrubbing and table is None:
        raise InputError("Scrubbing compares verdicts, so it needs rows. Give a data file after the model.")
    if threshold is not None and not np.isfinite(threshold):
        raise InputError(f"The threshold is {threshold}. Give a finite score.")
    if isinstance(model, str | Path) and _is_redan(path := Path(model)):
        contents = container.unpack(path, allow_unsigned=True)
        notes += _found(contents.protection, key, path)
        if contents.kind != KIND:
            if table is not None or threshold is not None:
                raise InputError(f"{path} does not score a table's rows. Give it no data and no threshold.")
            return _sealed(container.pack(contents), str(contents.meta.get("description")), key, None, notes)
        model = model_from(contents, path)
    if not isinstance(model, Model):
        options = replace(options, allow_unsigned=True, threshold=threshold)
        detector = as_detector(model, options) if table is None else open_for(model, table, options)
        model = _converted(detector, table, threshold, notes)
    elif model.watch:
        model.watch.check()
    model = replace(model, protection=None, threshold=model.threshold if threshold is None else threshold)
    scrubbed = None
    if scrubbing and table is not None:
        scrubbed = scrub(model, _inputs(model.detector(), table), kept)
        model = scrubbed.model
    return _sealed(model.pack(), model.description, key, scrubbed, notes)


def _sealed(
    plain: bytes, name: str, key: bytes | None, scrubbed: Scrubbed | None, notes: list[str]
) -> Protected:
    return Protected(signing.seal(plain, key), len(plain), name, key is not None, scrubbed, tuple(notes))


def _is_redan(path: Path) -> bool:
    try:
        if not path.is_file():
            return False
        with path.open("rb") as file:
            return container.is_container(file.read(64))
    except OSError:
        # The loader of other formats says what is wrong with the path.
        return False


def _found(protection: signing.Protection | None, key: bytes | None, path: Path) -> list[str]:
    notes = []
    if protection and protection.repaired:
        notes.append(f"{path} has {counted(protection.repaired, 'flipped bit')}. The new file has none.")
    if protection and protection.signed and key is None:
        notes.append(f"{path} is signed. With no key set, that was not checked and the new file is unsigned.")
    return notes


def _inputs(detector: Detector, table: Table) -> Matrix:
    table, source = align(table, detector.names, detector.width)
    return take_columns(table.X, source)


def _converted(detector: Detector, table: Table | None, threshold: float | None, notes: list[str]) -> Model:
    """The model as Redan's own, with what the conversion did to its verdicts added to `notes`."""
    width = len(detector.names) if detector.names else detector.width
    if table is not None:
        X = _inputs(detector, table)
    elif width:
        X = probes(width)
    else:
        raise InputError(f"{detector.description} does not say how many features it reads. Give a data file.")
    scores = detector.score(X)
    if np.isnan(scores).all():
        raise InputError(f"{detector.description} can score none of the rows. Give data that it can.")
    try:
        exact = checked(detector, X, scores, np.ones(X.shape[1], bool))
    except NotLowerable as reason:
        raise InputError(
            f"Cannot protect {detector.description}: {reason}. Redan protects only what it can store as "
            "plain arrays: keep a checksum of this file instead."
        ) from None
    cut, origin = threshold_in_force(detector, threshold)
    lowered, own = in_double(exact), cut
    averages = all(step == Step("affine") for step in exact.link.steps)
    if isinstance(exact.form, Forest) and exact.form.precision == DOUBLE and averages:
        # A tied vote is not flagged, but its shares may add up to a rounding above the threshold.
        own += float(exact.form.slack(X[:1])[0])
    changed = int((((lowered.score(X) > own) != (scores > cut)) & ~np.isnan(scores)).sum())
    rows = counted(len(scores), "synthetic row" if table is None else "row")
    assumed = " (assumed: the model has none)" if origin == "assumed" else ""
    notes.append(
        f"Converted with the threshold {cut:.6g}{assumed}. Verdicts changed on {changed:,} of {rows}."
    )
    notes += detector.notes
    return Model(lowered, detector.names, own, detector.description, {}, detector.probability, native=False)
