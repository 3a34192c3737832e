"""The `Form` protocol, and `Lowered`: a form with its link function and its values for missing cells."""

from dataclasses import dataclass, field, replace
from typing import Protocol, Self

import numpy as np
from scipy import sparse

from redan.core.arrays import Floats, Ints, Matrix, stored_cells
from redan.models.forms.backprop import rounding_error
from redan.models.forms.dense import Dense
from redan.models.forms.link import Link


class Form(Protocol):
    """A frozen dataclass of arrays that defines a real-valued margin, higher for malicious rows."""

    @property
    def width(self) -> int:
        """The number of columns that it reads."""

    def margin(self, X: Matrix) -> Floats:
        """The margin of each row, in float64; NaN where it is undefined."""

    def slack(self, X: Matrix, flips: int = 0) -> Floats:
        """For each row, a bound on how far the library's margin, or ours, is from the exact one.

        It holds for every row that is no larger than this one in any cell, in absolute value,
        apart from at most `flips` cells that are 0 or 1.
        """

    def remap(self, source: Ints, width: int) -> Self:
        """The same function of `width` columns, input j being column `source[j]`, or 0 where that is -1."""


def filled(X: Matrix, fill: Floats | None) -> Matrix:
    """`X` with each missing cell set to its column's value in `fill`."""
    if fill is None or X.dtype.kind != "f" or not np.isnan(stored_cells(X)).any():
        return X
    if not sparse.issparse(X):
        return np.where(np.isnan(X), fill, X)
    values = np.where(np.isnan(X.data), fill[X.indices], X.data)
    return sparse.csr_array((values, X.indices, X.indptr), shape=X.shape)


@dataclass(frozen=True)
class Lowered:
    """score = link(form.margin(row)), after missing cells take their value in `fill`."""

    form: Form
    link: Link = field(default_factory=Link)
    fill: Floats | None = None

    def filled(self, X: Matrix) -> Matrix:
        """The rows as the form reads them."""
        return filled(X, self.fill)

    def score(self, X: Matrix) -> Floats:
        return self.link(self.form.margin(self.filled(X)))

    def score_range(self, X: Matrix) -> tuple[Floats, Floats]:
        """The least and the most that the library may answer for each row, if this form is faithful."""
        X = self.filled(X)
        form = self.form
        margin = form.margin(X)
        slack = rounding_error(form, X) if isinstance(form, Dense) and not form.plain else form.slack(X)
        return self.link(margin - slack, lean=-1), self.link(margin + slack, lean=1)

    def remap(self, source: Ints, width: int) -> Self:
        fill = None
        if self.fill is not None:
            fill = np.full(width, np.nan)
            fill[source[source >= 0]] = self.fill[source >= 0]
        return replace(self, form=self.form.remap(source, width), fill=fill)
