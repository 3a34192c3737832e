"""Alerts: the JSON that `redan watch` writes for a scan, and the history of those written before."""

import json
from collections import deque
from collections.abc import Iterable
from contextlib import suppress
from datetime import UTC, datetime
from typing import NotRequired, TypedDict

import numpy as np

from redan.scan.detection.memory import QUIET_SECONDS, Reason, last_ports
from redan.scan.records import ConnState, Proto, address_text

# How the line of an alert starts, as a regular expression. Zeek's own JSON has no space and no "time".
LINE_START = rb'\{"ts": [\d.e+]+, "time": "'
# Only so many of the latest alerts in a history are remembered, which bounds the memory.
_MAX_HISTORY = 50_000


class AlertEvidence(TypedDict):
    """Why a connection raised an alarm."""

    state: str
    score: float
    # The source's "flows", "hosts" and "ports" in the last 60 s.
    last_minute: dict[str, int]
    # For a hardened detector: the failed first contacts, the time of the first, and the ports of the last
    # four.
    failures: NotRequired[int]
    since: NotRequired[float]
    last_ports: NotRequired[list[int]]


class ScanAlert(TypedDict):
    """One scan, described by the connection that raised its first alarm."""

    ts: float
    time: str
    source: str
    target: str
    port: int
    proto: str
    reason: str
    summary: str
    evidence: AlertEvidence


def alert_for(record: np.void, verdict: np.void) -> ScanAlert:
    """The alert for a connection record and its `memory.VERDICT`."""
    source = address_text(record["source"], record["source_high"])
    target = address_text(record["target"], record["target_high"])
    ts = float(record["ts"])
    port = int(record["port"])
    failures = int(verdict["failures"])
    evidence = AlertEvidence(
        state=ConnState(record["state"]).name,
        score=float(verdict["score"]),
        last_minute=dict(zip(("flows", "hosts", "ports"), verdict["minute"].tolist(), strict=True)),
    )
    if failures:
        evidence["failures"] = failures
        evidence["since"] = float(verdict["since"])
        evidence["last_ports"] = last_ports(verdict)
    reason = Reason(verdict["reason"])
    behaviour = {
        Reason.SCORE: f"made a connection to {target} that the classifier takes for a probe",
        Reason.PORTS: f"tried {failures} ports of {target} in vain",
        Reason.WALK: f"failed at {failures} first contacts, with few successes between",
        Reason.SWEEP: f"tried port {port} of {failures} hosts in vain",
        Reason.SUBNET: f"tried {failures} ports in vain on hosts in the subnet of {target}",
        Reason.TARGET: f"tried {failures} ports of {target} in vain, and other sources tried more",
    }[reason]
    return ScanAlert(
        ts=ts,
        time=datetime.fromtimestamp(ts, UTC).isoformat(timespec="microseconds"),
        source=source,
        target=target,
        port=port,
        proto=Proto(record["proto"]).name.lower(),
        reason=reason.name.lower(),
        summary=f"{source} {behaviour}.",
        evidence=evidence,
    )


class AlertHistory:
    """The alerts in an earlier run's output, so that a restart does not repeat them."""

    def __init__(self, lines: Iterable[bytes] = ()) -> None:
        self._times_by_source: dict[str, list[float]] = {}
        for line in deque(lines, _MAX_HISTORY):
            # A crash may have cut a line short.
            with suppress(ValueError, TypeError, KeyError, RecursionError, OverflowError):
                alert = json.loads(line)
                self._times_by_source.setdefault(alert["source"], []).append(float(alert["ts"]))

    def __contains__(self, alert: ScanAlert) -> bool:
        """Whether the same scan has had its alert."""
        earlier = self._times_by_source.get(alert["source"], ())
        return any(abs(alert["ts"] - ts) < QUIET_SECONDS for ts in earlier)
