"""The options of `redan bitflip`, checked before any file is read."""

from dataclasses import dataclass
from typing import Annotated

from pydantic import Field

from redan.core.errors import InputError
from redan.core.validation import Seed, Threshold, validate_fields
from redan.faults.quantization import WORD_BITS, Storage
from redan.faults.record import Aim

DEFAULT_ERROR_RATES = (1e-5, 1e-4, 1e-3, 1e-2)
# One exponent bit is enough to break most float32 models.
DEFAULT_FLIPS = {"int8": 20, "float32": 5}


@dataclass(frozen=True, kw_only=True)
class BitflipSettings:
    """Each field is the keyword of `redan.bitflip` that has its name."""

    flips: Annotated[int | None, Field(ge=1, le=1000, description="a whole number from 1 to 1,000")] = None
    storage: Annotated[Storage, Field(description="int8 or float32")] = "int8"
    aim: Annotated[Aim, Field(description="accuracy or quiet")] = "accuracy"
    sign_bit: bool = False
    beam: Annotated[int, Field(ge=1, le=64, description="a whole number from 1 to 64")] = 1
    tensor: tuple[str, ...] = ()
    by_tensor: bool = False
    ber: tuple[float, ...] = DEFAULT_ERROR_RATES
    trials: Annotated[int | None, Field(ge=0, le=100_000, description="a count from 0 to 100,000")] = None
    threshold: Threshold = None
    limit: Annotated[int | None, Field(ge=2, description="a number of rows, 2 or more")] = None
    seed: Seed = 0

    def __post_init__(self) -> None:
        validate_fields(self)
        for rate in self.ber:
            if not 0 < rate <= 0.5:
                raise InputError(
                    f"The bit error rate {rate} is not in (0, 0.5]. For 1 bit in 10,000, give 1e-4."
                )

    @property
    def bits(self) -> int:
        """How many of each word's lowest bits are searched. The sign is the highest."""
        return WORD_BITS[self.storage] if self.sign_bit else WORD_BITS[self.storage] - 1

    @property
    def steps(self) -> int:
        return self.flips or DEFAULT_FLIPS[self.storage]

    def changed(self) -> dict[str, object]:
        """The settings that differ from their defaults."""
        defaults = vars(BitflipSettings())
        return {name: value for name, value in vars(self).items() if value != defaults[name]}
