"""The options of an audit, checked."""

import math
from dataclasses import dataclass, replace
from numbers import Integral, Real

from redan.attacks.catalogue import OWN, published
from redan.core.errors import InputError, suggestion
from redan.models.detector import Options

# Queries a row with limited access, where the user names no number.
QUERIES = 100


@dataclass(frozen=True)
class AuditSettings:
    budget: float | None = None
    threshold: float | None = None
    fpr: float | None = None
    attack: str | None = None
    limit: int | None = None
    require: float | None = None
    effort: float = 1.0
    seed: int = 0
    access: str = "full"
    queries: int | None = None
    fingerprint: bool = False

    def __post_init__(self) -> None:
        if self.threshold is not None and self.fpr is not None:
            raise InputError("--threshold and --fpr both set the threshold. Give one of them.")
        ranges = {
            "budget": (Real, 0, 1e15, "a cost of 0 or more"),
            "threshold": (Real, -1e300, 1e300, "a finite score"),
            "fpr": (Real, 0, math.nextafter(1, 0), "a share from 0 to below 1, such as 0.01 for 1%"),
            "limit": (Integral, 1, math.inf, "a number of rows, 1 or more"),
            "require": (Real, 0, 1, "a share from 0 to 1, such as 0.8 for 80%"),
            "effort": (Real, 1e-9, 1e6, "a positive factor, up to a million"),
            "seed": (Integral, 0, 2**32 - 1, "a whole number from 0 to 4294967295"),
            "queries": (Integral, 0, 1_000_000, "a whole number of queries a row, up to a million"),
        }
        for name, (kind, least, most, wanted) in ranges.items():
            value = getattr(self, name)
            if value is None and name not in ("effort", "seed"):
                continue
            if not isinstance(value, kind) or not least <= float(value) <= most:
                raise InputError(f"--{name} is {value!r}. Give {wanted}.")
            object.__setattr__(self, name, int(value) if kind is Integral else float(value))  # type: ignore[call-overload]
        self._settle_access()

    def shown_in(self, options: Options) -> Options:
        """The options, with what these settings say about how to read the model."""
        return replace(options, threshold=self.threshold)

    def _settle_access(self) -> None:
        """A published attack brings its own access, and each access its own number of queries."""
        if self.access not in ("full", *OWN):
            raise InputError(f"--access is {self.access!r}. Give full, scores, labels or transfer.")
        known = {} if self.attack is None else published()
        if self.attack is not None and self.attack not in known:
            hint = suggestion(self.attack, known) or f" Choose from: {', '.join(known)}."
            raise InputError(f"There is no attack {self.attack!r}.{hint}")
        access = known[self.attack].access if self.attack else self.access
        if self.access not in ("full", access):
            names = ", ".join(name for name, attack in known.items() if attack.access == self.access)
            choice = f", or choose from: {names}" if names else ""
            raise InputError(
                f"--attack {self.attack} does not go with --access {self.access}. Leave one out{choice}."
            )
        if access == "full" and self.queries is not None:
            raise InputError(
                "--queries limits an attacker with limited access. Add --access labels or scores."
            )
        if access != "full" and self.queries is None:
            object.__setattr__(self, "queries", 0 if access == "transfer" and not self.attack else QUERIES)
        object.__setattr__(self, "access", access)
        object.__setattr__(self, "fingerprint", bool(self.fingerprint))
