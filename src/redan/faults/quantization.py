"""Parameters as the words that memory would hold: int8 by symmetric quantisation, or float32."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal, Self

import numpy as np
from numpy.typing import NDArray

from redan.core.arrays import Floats, Ints
from redan.faults.engines.base import Changes, Tensor

Storage = Literal["int8", "float32"]
WORD_BITS = {"int8": 8, "float32": 32}
INT8_MAX = 127


@dataclass(frozen=True)
class StoredTensor:
    # uint8 or uint32, in the tensor's shape.
    bits: NDArray[np.unsignedinteger]
    # For int8, the value that INT8_MAX stands for. Flips do not change it.
    scale: Floats | None = None

    @classmethod
    def of(cls, tensor: Tensor, storage: Storage) -> Self:
        if storage == "float32":
            with np.errstate(over="ignore"):
                return cls(tensor.values.astype(np.float32, order="C").view(np.uint32))
        # On one scale for all, most of a row of small probabilities would be rounded to 0.
        axis = 1 if tensor.role in ("transitions", "emissions") else None
        scale = np.abs(tensor.values).max(axis=axis, keepdims=True, initial=0)
        levels = np.round(tensor.values * INT8_MAX / np.where(scale > 0, scale, 1))
        return cls(levels.astype(np.int8, order="C").view(np.uint8), scale)

    @cached_property
    def values(self) -> Floats:
        if self.scale is not None:
            return self.bits.view(np.int8) / INT8_MAX * self.scale
        with np.errstate(invalid="ignore"):
            return self.bits.view(np.float32).astype(np.float64)

    def xor(self, mask: int | NDArray[np.integer]) -> Self:
        return replace(self, bits=self.bits ^ np.asarray(mask, self.bits.dtype))

    def flipped(self, index: int | Ints, bit: int | Ints) -> Self:
        """With this bit, or these distinct ones, inverted."""
        mask = np.zeros(self.bits.size, self.bits.dtype)
        np.bitwise_or.at(mask, index, np.left_shift(1, bit).astype(mask.dtype))
        return self.xor(mask.reshape(self.bits.shape))

    def changes(self, bits: int) -> Changes:
        """Each parameter with each of its `bits` lowest bits flipped in turn."""
        old = StoredTensor(self.bits[..., None], None if self.scale is None else self.scale[..., None])
        new = old.xor(1 << np.arange(bits))
        if old.scale is None:
            with np.errstate(invalid="ignore"):
                step = np.nan_to_num(new.values - old.values, nan=0, posinf=0, neginf=0)
        else:
            step = (new.bits.view(np.int8) - old.bits.view(np.int8).astype(np.int16)) / INT8_MAX * old.scale
        return Changes(new.values.reshape(-1, bits), step.reshape(-1, bits))


# A model's tensors in order. None stands for one that is left as it is, as biases are.
Memory = Sequence[StoredTensor | None]
