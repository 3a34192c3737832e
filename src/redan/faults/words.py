"""Parameters as the words that memory would hold: int8 with a fixed scale, or float32."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Literal, Self

import numpy as np
from numpy.typing import NDArray

from redan.core.arrays import Floats
from redan.faults.engines.base import Changes, Tensor

Storage = Literal["int8", "float32"]
BITS = {"int8": 8, "float32": 32}


@dataclass(frozen=True)
class Words:
    # uint8 or uint32, in the tensor's shape.
    bits: NDArray[Any]
    # For int8, the size that 127 stands for. Flips do not change it.
    top: Floats | None = None

    @classmethod
    def of(cls, tensor: Tensor, storage: Storage) -> Self:
        values = tensor.values
        if storage == "float32":
            with np.errstate(over="ignore"):
                return cls(values.astype(np.float32, order="C").view(np.uint32))
        # On one scale for all, most of a row of small probabilities would be rounded to 0.
        axis = 1 if tensor.role in ("transitions", "emissions") else None
        top = np.abs(values).max(axis=axis, keepdims=True, initial=0)
        return cls(
            np.round(values * 127 / np.where(top > 0, top, 1)).astype(np.int8, order="C").view(np.uint8), top
        )

    @cached_property
    def values(self) -> Floats:
        return _read(self.bits, self.top)

    def xor(self, mask: Any) -> Self:
        return replace(self, bits=self.bits ^ np.asarray(mask, self.bits.dtype))

    def flipped(self, index: Any, bit: Any) -> Self:
        """With this bit, or these distinct ones, inverted."""
        mask = np.zeros(self.bits.size, self.bits.dtype)
        np.bitwise_or.at(mask, index, np.left_shift(1, bit).astype(mask.dtype))
        return self.xor(mask.reshape(self.bits.shape))

    def changes(self, bits: int) -> Changes:
        """Each parameter with each of its `bits` lowest bits flipped in turn."""
        words = self.bits[..., None] ^ (1 << np.arange(bits)).astype(self.bits.dtype)
        if self.top is None:
            new = _read(words, None)
            with np.errstate(invalid="ignore"):
                step = np.nan_to_num(new - self.values[..., None], nan=0, posinf=0, neginf=0)
        else:
            top = self.top[..., None]
            new = _read(words, top)
            step = (words.view(np.int8) - self.bits.view(np.int8)[..., None].astype(np.int16)) / 127 * top
        return Changes(new.reshape(-1, bits), step.reshape(-1, bits))


def _read(words: NDArray[Any], top: Floats | None) -> Floats:
    with np.errstate(invalid="ignore"):
        return words.view(np.float32).astype(np.float64) if top is None else words.view(np.int8) / 127 * top


# A model's tensors in order. None stands for one that is left as it is, as biases are.
Memory = Sequence[Words | None]
