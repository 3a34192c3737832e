"""The classifier of single records: a forest, an MLP or a 1D-CNN over `scan.features`, run by NumPy."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self, TypeAlias, cast

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from redan.core.arrays import Floats
from redan.models.forms import Dense, Forest, Lowered, storage
from redan.scan.features import WIDTH

NamedArrays: TypeAlias = dict[str, np.ndarray]
# The kernel size and stride of every convolution in the 1D-CNN.
KERNEL_SIZE = 3
STRIDE = 2
# A network scores this many rows at a time, which bounds the memory of its convolutions.
_BLOCK_ROWS = 512


@dataclass(frozen=True)
class Classifier:
    """Gives the probability that a record belongs to a scan. Malformed parameters raise `ValueError`."""

    # Its margin is the log-odds of a scan.
    form: Forest | Dense
    # For a network: what is subtracted from each feature, and in a second row what it is divided by.
    scaling: Floats | None = None
    # The convolutions before `form`, each followed by ReLU. Each has a column for each filter, and a row for
    # each channel and offset. Its last row holds the biases.
    filters: tuple[Floats, ...] = ()

    def __post_init__(self) -> None:
        length = WIDTH
        channels = 1
        for weights in self.filters:
            if weights.ndim != 2 or len(weights) != channels * KERNEL_SIZE + 1 or length < KERNEL_SIZE:
                raise ValueError("its convolutions do not fit together")
            length = (length - KERNEL_SIZE) // STRIDE + 1
            channels = weights.shape[1]
        if not isinstance(self.form, Forest | Dense) or self.form.width != length * channels:
            raise ValueError(f"it does not read the {WIDTH} features")
        if self.scaling is not None and (self.scaling.shape != (2, WIDTH) or not self.scaling[1].all()):
            raise ValueError("its scaling is malformed")
        if not all(np.isfinite(array).all() for array in (*self.filters, self.scaling) if array is not None):
            raise ValueError("a weight is not finite")

    def scores(self, rows: Floats) -> Floats:
        """The probability for each row of features."""
        if isinstance(self.form, Forest) and not self.filters:
            margins = self.form.dense_margin(np.ascontiguousarray(rows, np.float64))
        else:
            blocks = (rows[start : start + _BLOCK_ROWS] for start in range(0, len(rows), _BLOCK_ROWS))
            margins = np.concatenate([np.empty(0), *map(self._network_margins, blocks)])
        # The logistic function, rounded to six decimals: the size of a batch changes the order of sums.
        return np.rint(5e5 + 5e5 * np.tanh(margins / 2)) / 1e6

    def _network_margins(self, rows: Floats) -> Floats:
        values = (rows if self.scaling is None else (rows - self.scaling[0]) / self.scaling[1])[:, :, None]
        for weights in self.filters:
            patches = sliding_window_view(values, KERNEL_SIZE, axis=1)[:, ::STRIDE]
            patches = patches.reshape(-1, len(weights) - 1)
            values = np.maximum(patches @ weights[:-1] + weights[-1], 0)
            values = values.reshape(len(rows), -1, weights.shape[1])
        return self.form.margin(values.reshape(len(rows), -1))

    def encode(self, arrays: NamedArrays) -> object:
        """Its form as JSON. Its arrays go into `arrays`."""
        arrays.update({f"filters.{at}": weights for at, weights in enumerate(self.filters)})
        if self.scaling is not None:
            arrays["scaling"] = self.scaling
        return storage.encode(Lowered(self.form), arrays)

    @classmethod
    def decode(cls, node: object, arrays: Mapping[str, np.ndarray]) -> Self:
        """The inverse of `encode`."""
        form = cast(Forest | Dense, storage.decode(node, arrays).form)
        filters = tuple(arrays[name] for name in sorted(arrays) if name.startswith("filters."))
        return cls(form, arrays.get("scaling"), filters)
