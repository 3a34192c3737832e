"""The options of `redan bitflip`, checked before any file is read."""

import math
from dataclasses import dataclass
from numbers import Integral
from typing import Any

from redan.core.errors import InputError
from redan.faults.search import Aim
from redan.faults.words import BITS, Storage

RATES = (1e-5, 1e-4, 1e-3, 1e-2)


@dataclass(frozen=True)
class BitflipSettings:
    flips: int | None = None
    storage: Storage = "int8"
    aim: Aim = "accuracy"
    sign_bit: bool = False
    beam: int = 1
    tensors: tuple[str, ...] = ()
    by_tensor: bool = False
    rates: tuple[float, ...] = RATES
    trials: int | None = None
    threshold: float | None = None
    limit: int | None = None
    seed: int = 0

    def __post_init__(self) -> None:
        for name, choices in (("storage", tuple(BITS)), ("aim", ("accuracy", "quiet"))):
            if getattr(self, name) not in choices:
                raise InputError(f"--{name} is {getattr(self, name)!r}. Give {' or '.join(choices)}.")
        ranges = {
            "flips": (1, 1000),
            "beam": (1, 64),
            "trials": (0, 100_000),
            "limit": (2, 2**31),
            "seed": (0, 2**32 - 1),
        }
        for name, (least, most) in ranges.items():
            value = getattr(self, name)
            if value is not None and not (isinstance(value, Integral) and least <= int(value) <= most):
                raise InputError(f"--{name} is {value!r}. Give a whole number from {least} to {most:,}.")
        for rate in self.rates:
            if not 0 < rate <= 0.5:
                raise InputError(
                    f"The bit error rate {rate} is not in (0, 0.5]. For 1 bit in 10,000, give 1e-4."
                )
        if self.threshold is not None and not math.isfinite(self.threshold):
            raise InputError(f"--threshold is {self.threshold}. Give a finite number.")

    @property
    def bits(self) -> int:
        """How many of each word's lowest bits are searched."""
        return BITS[self.storage] - (not self.sign_bit)

    @property
    def steps(self) -> int:
        # One exponent bit is enough for most float32 models.
        return int(self.flips or (20 if self.storage == "int8" else 5))

    def options(self) -> dict[str, Any]:
        """Those that are not the default, under the command's names."""
        usual, names = vars(BitflipSettings()), {"tensors": "tensor", "rates": "ber"}
        return {names.get(name, name): value for name, value in vars(self).items() if value != usual[name]}
