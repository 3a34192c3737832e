"""What the rest of Redan knows of a model, whichever library it came from."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np

from redan.core.arrays import Floats, Matrix
from redan.models.forms import Lowered


class NotLowerable(Exception):
    """The model has no faithful lowered form. The message says why, for the user."""


@dataclass(frozen=True)
class Options:
    """What the user said, and what the data shows, about how to read a model."""

    # Class labels as text, from --malicious and --benign. A model's own plain labels need neither.
    malicious: tuple[str, ...] = ()
    benign: tuple[str, ...] = ()
    # Whether XGBoost sees a zero as missing or as a value. None infers it from the splits.
    zeros: Literal["missing", "value"] | None = None
    trust_pickle: bool = False
    # Whether the user names a threshold, so that the score need not be the one that `predict` follows.
    given_threshold: bool = False
    # Whether a release gate rests on the result, so that a convention in doubt is refused and not guessed.
    gated: bool = False
    # The type in which the model is handed its rows: float32 only where the user's data is.
    dtype: Any = np.float64
    # What the user's data came in, which is what a plain function is handed.
    container: Literal["array", "sparse", "pandas", "polars"] = "array"
    # The data's feature names and text columns (see `Table`), for models that take raw frames.
    names: tuple[str, ...] = ()
    categories: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    # The features that have missing cells in the data.
    gaps: frozenset[str] = frozenset()
    # Threads that the model's library may use.
    jobs: int = 1
    # Whether it is opened in order to be signed, and so need not be signed yet though a model key is set.
    signing: bool = False


@dataclass(frozen=True)
class Detector:
    """A model seen as scores over rows. A row is flagged when `score > threshold`."""

    # For people: "XGBoost, 100 trees".
    description: str
    # The model's own library at work, on dense or sparse rows of any numeric type, in the model's
    # column order. It alters neither rows nor model, and gives NaN for a row that it cannot score.
    score: Callable[[Matrix], Floats]
    # The same function as plain arrays; raises NotLowerable.
    lower: Callable[[], Lowered]
    # The threshold that the model's own `predict` uses, or None where it has none.
    threshold: float | None
    # Whether scores are probabilities. It decides the threshold assumed: 0.5 if so, otherwise 0.
    probability: bool = True
    # The model's columns, where it knows them. A text column stands as its `indicator` features.
    names: tuple[str, ...] | None = None
    width: int | None = None
    # Sentences for the user: the conventions inferred or assumed.
    notes: tuple[str, ...] = ()
    # SHA-256 of the file that it was read from, and of any weights that the file keeps beside it.
    digest: str | None = None
    # A randomised or stateful target: given a seed, a fresh live instance, whose calls answer rows in order,
    # one draw a row. `score` is then the chance that a row is flagged, and the threshold is 0.5.
    session: Callable[[int], Callable[[Matrix], Floats]] | None = None
    # Whether `score` itself remembers its queries, as a live service may. It is then never probed or asked
    # twice, and a verdict is the one that the attacker received.
    stateful: bool = False
    # The library's own object or document, from which bit faults take the parameters as it holds them.
    source: Any = field(default=None, repr=False, compare=False)
