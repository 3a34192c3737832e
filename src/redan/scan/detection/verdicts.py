"""The limits of a scan detector's tallies, and its verdict on one record."""

import math
from dataclasses import astuple, dataclass, replace
from enum import IntEnum
from typing import Self

import numpy as np

# A scan is over after this long without an alarm.
QUIET_SECONDS = 3600.0
# Why a record raised an alarm: its score alone, the tally that `AlarmLimits` has under the same name, or
# the verdict of a flow model.
Reason = IntEnum("Reason", "NONE SCORE PORTS WALK SWEEP SUBNET TARGET ANSWERED MODEL", start=0)


@dataclass(frozen=True)
class AlarmLimits:
    """When failed first contacts make an alarm. A limit of 0 is switched off.

    A failure weighs 1, plus `boost` times the classifier's score. The field names are part of the file
    format.
    """

    # One source on one host. No success takes any away, so cover traffic is of no use.
    ports: float = 10.0
    # One source anywhere, less `credit` for each first contact that succeeds: Threshold Random Walk,
    # started again at each benign verdict.
    walk: float = 24.0
    # The same walk for one source and one port.
    sweep: float = 12.0
    # The ports that failed on one host, whoever tried them. Past it, half of `ports` is enough.
    target: float = 24.0
    boost: float = 1.0
    credit: float = 1.0
    # Each source's limits are lowered by a secret share of at most this.
    jitter: float = 0.2
    # The weight that is forgotten in an hour.
    leak: float = 1.0
    # One source on the hosts of one /24. Like `ports`, no cover takes any away. It leaks faster.
    subnet: float = 32.0
    # The ports that one source fails on at one host, with no day's pause. It is a plain count that neither
    # leaks nor depends on the classifier.
    daily: float = 10.0
    # The hosts of one /24 that answer one source on one port. It leaks like `subnet`.
    answered: float = 64.0

    def __post_init__(self) -> None:
        if not all(math.isfinite(value) and value >= 0 for value in astuple(self)) or self.jitter >= 1:
            raise ValueError("a limit is negative or not finite, or the jitter is not below 1")

    def scaled(self, factor: float) -> Self:
        """Every tally's limit times `factor`."""
        names = ("ports", "walk", "sweep", "target", "subnet", "daily", "answered")
        return replace(self, **{name: getattr(self, name) * factor for name in names})


# What the detector says of one record.
VERDICT = np.dtype(
    [
        ("score", "f8"),  # The classifier's.
        ("pressure", "f8"),  # The fullest tally that the record added to, as a share of its limit.
        ("since", "f8"),  # That tally's first failure,
        ("trail", "i8"),  # its last four ports, 16 bits each,
        ("failures", "i4"),  # and its number of failures.
        ("minute", "i4", 3),  # The source's flows, hosts and ports in the last 60 s.
        ("reason", "u1"),
        ("alarm", "?"),
        ("first", "?"),  # Whether the alarm opens a scan: its source had none for QUIET_SECONDS.
        ("shared", "?"),  # Whether the tally is that of the source's IPv6 /64.
        ("failed", "?"),  # Whether the connection came to nothing, be it a first contact or a retry.
        ("answered", "?"),  # Whether it is a first contact that counts towards `AlarmLimits.answered`.
    ],
    align=True,
)


def last_ports(verdict: np.void) -> list[int]:
    """The ports of a verdict's last failures, at most four, the latest last."""
    ages = reversed(range(min(int(verdict["failures"]), 4)))
    return [int(verdict["trail"]) >> 16 * age & 0xFFFF for age in ages]
