"""The record of a hardening run, as a saved model and result.json hold it."""

from typing import Annotated, Literal, NotRequired

from pydantic import Field
from typing_extensions import TypedDict

from redan.report.records import ResolvedRules, RunInputs

# A family of this many rows may lose at most this share of detection against the plain model.
PROTECTED_ROWS = 50
MAX_FAMILY_LOSS = 0.05
# A rate: the hits, and the rows in all.
Count = Annotated[list[int], Field(min_length=2, max_length=2)]


class CaughtCounts(TypedDict):
    detected: Count
    proven: Count


class AtEqualRate(CaughtCounts):
    # At each of the record's "asked" budgets.
    proven_at: NotRequired[list[Count]]
    # The detected share at the two ends of the threshold's own 95% interval.
    detected_range: NotRequired[list[float]]


class TrafficShares(TypedDict):
    """Shares of the rows as they occur: with their repeats, and by `--weight`."""

    false_positives: float
    detected: float
    proven: list[float]
    # On the training rows, which hold the commonest ones that were not held out.
    detected_in_training: float


class FamilyShares(TypedDict):
    """One family's held-out rows as they occur, at equal false positives."""

    name: str
    # Its rows in all the data, and its distinct held-out ones.
    rows: int
    held_out: int
    # Before and after, if it has held-out rows; and at the lowest budget, if some of them were audited.
    detected: NotRequired[list[float]]
    proven: NotRequired[list[float]]
    # Detection of the repeats among its training rows, where those are PROTECTED_ROWS or more.
    repeats_detected: NotRequired[list[float]]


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
    at_fpr: AtEqualRate
    # Release 0.2.0 has no key that is `NotRequired`. At each budget, the rows neither proven nor evaded:
    undecided: NotRequired[list[Count]]
    # Only where some rows weigh more than others.
    as_they_occur: NotRequired[TrafficShares]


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
    # The budgets that it was trained for. "budget" is the lowest. Unlimited is `rules.threat.UNLIMITED`.
    asked: NotRequired[list[float]]
    # What stands for "before", where a reader could be misled by it.
    caveat: NotRequired[str | None]
    # The benign rows that set the threshold, and the 95% interval of the false-positive rate that follows.
    threshold_rows: NotRequired[int]
    fpr_interval: NotRequired[list[float]]
    families: NotRequired[list[FamilyShares]]
    trials: list[MethodTrial]
    notes: list[str]


class HardeningSetting(TypedDict, total=False):
    """What a report needs and a saved model does not carry."""

    source: str
    rules: ResolvedRules
    # The options of the command that shape the model.
    wishes: list[str]
    inputs: RunInputs
    # Whether the saved model is a second fit, on all rows.
    refit: bool
    # The user's own model, and files of rows that neither model was to be fitted on.
    like: str | None
    test: list[str]


class HardeningResult(HardeningRecord, HardeningSetting):
    format: int
    kind: Literal["hardening"]
