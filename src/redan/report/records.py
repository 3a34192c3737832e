"""The result.json of an audit, and the parts that other results share. docs/reports.md explains the keys.

A key is NotRequired if only some runs write it, or if an earlier release did not.
"""

from collections.abc import Sequence
from typing import Annotated, Literal, NotRequired

from pydantic import Field
from typing_extensions import TypedDict


class RunInputs(TypedDict):
    """The files and reading options of a run. What was given as an object in memory is None."""

    model: str | None
    data: list[str] | None
    family: str | None
    options: list[str]
    # What --rules takes: a preset's name, a path, "RULES" for rules in memory, or None where none apply.
    rules: NotRequired[str | None]
    held_out: NotRequired[str | None]


class FeatureRule(TypedDict):
    names: list[str]
    allow: Literal["increase", "decrease", "both"]
    price: float
    flat_price: NotRequired[float]
    binary: bool
    integer: NotRequired[bool]
    min: NotRequired[float]
    max: NotRequired[float]
    says: NotRequired[list[str]]


class ActionRule(TypedDict):
    name: str
    price: NotRequired[float]
    flat_price: NotRequired[float]
    integer: NotRequired[bool]
    max: NotRequired[float]
    says: NotRequired[str]


class ResolvedRules(TypedDict):
    """The keys of `redan.rules.resolve.as_resolved` that reports read."""

    source: str
    combine: Literal["sum", "max", "l2"]
    constraints: list[str]
    features: list[FeatureRule]
    one_hot: NotRequired[list[dict[str, list[str]]]]
    actions: NotRequired[list[ActionRule]]
    terms: NotRequired[dict[str, str]]
    derived: NotRequired[dict[str, str]]
    derived_ranges: NotRequired[list[str]]


class StatusCounts(TypedDict):
    malicious: int
    missed: int
    evaded: int
    proven: int
    open: int


class FamilyCounts(StatusCounts):
    name: str
    median: float | None


class EditUse(TypedDict):
    name: str
    change: str
    evasions: int


class ExampleEvasion(TypedDict):
    row: int
    cost: float
    says: str


class FreezingTrial(TypedDict):
    frozen: list[str]
    evaded: int
    proven: int
    open: int
    extra_cost: float | None


class Freezing(TypedDict):
    rows: int
    trials: list[FreezingTrial]


class ReliedColumn(TypedDict):
    name: str
    step: float
    broken: int


class Reliance(TypedDict):
    """Of `rows` sampled proven rows, at least `broken` are evaded if one frozen column may move by a step."""

    rows: int
    broken: int
    columns: list[ReliedColumn]


class Check(TypedDict):
    """One requirement of a release gate, with its finding as a sentence."""

    name: str
    met: bool
    says: str


class WorseFamily(TypedDict):
    """Each list is the count in the baseline, and then in this audit."""

    name: str
    malicious: int
    detected: list[int]
    kept: list[int]


class WorseRow(TypedDict):
    row: int
    before: str
    after: str


class Worse(TypedDict):
    """What got worse since the baseline. `rows` holds the first of `row_count`."""

    families: list[WorseFamily]
    rows: list[WorseRow]
    row_count: int


class QueryPoint(TypedDict):
    queries: int
    evaded: int
    evasion_rate: float | None
    mean_cost: float | None


class QuerySpending(TypedDict):
    limit: int
    spent: int
    mean_to_evade: float | None
    referee: int
    curve: Annotated[list[QueryPoint], Field(min_length=1)]


class MeanChances(TypedDict):
    detected: float | None
    evaded: float | None
    false_positive: float | None
    interval: NotRequired[list[float]]


class QuerySummary(TypedDict, total=False):
    """What an attacker with limited access, or a model that answers at random, adds to the summary."""

    queries: QuerySpending
    mean_chances: MeanChances


class AuditSummary(StatusCounts, QuerySummary):
    detected: int
    # The detected rows whose cheapest evasion is known.
    exact: int
    evasion_rate: float | None
    proven_share: float
    assured_share: NotRequired[float]
    # The true median cost over the detected rows lies between these. None is infinite, or undefined.
    median_lower: float | None
    median_upper: float | None
    benign: int
    false_positives: int
    features: list[EditUse]
    examples: list[ExampleEvasion]
    frozen: list[str]
    unscored: int
    broke_constraints: int
    families: NotRequired[list[FamilyCounts]]
    freezing: NotRequired[Freezing]
    reliance: NotRequired[Reliance]
    # Positions among the benign rows, for pairing with a baseline's.
    flagged_benign: NotRequired[list[int]]
    # On a sample of the rows, against an attacker who may either spend the budget or add without limit.
    padding: NotRequired[StatusCounts]


class CurvePoint(TypedDict):
    budget: float
    proven: float
    unbroken: float


class AuditedModel(TypedDict):
    description: str
    notes: list[str]
    # Why the model could not be converted, if it could not.
    no_form: str | None
    moves: NotRequired[bool]


class AuditedData(TypedDict):
    source: str
    malicious: int
    benign: int
    skipped: dict[str, int]
    notes: list[str]
    is_training_data: NotRequired[bool]


class Digests(TypedDict):
    model: str
    data: str
    columns: NotRequired[str]
    source: NotRequired[str]
    rules: NotRequired[str]


class FingerprintRecord(TypedDict):
    nature: Literal["static", "dynamic", "hybrid"]
    queries: int
    probes: int
    changed: int
    query_budget: int | None
    query_budget_range: Sequence[int] | None


class DisagreementRecord(TypedDict):
    row: int
    edits: str | None
    flagged: bool


class OutsideCheckRecord(TypedDict):
    rows: int
    disagreement: DisagreementRecord | None


class AuditHeader(TypedDict):
    """The keys that are settled before the search."""

    format: int
    kind: Literal["audit"]
    budget: float
    threshold: float
    fpr: float | None
    attack: str | None
    limit: int | None
    require: float | None
    require_detected: NotRequired[float | None]
    require_fpr: NotRequired[float | None]
    baseline: NotRequired[str | None]
    tolerance: NotRequired[float]
    effort: float
    seed: int
    access: str
    queries: int | None
    threshold_from: Literal["given", "model", "assumed", "fpr"]
    digests: Digests
    rules: ResolvedRules


class AuditRecord(AuditHeader):
    fingerprint: FingerprintRecord | None
    model: AuditedModel
    data: AuditedData
    outside_check: NotRequired[OutsideCheckRecord | None]
    versions: dict[str, str]
    summary: AuditSummary
    curve: Annotated[list[CurvePoint], Field(min_length=1)]
    time_limit: NotRequired[float | None]
    stopped_early: NotRequired[bool]
    # One for each requirement that was set.
    checks: NotRequired[list[Check]]
    worse: NotRequired[Worse]
    guard: NotRequired[bool]
    block: NotRequired[str]
    inputs: NotRequired[RunInputs]


class EvadedRow(TypedDict):
    """What a report reads of an evaded row's line in rows.jsonl. An edit to None empties the cell."""

    row: int
    upper: float
    edits: dict[str, float | str | None]
    old: NotRequired[dict[str, float | str | None]]
