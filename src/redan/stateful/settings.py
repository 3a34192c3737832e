"""The guard's options, checked."""

from dataclasses import dataclass
from numbers import Integral, Real

from redan.core.errors import InputError


@dataclass(frozen=True)
class GuardSettings:
    """None of these is a secret: the guard is measured against attackers who know them."""

    # The most flagged rows that are remembered, and the most passed ones.
    memory: int = 100_000
    # Scales how far from a flagged row suspicion reaches. Less gives fewer false positives, and less cover.
    reach: float = 1.0
    # The mean number of seconds between a pool's moves.
    period: float = 3600.0

    def __post_init__(self) -> None:
        ranges = {
            "memory": (Integral, 1, 10_000_000, "a whole number of rows, from 1 to 10,000,000"),
            "reach": (Real, 0, 4, "a factor from 0 to 4"),
            "period": (Real, 1, 1e9, "a number of seconds, 1 or more"),
        }
        for name, (kind, least, most, wanted) in ranges.items():
            value = getattr(self, name)
            if not isinstance(value, kind) or not least <= float(value) <= most:
                raise InputError(f"The guard's {name} is {value!r}. Give {wanted}.")
