"""`redan protect`: storing a model with Reed-Solomon parity, and with an HMAC if a key is set."""

import os
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from redan.core import container, ecc, signing
from redan.core.arrays import Matrix, take_columns
from redan.core.errors import InputError
from redan.core.text import plural
from redan.data import Table
from redan.faults.scrub import ScrubResult, scrub
from redan.models.detector import Detector, NotLowerable, Options
from redan.models.forms import DOUBLE, Forest, Step
from redan.models.inputs import open_alone, open_inputs, threshold_in_force
from redan.models.parity import checked_form
from redan.models.saved import KIND, Model, model_from
from redan.models.verdicts import probes
from redan.report.displayable import Displayable
from redan.report.document import Document, TerminalBlock
from redan.training.fit import in_double

_SIGNED = ("Signed. Set the same key where it runs, and any altered or unsigned model is refused.",)
_UNSIGNED = (
    "Not signed: this stops faults, not someone who can write the file and work out its checksums again.",
    f"Against that, set {signing.KEY_FILE} here and where the model runs.",
)


@dataclass(frozen=True, repr=False)
class ProtectedModel(Displayable):
    """What `redan.protect` returns. `file` is the protected file's bytes."""

    file: bytes
    plain_size: int
    description: str
    signed: bool
    notes: tuple[str, ...]
    scrubbed: ScrubResult | None = None

    def document(self) -> Document:
        added = len(self.file) - self.plain_size
        verdict = f"{self.description}: protected for {added:,} more bytes ({added / self.plain_size:.1%})."
        changes = [
            f"Any {ecc.REPAIRS} flipped bits, and usually far more, are repaired. "
            "Past repair, it refuses to answer.",
            *self.notes,
            *(self.scrubbed.paragraphs() if self.scrubbed else ()),
        ]
        signature = _SIGNED if self.signed else _UNSIGNED
        terminal: list[TerminalBlock] = [[verdict, *changes], [*signature]]
        return Document("Protection", verdict, [*changes, *signature], terminal=terminal)


def protect(
    model: object,
    table: Table | None = None,
    options: Options = Options(),  # noqa: B008
    *,
    scrubbing: bool = False,
    keep_bits: int | None = None,
) -> ProtectedModel:
    """Protect a model file or a fitted object. Another library's model is converted to plain arrays first."""
    key = signing.model_key()
    options = replace(options, allow_unsigned=True)
    notes: list[str] = []
    if scrubbing and table is None:
        raise InputError("Scrubbing compares verdicts, so it needs rows. Give a data file after the model.")
    if isinstance(model, str | os.PathLike) and container.is_container_file(path := Path(model)):
        contents = container.unpack(path, allow_unsigned=True)
        notes += _notes_on_file(path, contents.protection, key)
        if contents.kind != KIND:
            if table is not None or options.threshold is not None:
                raise InputError(f"{path} does not score a table's rows. Give it no data and no threshold.")
            return _seal(container.pack(contents), str(contents.meta.get("description")), key, notes)
        model = model_from(contents, path)
    if isinstance(model, Model) and model.watch:
        model.watch.check()

    X = None
    if table is None:
        detector = open_alone(model, options)
    else:
        aligned = open_inputs(model, table, options)
        detector = aligned.unaligned
        X = take_columns(aligned.table.X, aligned.source)
    if not isinstance(model, Model):
        model, comparison = _convert(detector, X, options.threshold)
        notes += [comparison, *detector.notes]
    elif options.threshold is not None:
        model = replace(model, threshold=float(options.threshold))
    model = replace(model, protection=None)
    if not scrubbing:
        return _seal(model.pack(), model.description, key, notes)
    scrubbed = scrub(model, X, keep_bits)
    return replace(_seal(scrubbed.model.pack(), model.description, key, notes), scrubbed=scrubbed)


def _seal(plain: bytes, description: str, key: bytes | None, notes: list[str]) -> ProtectedModel:
    file = signing.seal(plain, key)
    return ProtectedModel(file, len(plain), description, signed=key is not None, notes=tuple(notes))


def _notes_on_file(path: Path, protection: signing.Protection | None, key: bytes | None) -> list[str]:
    notes = []
    if protection and protection.repaired:
        notes.append(f"{path} has {plural(protection.repaired, 'flipped bit')}. The new file has none.")
    if protection and protection.signed and key is None:
        notes.append(f"{path} is signed. With no key set, that was not checked and the new file is unsigned.")
    return notes


def _convert(detector: Detector, X: Matrix | None, given_threshold: float | None) -> tuple[Model, str]:
    """The model as plain arrays, and a sentence on how its verdicts compare with its library's on `X`."""
    description = detector.description
    row_noun = "synthetic row" if X is None else "row"
    if X is None:
        width = len(detector.names) if detector.names else detector.width
        if not width:
            raise InputError(f"{description} does not say how many features it reads. Give a data file.")
        X = probes(width)
    scores = detector.score(X)
    if np.isnan(scores).all():
        raise InputError(f"{description} can score none of the rows. Give data that it can.")
    try:
        exact = checked_form(detector, X, scores, np.ones(X.shape[1], bool))
    except NotLowerable as reason:
        raise InputError(
            f"Cannot protect {description}: {reason}. Redan protects only what it can store as "
            "plain arrays: keep a checksum of this file instead."
        ) from None
    threshold, origin = threshold_in_force(detector, given_threshold)
    stored_threshold = threshold
    is_average = all(step == Step("affine") for step in exact.link.steps)
    if isinstance(exact.form, Forest) and exact.form.precision == DOUBLE and is_average:
        # A tied vote is not flagged, but its shares may add up to a rounding above the threshold.
        stored_threshold += float(exact.form.slack(X[:1])[0])
    lowered = in_double(exact)
    changed = ((lowered.score(X) > stored_threshold) != (scores > threshold)) & ~np.isnan(scores)
    assumed = " (assumed: the model has none)" if origin == "assumed" else ""
    comparison = (
        f"Converted with the threshold {threshold:.6g}{assumed}. "
        f"Verdicts changed on {changed.sum():,} of {plural(len(scores), row_noun)}."
    )
    model = Model(
        lowered, detector.names, stored_threshold, description, probability=detector.probability, native=False
    )
    return model, comparison
