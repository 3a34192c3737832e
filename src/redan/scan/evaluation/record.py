"""The result.json of `redan scan audit` and of `redan scan harden`."""

from typing import Annotated, Literal

from pydantic import Field
from typing_extensions import TypedDict

from redan.scan.scanners.attackers import ScanAttack

Attacks = Annotated[list[ScanAttack], Field(min_length=1)]


class ScanSetup(TypedDict):
    """The detector, and the scans that it was tried with."""

    version: str
    detector: str
    digest: str
    # The fields of `AlarmLimits`; None for a detector without a long memory.
    limits: dict[str, float] | None
    ports: int
    sources: Annotated[list[int], Field(min_length=1)]
    episodes: int
    seed: int
    # Of simulated benign traffic.
    days: int
    notes: list[str]


class ScanRecord(ScanSetup):
    format: int
    # The planners that may wait for hours, or spread over many hosts.
    unbounded: Attacks
    command: list[str]


class ScanAuditRecord(ScanRecord):
    kind: Literal["scan-audit"]
    attacks: Attacks
    # Per host and day.
    false_alarms: float
    revealed: list[list[str]]


class DetectorVariant(TypedDict):
    name: str
    attacks: Attacks
    false_alarms: float
    held_out_alerts: int


class ScanHardeningRecord(ScanRecord):
    kind: Literal["scan-hardening"]
    data: str
    # The rounds of retraining, and the one that was kept.
    rounds: int
    kept: int
    variants: list[DetectorVariant]
    # The saved detector's path.
    out: str
