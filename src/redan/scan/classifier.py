"""From the 154 features to the chance that a record belongs to a scan, with no library but NumPy."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from redan.core.arrays import Floats
from redan.models.forms import Dense, Forest, Lowered, storage
from redan.scan.features import WIDTH

# Each convolution of the 1D-CNN reads this many places, and moves on by STRIDE.
KERNEL, STRIDE = 3, 2
_ROWS = 512


@dataclass(frozen=True)
class Classifier:
    # Its margin is the log-odds of a scan.
    form: Forest | Dense
    # For a network: what is subtracted from each feature, and in a second row what it is divided by.
    scaling: Floats | None = None
    # The convolutions before `form`, each followed by ReLU: (channels x KERNEL + a row of biases, filters).
    filters: tuple[Floats, ...] = ()

    def __post_init__(self) -> None:
        places, channels = WIDTH, 1
        for weights in self.filters:
            if weights.ndim != 2 or len(weights) != channels * KERNEL + 1 or places < KERNEL:
                raise ValueError("its convolutions do not fit together")
            places, channels = (places - KERNEL) // STRIDE + 1, weights.shape[1]
        if not isinstance(self.form, Forest | Dense) or self.form.width != places * channels:
            raise ValueError(f"it does not read the {WIDTH} features")
        if self.scaling is not None and (self.scaling.shape != (2, WIDTH) or not self.scaling[1].all()):
            raise ValueError("its scaling is malformed")
        if not all(np.isfinite(array).all() for array in (*self.filters, self.scaling) if array is not None):
            raise ValueError("a weight is not finite")

    def scores(self, rows: Floats) -> Floats:
        """Rounded, so that the size of a batch, which changes the order of a sum, does not show."""
        if isinstance(self.form, Forest) and not self.filters:
            margins = self.form.dense_margin(np.ascontiguousarray(rows, np.float64))
        else:
            parts = (self._network(rows[at : at + _ROWS]) for at in range(0, len(rows), _ROWS))
            margins = np.concatenate([np.empty(0), *parts])
        return np.rint(5e5 + 5e5 * np.tanh(margins / 2)) / 1e6

    def _network(self, rows: Floats) -> Floats:
        values = (rows if self.scaling is None else (rows - self.scaling[0]) / self.scaling[1])[:, :, None]
        for weights in self.filters:
            patches = sliding_window_view(values, KERNEL, axis=1)[:, ::STRIDE].reshape(-1, len(weights) - 1)
            values = np.maximum(patches @ weights[:-1] + weights[-1], 0)
            values = values.reshape(len(rows), -1, weights.shape[1])
        return self.form.margin(values.reshape(len(rows), -1))

    def encode(self, arrays: dict[str, NDArray[Any]]) -> Any:
        """Its form as JSON. Its arrays go into `arrays`."""
        arrays.update({f"filters.{at}": weights for at, weights in enumerate(self.filters)})
        if self.scaling is not None:
            arrays["scaling"] = self.scaling
        return storage.encode(Lowered(self.form), arrays)

    @classmethod
    def decode(cls, node: Any, arrays: Any) -> Self:
        form: Any = storage.decode(node, arrays).form
        filters = tuple(arrays[name] for name in sorted(arrays) if name.startswith("filters."))
        return cls(form, arrays.get("scaling"), filters)
