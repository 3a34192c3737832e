"""Redan's own models: a converted model with its column names and threshold, and its `.redan` file."""

import hashlib
import math
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy import sparse

from redan.core import container, limits, signing
from redan.core.arrays import Bools, Floats, Ints, Matrix
from redan.core.errors import InputError
from redan.core.integrity import Watch
from redan.core.output_kinds import MODEL
from redan.core.outputs import Output, write_output
from redan.core.threads import thread_count
from redan.data.memory import Container, frame_matrix, inputs_from, is_frame_of
from redan.data.table import Table
from redan.models.detector import Detector, Options, PublicInterface
from redan.models.forms import Forest, Lowered, Pool, storage
from redan.models.forms.pool import Session
from redan.models.missing import InfiniteAsMissing, infinite_as_missing, recast, with_zeek_fill
from redan.models.training_rows import METADATA_KEY, TrainingRows

if TYPE_CHECKING:
    from sklearn.utils import Tags

Scorer = Callable[[Matrix], Floats]
# The kinds of `.redan` file.
KIND = "model"
SCAN_KIND = "scan-detector"
# Scoring so many rows takes milliseconds, which hides the cost of handing them to a thread.
_ROWS_PER_TASK = 4096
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
    # What opening its file showed, if that was protected. `watch` then checks it as it scores.
    protection: signing.Protection | None = None
    watch: Watch | None = field(default=None, init=False)
    # What it was fitted on, where that is known: a sketch of the rows, and the inputs that held only 0 and 1.
    training_rows: TrainingRows | None = field(default=None, kw_only=True)
    zero_one: Bools | None = field(default=None, kw_only=True)
    # Whether it reads cells as `redan.models.missing` says. A copy of another library's model does not.
    native: bool = field(default=True, kw_only=True)

    def __post_init__(self) -> None:
        kind = InfiniteAsMissing if self.native else Lowered
        object.__setattr__(self, "lowered", recast(self.lowered, kind))
        if self.protection:
            # `Watch` covers only the caches that exist when it is made, so fill them first.
            _ = self._live_session
            self.lowered.score(sparse.csr_array((1, self.n_features_in_)))
            object.__setattr__(self, "watch", Watch(self))

    def __repr__(self) -> str:
        return (
            f"<Model: {self.description}; {self.n_features_in_:,} features, threshold {self.threshold:.6g}>"
        )

    def detector(self, options: Options | None = None) -> Detector:
        """The model as the auditor sees it. No option changes how a saved model is read."""
        notes = self.protection.notes if self.protection else ()
        kind = self.recipe.get("kind")
        return Detector(
            description=self.description,
            score=self._watched(partial(self._on_threads, options.jobs if options else 1)),
            lower=lambda: self.lowered,
            threshold=self.threshold,
            probability=self.probability,
            names=self.names,
            width=self.n_features_in_,
            digest=self.digest,
            notes=(MOVES, *notes) if self._moves else notes,
            session=(lambda seed: self._watched(self._session(seed))) if self._moves else None,
            # A moving target's `predict` is one random draw, which no score can be checked against.
            public=PublicInterface(
                verdicts=None if self._moves else lambda X: self.predict(X) == 1,
                scores=self._scores,
                columns=None,
            ),
            kind=kind if isinstance(kind, str) else None,
            recipe=self.recipe,
            training_rows=self.training_rows,
            native=self.native,
        )

    def fitted_on(self, table: Table, inputs: Ints | None = None) -> Self:
        """The model, knowing its training table. `inputs` are its columns there, by default all."""
        zero_one = table.zero_one if inputs is None else table.zero_one[inputs]
        recipe = self.recipe | {"index_base_open": True} if table.index_base_open else self.recipe
        return replace(self, training_rows=TrainingRows.of(table, inputs), zero_one=zero_one, recipe=recipe)

    @property
    def metadata(self) -> dict[str, str]:
        """What an export to another format records beside the model."""
        return {} if self.training_rows is None else {METADATA_KEY: self.training_rows.to_text()}

    def _on_threads(self, jobs: int | None, X: Container, score: Scorer | None = None) -> Floats:
        """The scores. Only trees share out their rows: a matrix product has its own threads."""
        score = score or self.lowered.score
        starts = range(0, X.shape[0], _ROWS_PER_TASK)
        if len(starts) < 2 or not isinstance(self.lowered.form, Forest):
            return score(X)
        rows = X.iloc if hasattr(X, "iloc") else X
        with ThreadPoolExecutor(thread_count(jobs)) as pool:
            parts = pool.map(score, (rows[start : start + _ROWS_PER_TASK] for start in starts))
            return np.concatenate(list(parts))

    def _watched(self, score: Scorer) -> Scorer:
        return partial(self.watch.scores, score) if self.watch else score

    @property
    def _moves(self) -> bool:
        return isinstance(self.lowered.form, Pool) and self.lowered.form.moves

    def _session(self, seed: int | None) -> Scorer:
        """A fresh instance of a moving target, which answers each row as one query."""
        assert isinstance(self.lowered.form, Pool)
        return partial(_ask, Session(self.lowered.form, self.lowered.fill, seed))

    @cached_property
    def _live_session(self) -> Scorer | None:
        # It has no seed, since draws that an attacker could work out would not move for them.
        return self._session(None) if self._moves else None

    def pack(self) -> bytes:
        """The bytes of its file. They are read back first, so that no file is written that would not open."""
        if self.watch:
            self.watch.check()
        arrays: dict[str, NDArray[Any]] = {}
        meta = {
            "model": storage.encode(recast(self.lowered, Lowered), arrays),
            "names": None if self.names is None else list(self.names),
            "threshold": float(self.threshold),
            "description": self.description,
            "recipe": self.recipe,
            "probability": self.probability,
            "native": self.native,
            "training_rows": None if self.training_rows is None else self.training_rows.to_text(),
            "numeric_inputs": None if self.zero_one is None else np.flatnonzero(~self.zero_one).tolist(),
        }
        contents = container.Contents(KIND, meta, arrays)
        _read(contents, None)
        plain = container.pack(contents)
        return signing.seal(plain, signing.model_key()) if self.protection else plain

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the `.redan` file, or leave what was there."""
        write_output(Output(Path(path), MODEL), self.pack())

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

    def predict(self, X: object) -> Ints:
        """1 for each row that is flagged, otherwise 0. A moving target answers each row as one query."""
        return (self._scores(X, self._live_session) > self.threshold).astype(np.int64)

    def decision_function(self, X: object) -> Floats:
        """The score less the threshold: positive where a row is flagged."""
        return self._scores(X) - self.threshold

    @property
    def predict_proba(self) -> Callable[[object], Floats]:
        """The chances of benign and of malicious. As in scikit-learn, absent where there are none."""
        if not self.probability:
            raise AttributeError("this model gives no probabilities: use decision_function")
        return self._probabilities

    def score(self, X: object, y: ArrayLike) -> float:
        """The share of rows that it labels rightly."""
        return float(np.mean(self.predict(X) == np.ravel(y)))

    def fit(self, X: object, y: object = None) -> NoReturn:
        """Refuse. scikit-learn's tools look for this method even where they never call it."""
        raise InputError("A saved model cannot be fitted again. Build a new one with `redan train`.")

    def __sklearn_is_fitted__(self) -> bool:
        return True

    def __sklearn_tags__(self) -> "Tags":
        from sklearn.utils import ClassifierTags, InputTags, Tags, TargetTags

        return Tags(
            estimator_type="classifier",
            target_tags=TargetTags(required=True),
            classifier_tags=ClassifierTags(multi_class=False),
            input_tags=InputTags(sparse=True, allow_nan=True),
        )

    def _probabilities(self, X: object) -> Floats:
        scores = np.clip(self._scores(X), 0, 1)
        return np.column_stack([1 - scores, scores])

    def _scores(self, X: object, session: Scorer | None = None) -> Floats:
        def score(X: object) -> Floats:
            if not session and is_frame_of(X, self.names):
                # Converted a part at a time, a long frame is never held twice.
                return self._on_threads(None, X, lambda part: self.lowered.score(frame_matrix(part)))
            rows = inputs_from(X, self.names, self.n_features_in_, own_model=self.native)
            return session(rows) if session else self._on_threads(None, rows)

        scores = self._watched(score)(X)
        if np.isnan(scores).any():
            raise InputError(
                f"The model cannot score row {np.isnan(scores).argmax()}: it has a missing or infinite cell. "
                "Fill the cell, or leave the row out."
            )
        return scores


def _ask(session: Session, X: Matrix) -> Floats:
    return session(infinite_as_missing(X))


def open_model(path: str | os.PathLike[str], allow_unsigned: bool = False) -> Model:
    """Read a `.redan` file. Nothing in it is run. `allow_unsigned` is as in `container.unpack`."""
    return model_from(container.unpack(Path(path), allow_unsigned), Path(path))


def model_from(contents: container.Contents, path: Path) -> Model:
    """The model in the unpacked file at `path`."""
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
    """Validate a file's header and arrays. Every refusal is a ValueError."""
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
    # Files of release 0.2.0 have none of the keys that are read with `get`.
    if "native" not in contents.meta:
        lowered = with_zeek_fill(lowered, names)
    return Model(
        lowered=lowered,
        names=None if names is None else tuple(names),
        threshold=threshold,
        description=description,
        recipe=recipe,
        probability=probability,
        digest=digest,
        protection=contents.protection,
        training_rows=_read_training_rows(contents.meta.get("training_rows")),
        zero_one=_read_zero_one(contents.meta.get("numeric_inputs"), width),
        native=contents.meta.get("native") is not False,
    )


def _read_training_rows(text: object) -> TrainingRows | None:
    return None if text is None else TrainingRows.from_text(str(text))


def _read_zero_one(numeric: object, width: int) -> Bools | None:
    if numeric is None:
        return None
    if not isinstance(numeric, list) or not all(type(at) is int and 0 <= at < width for at in numeric):
        raise ValueError("its list of numeric inputs is malformed")
    return ~np.isin(np.arange(width), numeric)
