"""Models that Redan built: a lowered form with its names and threshold, saved as one `.redan` file."""

import hashlib
import math
import os
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path
from typing import Any, NoReturn

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from redan.core import container, limits, signing
from redan.core.arrays import Floats, Ints, Matrix
from redan.core.atomic import replacing
from redan.core.errors import InputError
from redan.core.integrity import Watch
from redan.models.detector import Detector, Options
from redan.models.forms import Lowered, Pool, storage
from redan.models.forms.pool import Session

KIND, SCAN_KIND = "model", "scan-detector"
MOVES = "This model moves: a row's score is the chance that it is flagged. A proof covers every draw."


@dataclass(frozen=True, eq=False, repr=False)
class Model:
    """A fitted detector with scikit-learn's interface. Class 1 is malicious.

    The form is the model: scoring needs no library but NumPy, SciPy and Numba.
    """

    lowered: Lowered
    # The form's columns, or None where the training data had no names.
    names: tuple[str, ...] | None
    # A row is flagged when its score is above this.
    threshold: float
    # For people: "XGBoost, 100 trees".
    description: str
    # How it was built, as JSON: its "kind", and the settings that would build it again.
    recipe: dict[str, Any] = field(default_factory=dict)
    # Whether scores lie in [0, 1].
    probability: bool = True
    # SHA-256 of the file that it was read from.
    digest: str | None = None
    # What opening its file showed, if that was protected. It then checks itself, with `watch`, as it scores.
    protection: signing.Protection | None = None
    watch: Watch | None = field(default=None, init=False)

    def __post_init__(self) -> None:
        if self.protection:
            # What scoring caches must be there to be covered.
            _ = self._live, self.lowered.score(sparse.csr_array((1, self.n_features_in_)))
            object.__setattr__(self, "watch", Watch(self))

    def __repr__(self) -> str:
        return (
            f"<Model: {self.description}; {self.n_features_in_:,} features, threshold {self.threshold:.6g}>"
        )

    def detector(self, options: Options | None = None) -> Detector:
        """The model as the auditor sees it. No option changes how a saved model is read."""
        start, found = self._sessions, self.protection.notes if self.protection else ()
        return Detector(
            description=self.description,
            score=self._watched(self.lowered.score),
            lower=lambda: self.lowered,
            threshold=self.threshold,
            probability=self.probability,
            names=self.names,
            width=self.n_features_in_,
            digest=self.digest,
            notes=(MOVES, *found) if start else found,
            session=(lambda seed: self._watched(start(seed))) if start and self.watch else start,
        )

    def _watched(self, score: Callable[[Matrix], Floats]) -> Callable[[Matrix], Floats]:
        return partial(self.watch.scores, score) if self.watch else score

    @property
    def _sessions(self) -> Callable[[int | None], Session] | None:
        form = self.lowered.form
        return partial(Session, form, self.lowered.fill) if isinstance(form, Pool) and form.moves else None

    @cached_property
    def _live(self) -> Session | None:
        # It has no seed, since draws that an attacker could work out would not move for them.
        return self._sessions(None) if self._sessions else None

    def pack(self) -> bytes:
        """The bytes of its file. They are read back first, so that no file is written that would not open."""
        if self.watch:
            self.watch.check()
        arrays: dict[str, NDArray[Any]] = {}
        meta = {
            "model": storage.encode(self.lowered, arrays),
            "names": None if self.names is None else list(self.names),
            "threshold": float(self.threshold),
            "description": self.description,
            "recipe": self.recipe,
            "probability": self.probability,
        }
        contents = container.Contents(KIND, meta, arrays)
        _read(contents, None)
        plain = container.pack(contents)
        return signing.seal(plain, signing.model_key()) if self.protection else plain

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the `.redan` file, or leave what was there."""
        packed = self.pack()
        with replacing(Path(path)) as (scratch,):
            scratch.write_bytes(packed)

    @property
    def classes_(self) -> Ints:
        return np.array([0, 1])

    @property
    def n_features_in_(self) -> int:
        return self.lowered.form.width

    @property
    def feature_names_in_(self) -> NDArray[np.object_]:
        if self.names is None:
            raise AttributeError("this model was fitted on columns without names")
        return np.array(self.names, object)

    def predict(self, X: Any) -> Ints:
        """1 for each row that is flagged, otherwise 0. A moving target answers each row as one query."""
        return (self._scores(X, self._live) > self.threshold).astype(np.int64)

    def decision_function(self, X: Any) -> Floats:
        """The score less the threshold: positive where a row is flagged."""
        return self._scores(X) - self.threshold

    @property
    def predict_proba(self) -> Callable[[Any], Floats]:
        """The chances of benign and of malicious. As in scikit-learn, absent where there are none."""
        if not self.probability:
            raise AttributeError("this model gives no probabilities: use decision_function")
        return self._probabilities

    def score(self, X: Any, y: Any) -> float:
        """The share of rows that it labels rightly."""
        return float(np.mean(self.predict(X) == np.ravel(y)))

    def fit(self, X: Any, y: Any = None) -> NoReturn:
        """Refuse. scikit-learn's tools look for this method even where they never call it."""
        raise InputError("A saved model cannot be fitted again. Build a new one with `redan train`.")

    def __sklearn_is_fitted__(self) -> bool:
        return True

    def __sklearn_tags__(self) -> Any:
        from sklearn.utils import ClassifierTags, InputTags, Tags, TargetTags

        return Tags(
            estimator_type="classifier",
            target_tags=TargetTags(required=True),
            classifier_tags=ClassifierTags(multi_class=False),
            input_tags=InputTags(sparse=True, allow_nan=True),
        )

    def _probabilities(self, X: Any) -> Floats:
        scores = np.clip(self._scores(X), 0, 1)
        return np.column_stack([1 - scores, scores])

    def _scores(self, X: Any, live: Session | None = None) -> Floats:
        def score(X: Any) -> Floats:
            return (live or self.lowered.score)(self._rows(X))

        scores = self.watch.scores(score, X) if self.watch else score(X)
        if np.isnan(scores).any():
            raise InputError(
                f"The model cannot score row {np.isnan(scores).argmax()}: it has a missing or infinite cell. "
                "Fill the cell, or leave the row out."
            )
        return scores

    def _rows(self, X: Any) -> Matrix:
        from redan.data.memory import inputs_from

        return inputs_from(X, self.names, self.n_features_in_)


def open_model(path: str | os.PathLike[str], allow_unsigned: bool = False) -> Model:
    """Read a `.redan` file. Nothing in it is run. `allow_unsigned` is as in `container.unpack`."""
    return model_from(container.unpack(Path(path), allow_unsigned), Path(path))


def model_from(contents: container.Contents, path: Path) -> Model:
    if contents.kind == SCAN_KIND:
        raise InputError(
            f"{path} is a scan detector, for connection logs. Use `redan watch` or `redan scan audit`."
        )
    if contents.kind != KIND:
        raise InputError(
            f"{path} holds a {str(contents.kind)[:40]!r}, which this release lacks. Upgrade Redan."
        )
    with path.open("rb") as file:
        digest = hashlib.file_digest(file, "sha256").hexdigest()
    try:
        return _read(contents, digest)
    except ValueError as error:
        raise InputError(
            f"{path} is not a valid model: {error}. Train it again, or upgrade Redan if it is newer."
        ) from error


def _read(contents: container.Contents, digest: str | None) -> Model:
    match contents.meta:
        case {
            "model": node,
            "names": list() | None as names,
            "threshold": float(threshold),
            "description": str(description),
            "recipe": dict(recipe),
            "probability": bool(probability),
        } if math.isfinite(threshold):
            lowered = storage.decode(node, contents.arrays)
        case _:
            raise ValueError("its header is incomplete")
    width = lowered.form.width
    if width > limits.COLUMNS.most:
        raise ValueError(f"it reads more than {limits.COLUMNS.most:,} columns")
    if names is not None and not (len(names) == len({n for n in names if isinstance(n, str)}) == width):
        raise ValueError("it does not have one name for each column")
    columns = None if names is None else tuple(names)
    return Model(lowered, columns, threshold, description, recipe, probability, digest, contents.protection)
