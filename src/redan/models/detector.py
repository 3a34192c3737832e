"""`Detector`, the interface to a model from any library, and the `Options` with which one is opened."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, replace
from math import isfinite
from numbers import Real
from typing import Any, Literal, Self, get_args

import numpy as np

from redan.core.arrays import Bools, Floats, Matrix
from redan.core.errors import InputError
from redan.data.tokens import Tokenizer
from redan.models.forms import Link, Lowered, Step
from redan.models.parameters import LibraryParameters
from redan.models.training_rows import TrainingRows

Zeros = Literal["missing", "value"]
Rounds = Literal["best", "all"]
Precision = Literal["float32", "float64"]
Unset = Literal["missing", "zero"]


class NotLowerable(Exception):
    """The model has no faithful lowered form. The message says why, for the user."""


@dataclass(frozen=True)
class DataFacts:
    """What the user's data shows about the input that a model expects."""

    # The floating-point type in which the model is handed its rows.
    dtype: Any = np.float64
    # What the data came in, which is what a plain function is handed.
    container: Literal["array", "sparse", "pandas", "polars"] = "array"
    # The data's feature names and text columns (see `Table`), for models that take raw frames.
    names: tuple[str, ...] = ()
    categories: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    # The features that have missing cells.
    gaps: frozenset[str] = frozenset()
    # The type of each numeric feature in the caller's array or frame. Empty for a file that states none.
    dtypes: Mapping[str, np.dtype[Any]] = field(default_factory=dict)
    # Whether the numbers were parsed from text, so that nothing states their precision.
    parsed: bool = False
    # Whether the rows came from a file, and not from an array, a matrix or a frame of the caller's.
    from_file: bool = True
    # By column and text value, the caller's own cell where that is not the text: None, NaN or a number.
    originals: Mapping[str, Mapping[str, object]] = field(default_factory=dict)
    # The distinct strings in each column of the caller's frame that the table holds as numbers.
    numeric_strings: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    # For a sparse matrix that stores zeros: True for each column with a cell in every row, and False for
    # each other column with a stored 0.
    stored_zeros: Mapping[int, bool] = field(default_factory=dict)
    # Whether `names` are the input's own columns but the label, so that each has one certain position.
    only_features: bool = True
    # The number of columns, such as ports, that `names` leave out unless a model's width calls for them.
    identifiers: int = 0


@dataclass(frozen=True, kw_only=True)
class Options:
    """The user's choices about how to read a model, and the facts of the data that it is opened for."""

    # Class labels as text, from --malicious and --benign. A model's own plain labels need neither.
    malicious: tuple[str, ...] = ()
    benign: tuple[str, ...] = ()
    # The user's threshold. Without one, the score must reproduce the verdicts of the model's `predict`.
    threshold: float | None = None
    # Whether a threshold is to be chosen from the scores, as by --fpr. The score is then as with `threshold`.
    calibrating: bool = False
    # Whether XGBoost sees a zero as missing or as a value.
    zeros: Zeros | None = None
    # Whether a booster file that records a best round is used up to that round, or whole.
    rounds: Rounds | None = None
    # What an XGBoost dump does not record.
    objective: str | None = None
    base_score: float | None = None
    # The type in which the deployed model gets a file's numbers.
    precision: Precision | None = None
    # Whether the deployed model gets a flow file's unset durations and byte counts as missing or as 0.
    unset: Unset | None = None
    trust_pickle: bool = False
    # Threads that the model's library may use.
    jobs: int = 1
    # Whether it is opened in order to be signed, and so need not be signed yet though a model key is set.
    allow_unsigned: bool = False
    data: DataFacts = DataFacts()

    def __post_init__(self) -> None:
        kinds = {"zeros": Zeros, "rounds": Rounds, "precision": Precision, "unset": Unset}
        for option, kind in kinds.items():
            value = getattr(self, option)
            if value is not None and value not in get_args(kind):
                raise InputError(f"--{option} is {value!r}. Give {' or '.join(map(repr, get_args(kind)))}.")
        if self.threshold is not None and not (isinstance(self.threshold, Real) and isfinite(self.threshold)):
            raise InputError(f"--threshold is {self.threshold!r}. Give a finite score.")
        base = self.base_score
        if base is not None and not (isinstance(base, Real) and 0 < base < 1):
            raise InputError(f"--base-score is {base!r}. Give a probability between 0 and 1.")

    def with_data(self, **facts: Any) -> Self:
        """These options, with some of the data's facts replaced."""
        return replace(self, data=replace(self.data, **facts))


@dataclass(frozen=True)
class Ambiguity:
    """An option that the user left out, and that neither the model nor the data settles.

    The detector that carries it was opened with the first value. `redan.models.inputs` opens the others too.
    """

    # A field of `Options`, which is also a keyword and a command-line option.
    option: str
    # The plausible values, the likeliest first.
    values: tuple[str, ...]
    # What is not known, as a clause: "whether XGBoost reads a zero as missing".
    question: str
    # Whether an audit goes on, under every value, where the values give an unedited row different verdicts.
    # False where they select different models: the audit is then refused until the user gives the option.
    coverable: bool = True


@dataclass(frozen=True)
class PublicInterface:
    """A model as its owner calls it: its own public methods, on rows in the owner's own container.

    The rows are a NumPy array, a SciPy sparse matrix, or a pandas or Polars frame, which has the model's
    columns in the model's order. Neither function shares code with `Detector.score`, which they check.
    """

    # Whether its `predict` flags each row. None where it gives only scores.
    verdicts: Callable[[Any], Bools] | None
    # The scores to which a threshold of the user's applies.
    scores: Callable[[Any], Floats] | None
    # The columns of the frame that it was fitted on, a text column counting once. None if it has no names.
    columns: tuple[str, ...] | None = None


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
    # Sentences for the user about how the model is read. Doubts belong in `ambiguities`.
    notes: tuple[str, ...] = ()
    # SHA-256 of the file that it was read from, and of any weights that the file keeps beside it.
    digest: str | None = None
    # A randomised or stateful target: given a seed, a fresh live instance, whose calls answer rows in order,
    # one draw a row. `score` is then the chance that a row is flagged, and the threshold is 0.5.
    session: Callable[[int], Callable[[Matrix], Floats]] | None = None
    # Whether `score` itself remembers its queries, as a live service may. It is then never probed or asked
    # twice, and a verdict is the one that the attacker received.
    stateful: bool = False
    # The weights as the model's own library holds them, for bit faults.
    parameters: LibraryParameters | None = field(default=None, repr=False, compare=False)
    # The indicators in `names` that stand for a text value which the model never saw.
    unknown_values: frozenset[str] = frozenset()
    # How it splits each column of documents. The tokens are among its `names`.
    tokenizers: tuple[Tokenizer, ...] = field(default=(), repr=False, compare=False)
    # The numeric columns whose cells it hashes as categories. They are known once `lower` has run.
    hashed_numbers: Callable[[], Collection[int]] = field(default=tuple, repr=False, compare=False)
    # The options that are still in doubt.
    ambiguities: tuple[Ambiguity, ...] = ()
    # The user's own object, against which an audit checks `score`. None where there is nothing else to ask.
    public: PublicInterface | None = field(default=None, repr=False, compare=False)
    # The family of the final estimator, where Redan can train one like it: "forest", "xgboost", "linear", ...
    kind: str | None = None
    # The next three are known only of models that Redan trained. `native` says that it did, and so that the
    # model reads an infinite cell as a missing one, and an unset field of a flow log as 0.
    native: bool = False
    recipe: Mapping[str, object] | None = field(default=None, repr=False, compare=False)
    training_rows: TrainingRows | None = field(default=None, repr=False, compare=False)

    def probabilities(self, X: Matrix) -> Floats:
        """The scores, through a sigmoid if they are not probabilities."""
        return self.score(X) if self.probability else Link((Step("sigmoid"),))(self.score(X))
