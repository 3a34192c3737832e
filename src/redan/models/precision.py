"""The types in which a model gets its cells, and whether it can tell float32 from float64."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import DTypeLike
from scipy import sparse

from redan.core.arrays import Bools, Floats, Matrix
from redan.models.detector import Ambiguity, Options
from redan.models.forms import SINGLE, Dense, Forest, Form, Kernel, Layer, Linear, Lowered
from redan.models.forms.composite import map_forms
from redan.models.trees import rounded_at_most

PRECISION_DOUBT = Ambiguity(
    "precision", ("float64", "float32"), "whether the model gets these numbers as float64 or as float32"
)
# One rounding to float16 is as large as this many to float32.
_HALF_ROUNDINGS = 2**13
# Below this size, float16 errs by as much as it does at this size.
_SMALLEST_NORMAL_HALF = 2.0**-14
# Numbers of so few digits are common in files, so a split beside one is likely to meet it.
_ROUND_DIGITS = 4
# The midpoint of two float32 numbers of like size has at most this many bits. Any type holds the second many.
_MIDPOINT_BITS = 27
_FEW_BITS = 12


def input_types(names: Sequence[str] | None, width: int, options: Options) -> list[np.dtype]:
    """The type of each of a model's inputs in the user's data. A model without `names` goes by position."""
    data = options.data
    default = np.dtype(data.dtype)
    if options.precision is not None or not data.names:
        return [default] * width
    if names is None or not any(name in data.dtypes for name in names):
        names = data.names
    if len(names) != width:
        return [default] * width
    return [data.dtypes.get(name, default) for name in names]


class CellRounding:
    """The rounding of edited cells to their column's type, where that is one of the `narrow` types."""

    def __init__(self, types: Sequence[np.dtype], narrow: Sequence[type] = (np.float32, np.float16)) -> None:
        present = set(types).intersection(map(np.dtype, narrow))
        self.columns = {dtype: np.array([other == dtype for other in types]) for dtype in present}

    def rows(self, X: Matrix) -> Matrix:
        """The rows as the model gets them."""
        for dtype, columns in self.columns.items():
            if np.can_cast(X.dtype, dtype):
                continue
            if columns.all() and dtype == np.float32:
                return _cast(X, dtype)
            X = X.copy()
            if sparse.issparse(X):
                X.data[columns[X.indices]] = _cast(X.data[columns[X.indices]], dtype)
            else:
                X[:, columns] = _cast(X[:, columns], dtype)
        return X

    def lowered(self, lowered: Lowered) -> Lowered:
        """The form of a model that gets `rows`, given its form on exact cells."""
        return replace(lowered, form=map_forms(self._form, lowered.form)) if self.columns else lowered

    def _form(self, form: Form) -> Form:
        if isinstance(form, Forest):
            threshold = form.threshold.copy()
            for dtype, columns in self.columns.items():
                splits = (form.feature >= 0) & columns[form.feature]
                threshold[splits] = rounded_at_most(threshold[splits], dtype)
            return replace(form, threshold=threshold)
        if isinstance(form, Linear):
            return replace(form, layer=self._first_layer(form.layer), precision=SINGLE)
        if isinstance(form, Dense):
            layers = (self._first_layer(form.layers[0]), *form.layers[1:])
            return replace(form, layers=layers, precision=SINGLE)
        if isinstance(form, Kernel) and np.dtype(np.float16) in self.columns:
            own = form.likeness
            radius = own.radius + _SMALLEST_NORMAL_HALF * float(np.linalg.norm(own.reach))
            error = own.error + 4 * _HALF_ROUNDINGS * SINGLE
            return replace(form, likeness=replace(own, radius=radius, error=error))
        # A kernel's converter allows for float32 cells. Other forms prove only 0/1 edits, which are exact.
        return form

    def _first_layer(self, layer: Layer) -> Layer:
        """The layer with the slack for float16 cells. Any float32 layer has enough for float32 cells."""
        half = self.columns.get(np.dtype(np.float16))
        if half is None:
            return layer
        gross_bias = layer.bias_sizes + _SMALLEST_NORMAL_HALF * layer.sizes[half].sum(axis=0)
        return replace(layer, gross_bias=gross_bias, roundings=layer.roundings + _HALF_ROUNDINGS)


def _cast(values: Floats, dtype: DTypeLike) -> Floats:
    with np.errstate(over="ignore"):
        return values.astype(dtype)


def precision_unstated(options: Options) -> bool:
    """Whether the numbers came from text, and the user has not said in which type the model gets them."""
    return options.data.parsed and options.precision is None


def nearest_round(values: Floats) -> Floats:
    """The nearest whole number to each large value, and the nearest short decimal to each small one."""
    with np.errstate(all="ignore"):
        magnitude = np.floor(np.log10(np.abs(values)))
        scale = 10.0 ** np.clip(_ROUND_DIGITS - 1 - magnitude, 0, _ROUND_DIGITS + 1)
        return np.round(values * scale) / scale


def part_at_round_value(first: Floats, second: Floats) -> Bools:
    """For two thresholds of each split, whether a round value goes left by one and right by the other."""
    value = nearest_round(first)
    return (value <= first) != (value <= second)


def between_float32(thresholds: Floats) -> bool:
    """Whether thresholds that are midpoints of training values show that those values were float32."""

    size = np.abs(thresholds)
    # The libraries set zeros and missing cells apart by thresholds of their own.
    size = size[(size > 1e-30) & (size < np.finfo(np.float32).max)]

    def fit_in(bits: int) -> Bools:
        scaled = np.frexp(size)[0] * 2.0**bits
        # LightGBM moves each midpoint up by a rounding.
        return np.abs(scaled - np.round(scaled)) <= 2.0 ** (bits - 50)

    # Whole numbers that float32 holds, and other short values, look the same in both types.
    between_whole = np.abs(2 * size - np.round(2 * size)) <= size * 2.0**-49
    telling = ~fit_in(_FEW_BITS) & ~(between_whole & (size < 2.0**_MIDPOINT_BITS))
    return bool(2 * np.count_nonzero(fit_in(_MIDPOINT_BITS) & telling) > np.count_nonzero(telling))
