"""The options of an audit, checked."""

from dataclasses import dataclass, replace
from typing import Annotated

from pydantic import Field

from redan.attacks.catalogue import OWN_ATTACKS, named_attacks
from redan.core.errors import InputError, suggestion
from redan.core.validation import RowLimit, Seed, Threshold, validate_fields
from redan.models.detector import Options

# Queries a row with limited access, where the user names no number.
QUERIES = 100

Budget = Annotated[float | None, Field(ge=0, description="a cost of 0 or more, or inf")]
FalsePositiveRate = Annotated[
    float | None, Field(gt=0, lt=1, description="a share above 0 and below 1, such as 0.01 for 1%")
]
Share = Annotated[float | None, Field(ge=0, le=1, description="a share from 0 to 1, such as 0.8 for 80%")]
Points = Annotated[float, Field(ge=0, le=100, description="percentage points, from 0 to 100")]
Seconds = Annotated[float | None, Field(gt=0, le=1e9, description="a positive number of seconds")]
Effort = Annotated[float, Field(ge=1e-9, le=1e6, description="a positive factor, up to a million")]
Queries = Annotated[
    int | None, Field(ge=0, le=1_000_000, description="a whole number of queries a row, up to a million")
]


@dataclass(frozen=True)
class AuditSettings:
    """The options of `redan.audit` that bear on its result. Each is a key of result.json."""

    budget: Budget = None
    threshold: Threshold = None
    fpr: FalsePositiveRate = None
    attack: str | None = None
    limit: RowLimit = None
    require: Share = None
    require_detected: Share = None
    require_fpr: Share = None
    # The folder of the audit that this one must be no worse than, if it is a saved one.
    baseline: str | None = None
    tolerance: Points = 0.0
    time_limit: Seconds = None
    effort: Effort = 1.0
    seed: Seed = 0
    access: str = "full"
    queries: Queries = None
    fingerprint: bool = False

    def __post_init__(self) -> None:
        if self.threshold is not None and self.fpr is not None:
            raise InputError("--threshold and --fpr both set the threshold. Give one of them.")
        if self.fpr is not None and self.require_fpr is not None:
            raise InputError(
                "--fpr sets the threshold by these very rows, so --require-fpr would test nothing. "
                "Leave out --fpr, or give the threshold that ships with --threshold."
            )
        validate_fields(self)
        self._settle_access()

    @property
    def has_requirements(self) -> bool:
        return any(share is not None for share in (self.require, self.require_detected, self.require_fpr))

    def shown_in(self, options: Options) -> Options:
        """The options, with what these settings say about the model's threshold."""
        return replace(options, threshold=self.threshold, calibrating=self.fpr is not None)

    def _settle_access(self) -> None:
        """A published attack brings its own access, and each access its own number of queries."""
        if self.access not in ("full", *OWN_ATTACKS):
            raise InputError(f"--access is {self.access!r}. Give full, scores, labels or transfer.")
        known = {} if self.attack is None else named_attacks()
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
