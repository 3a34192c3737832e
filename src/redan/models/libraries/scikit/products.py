"""The steps that multiply or divide columns by one another: polynomials, norms and vectorizers."""

from dataclasses import replace
from functools import partial

import numpy as np
from scipy import sparse

from redan.models.detector import NotLowerable
from redan.models.forms import DOUBLE, SINGLE, Stage
from redan.models.forms.preprocessed import ARGUMENT_NAMES
from redan.models.libraries.scikit._compat import Estimator
from redan.models.libraries.scikit.columns import Columns, Lookup
from redan.models.libraries.scikit.stages import stage_of, with_stage
from redan.models.libraries.scikit.tokens import TokenColumn

# The library leaves a dense row as it is if its norm is under this many times its type's spacing at 1.
_LEAST_NORM = 10
# 1 + log(x), but 0 stays. The least float keeps the logarithm finite over a range that starts at 0.
_SUBLINEAR = "when(x, 1 + log(max(x, 5e-324)), when(-x, log(x), x))"


def polynomial(step: Estimator, columns: Columns) -> Columns:
    """`PolynomialFeatures`, whose outputs come by rising degree."""
    columns = columns.as_array(columns.float_dtype)
    degrees = step.powers_.sum(axis=1)
    parts = []
    for degree in np.unique(degrees).tolist():
        if degree == 0:
            parts.append(columns.mixed(np.zeros((len(columns), 1)), np.ones(1), np.ones(1), 0))
            continue
        terms = np.array([np.repeat(np.arange(len(columns)), row) for row in step.powers_[degrees == degree]])
        first, *others = map(columns.take, terms.T)
        build = partial(stage_of, first, " * ".join(ARGUMENT_NAMES[:degree]), others)
        parts.append(with_stage(first, build, keeps_order=False) if others else first)
    return Columns.joined(parts)


def normalizer(step: Estimator, columns: Columns) -> Columns:
    """Each row over its norm, for any step that has a `norm`."""
    if step.norm is None:
        return columns
    columns = columns.as_array(columns.float_dtype)
    # Most of a hashed vector's columns are 0 in every row.
    is_live = (np.diff(columns.gross.indptr) > 0) | (columns.shift != 0) | columns.nonlinear.astype(bool)
    live = columns.take(np.flatnonzero(is_live))

    def build() -> Stage:
        stage = stage_of(live)
        # Sparse rows are added up in float64, whatever their type.
        error = stage.error + 2 * len(live) * (SINGLE if live.single and not live.sparse else DOUBLE)
        least = 0.0 if live.sparse else _LEAST_NORM * float(np.finfo(live.dtype).eps)
        return replace(stage, norm=step.norm, least_norm=least, error=error)

    return columns.replaced(np.flatnonzero(is_live), with_stage(live, build, keeps_order=False))


def vectorize(step: Estimator, columns: Columns) -> Columns:
    """The output of a vectorizer: a sum of counts of words in each column, and then any weights and norm."""
    documents = columns.coded[0]
    if (
        len(columns) != 1
        or not isinstance(documents, TokenColumn)
        or documents.vectorizer.get_params() != step.get_params()
    ):
        raise NotLowerable(
            f"its {type(step).__name__} step does not read a column of the data as it is, alone"
        )
    counts = documents.counted()
    if counts[[0]].nnz:
        raise NotLowerable("its tokenizer finds a token in an empty document. Leave empty strings out")
    words = columns.of_features(documents.words, documents.features)
    zeros = np.zeros(counts.shape[1])
    # Counts are whole numbers, which add up exactly.
    after = replace(words, roundings=0).mixed(counts[1:], zeros, zeros, 0).as_array(step.dtype)
    is_plain = (after.term >= 0) & (after.weights.sum(axis=0) == 1)
    is_empty = np.diff(after.gross.indptr) == 0
    coded = np.full(len(after), None)
    no_keys = np.empty(0, np.int64)
    coded.fill(Lookup(-1, no_keys, no_keys, values=np.empty(0), default=0.0, missing=0.0))
    coded[~is_empty] = None
    after = replace(
        after,
        source=np.where(is_plain, after.term, -1),
        coded=coded,
        single=after.single or step.dtype == np.float32,
        sparse=True,
    )
    if documents.tokenizer.binary and len(shared := np.flatnonzero(~is_plain & ~is_empty)):
        sums = after.take(shared)
        after = after.replaced(
            shared, with_stage(sums, partial(stage_of, sums, "min(x, 1)"), keeps_order=False)
        )
    if hasattr(step, "use_idf"):
        return tf_idf(step, after)
    return normalizer(step, after) if hasattr(step, "norm") else after


def tf_idf(step: Estimator, columns: Columns) -> Columns:
    """A `TfidfTransformer`, or the same part of a `TfidfVectorizer`."""
    dtype = columns.float_dtype
    columns = replace(columns.as_array(dtype), sparse=True)
    if step.sublinear_tf:
        columns = with_stage(columns, partial(stage_of, columns, _SUBLINEAR), keeps_order=False)
    if step.use_idf:
        idf, zeros = step.idf_, np.zeros(len(columns))
        columns = columns.through(lambda at, values: (values.astype(dtype) * idf[at]).astype(dtype))
        columns = columns.mapped(sparse.diags_array(idf), zeros, zeros, 1)
    return normalizer(step, columns)
