"""Linear models, and the maximum of several."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from scipy import sparse

from redan.core.arrays import Floats, Ints, Matrix, blocks
from redan.models.forms.dense import Layer, affine_slack, remap_layer
from redan.models.forms.link import DOUBLE


@dataclass(frozen=True)
class Linear:
    """The margin is the largest unit of one layer. A plain linear model has one unit, or piece."""

    layer: Layer
    # As in `Dense`.
    precision: float = DOUBLE
    centre: Floats | None = None

    @property
    def width(self) -> int:
        return len(self.layer.weights)

    def _blocks(self, X: Matrix) -> list[Matrix]:
        cells = len(self.layer.bias) + (0 if sparse.issparse(X) else self.width)
        return [X[block] for block in blocks(X.shape[0], cells)]

    def margin(self, X: Matrix) -> Floats:
        with np.errstate(invalid="ignore", over="ignore"):
            parts = [(part @ self.layer.weights + self.layer.bias).max(axis=1) for part in self._blocks(X)]
        return np.concatenate([np.empty(0), *parts])

    def slack(self, X: Matrix, flips: int = 0) -> Floats:
        with np.errstate(invalid="ignore", over="ignore"):
            parts = [
                affine_slack(self.layer, part, flips, self.precision, self.centre)[1].max(axis=1)
                for part in self._blocks(X)
            ]
        return np.concatenate([np.empty(0), *parts])

    def remap(self, source: Ints, width: int) -> Self:
        layer, centre = remap_layer(self.layer, self.centre, source, width)
        return replace(self, layer=layer, centre=centre)
