"""The record of a hardening run, as a saved model and result.json hold it."""

from typing import Annotated, Literal

from pydantic import Field
from typing_extensions import TypedDict

from redan.report.records import ResolvedRules, RunInputs

# A rate: the hits, and the rows in all.
Count = Annotated[list[int], Field(min_length=2, max_length=2)]


class CaughtCounts(TypedDict):
    detected: Count
    proven: Count


class HeldOutFigures(TypedDict):
    description: str
    false_positives: Count
    detected: Count
    # At each of the record's "budgets".
    proven: list[Count]
    open: Count
    # On the malicious rows farthest from the training rows.
    far: CaughtCounts
    # With the threshold that `redan audit --fpr` takes on the held-out rows.
    at_fpr: CaughtCounts


class MethodTrial(TypedDict):
    method: str
    settings: dict[str, object]
    detected: float
    proven: float


class HardeningRecord(TypedDict):
    """What a saved model keeps under `recipe["report"]`."""

    budget: float
    fpr: float
    budgets: list[float]
    # The fewest 0/1 features in which a far row differs from a training row; None on numeric rows.
    distance: int | None
    before: HeldOutFigures
    after: HeldOutFigures
    trials: list[MethodTrial]
    notes: list[str]


class HardeningSetting(TypedDict, total=False):
    """What a report needs and a saved model does not carry."""

    source: str
    rules: ResolvedRules
    # The options of the command that shape the model.
    wishes: list[str]
    inputs: RunInputs


class HardeningResult(HardeningRecord, HardeningSetting):
    format: int
    kind: Literal["hardening"]
