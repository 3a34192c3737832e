"""AdamW in float32, for every method that trains by gradient."""

from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from redan.core import jit

F32 = np.float32
Singles: TypeAlias = NDArray[np.float32]
# For kernels that allocate nothing: counting references to their many arrays would cost as much as the work.
leaf_kernel = jit.kernel(fastmath=True, ieee_division=True, allocates=False)
# Adam's decay rates for the mean gradient and for the mean squared gradient.
BETA1 = 0.9
BETA2 = 0.995


@jit.jitable(fastmath=True, ieee_division=True)
def bias_corrected(rate: float, step: int) -> float:
    """Adam's learning rate at a step from 0, corrected for averages that start at zero."""
    return rate * np.sqrt(1 - BETA2 ** (step + 1)) / (1 - BETA1 ** (step + 1))


@leaf_kernel
def adam_step(
    values: Singles, gradient: Singles, mean: Singles, square: Singles, rate: float, shrinkage: float
) -> None:
    """One AdamW update in place. `shrinkage` multiplies the values first, and the gradient is zeroed."""
    # The tiny terms keep the averages of idle weights from turning subnormal, which is slow.
    for k in range(len(values)):
        slope = gradient[k]
        gradient[k] = 0
        mean[k] = F32(BETA1) * mean[k] + F32(1 - BETA1) * slope + F32(1e-20)
        square[k] = F32(BETA2) * square[k] + F32(1 - BETA2) * slope * slope + F32(1e-20)
        values[k] = shrinkage * values[k] - rate * mean[k] / (np.sqrt(square[k]) + F32(1e-8))
