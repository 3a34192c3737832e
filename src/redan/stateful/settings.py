"""The guard's options, and their validation."""

from dataclasses import dataclass
from typing import Annotated, Literal, TypeAlias

from pydantic import Field

from redan.core.validation import validate_fields

# Which rows the guard flags although the model passes them. It raises alerts in every mode.
#   none: no row. Any row that it flagged could be the only benign one, so no other mode bounds the false
#       positives for every model and every order of arrival.
#   known: exact copies of the known-bad rows.
#   client: also rows near a known-bad row, or near a flagged row of the same client.
#   all: also rows near another client's flagged row.
Block: TypeAlias = Literal["none", "known", "client", "all"]


@dataclass(frozen=True, kw_only=True)
class GuardSettings:
    """None of these is a secret: the guard is measured against attackers who know them."""

    block: Annotated[Block, Field(description="none, known, client or all")] = "none"
    # The most flagged rows that are remembered, and the most passed ones. With "client", for each client.
    memory: Annotated[int, Field(ge=1, le=10**7, description="a number of rows from 1 to 10,000,000")] = (
        100_000
    )
    # Scales the distance within which a flagged row makes another suspect.
    reach: Annotated[float, Field(ge=0, le=4, description="a factor from 0 to 4")] = 1.0
    # The mean number of seconds between two redraws of a moving-target pool.
    period: Annotated[float, Field(ge=1, le=1e9, description="a number of seconds, 1 or more")] = 3600.0

    def __post_init__(self) -> None:
        validate_fields(self)

    @property
    def blocks_suspects(self) -> bool:
        """Whether a verdict can depend on earlier queries."""
        return self.block in ("client", "all")
