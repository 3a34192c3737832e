"""The JSON that `redan watch` writes: a scan's alert, its closing update, and the digest."""

import hashlib
from datetime import UTC, datetime
from typing import Literal, NotRequired, TypedDict

import numpy as np

from redan.core.text import plural
from redan.scan.alerting.settings import Severity, WatchSettings
from redan.scan.detection.verdicts import Reason, last_ports
from redan.scan.records import ConnState, Proto, Records, address_text

# An alert cites the sensor's ids of so many records: the one that raised it, and the last before that.
_CITED_RECORDS = 10


class AlertEvidence(TypedDict):
    """Why a connection raised an alarm."""

    state: str
    score: float
    # For a scan detector: the source's "flows", "hosts" and "ports" in the last 60 s.
    last_minute: NotRequired[dict[str, int]]
    # For a hardened one: the first contacts that added up, the time of the first, and the ports of the last
    # four.
    failures: NotRequired[int]
    since: NotRequired[float]
    last_ports: NotRequired[list[int]]


class ScanExtent(TypedDict):
    """The source's connections that failed or raised an alarm, from before the alert to the scan's end."""

    first: float
    last: float
    connections: int
    hosts: int
    ports: int
    # False if some were dropped to bound the memory. The counts are then lower bounds.
    complete: bool


class DigestEntry(ScanExtent):
    """One scan in a digest."""

    source: str
    target: str
    severity: Severity


class ScanAlert(TypedDict):
    """One line of output. An update repeats its alert's id and fields, under the time of the last probe."""

    ts: float
    time: str
    id: str
    status: Literal["open", "closed", "digest"]
    severity: Severity
    # None in a digest, which has `scans` in place of the fields of one connection.
    source: str | None
    summary: str
    target: NotRequired[str]
    port: NotRequired[int]
    proto: NotRequired[str]
    reason: NotRequired[str]
    evidence: NotRequired[AlertEvidence]
    record_ids: NotRequired[list[str]]
    # In an update. `targets` has the hosts whose ports were scanned, and then some of the others.
    extent: NotRequired[ScanExtent]
    targets: NotRequired[list[str]]
    scans: NotRequired[list[DigestEntry]]


def iso_time(ts: float) -> str:
    """Seconds since 1970 in ISO 8601."""
    return datetime.fromtimestamp(ts, UTC).isoformat(timespec="microseconds")


def _stable_id(*parts: object) -> str:
    return hashlib.sha256(" ".join(map(str, parts)).encode()).hexdigest()[:16]


def opening_alert(probes: Records, verdict: np.void, settings: WatchSettings) -> ScanAlert:
    """The alert for a source's `probes` so far, of which the last has this `verdict`."""
    record = probes[-1]
    source = address_text(record["source"], record["source_high"])
    target = address_text(record["target"], record["target_high"])
    ts = float(record["ts"])
    port = int(record["port"])
    reason = Reason(verdict["reason"])
    count = int(verdict["failures"])
    evidence = AlertEvidence(state=ConnState(record["state"]).name, score=float(verdict["score"]))
    if reason != Reason.MODEL:
        minute = verdict["minute"].tolist()
        evidence["last_minute"] = dict(zip(("flows", "hosts", "ports"), minute, strict=True))
    if count:
        evidence["failures"] = count
        evidence["since"] = float(verdict["since"])
        evidence["last_ports"] = last_ports(verdict)
    on_target = probes[probes["target"] == record["target"]]
    if reason in (Reason.PORTS, Reason.TARGET) and len(on_target) >= count:
        # Two kinds of probe on one port are two first contacts.
        count = min(count, len(set(on_target[["proto", "port"]].tolist())))
    behaviour = {
        Reason.SCORE: f"made a connection to {target} that the classifier takes for a probe",
        Reason.MODEL: f"made a connection to {target} that the model flags",
        Reason.PORTS: f"tried {count} ports of {target} in vain",
        Reason.WALK: f"failed at {count} first contacts, with few successes between",
        Reason.SWEEP: f"tried port {port} of {count} hosts in vain",
        Reason.SUBNET: f"failed at {count} first contacts in the subnet of {target}",
        Reason.TARGET: f"tried {count} ports of {target} in vain, where many more have failed lately",
        Reason.ANSWERED: f"reached port {port} of {count} hosts in the subnet of {target}",
    }[reason]
    scanner = f"{address_text(0, record['source_high'])}/64" if verdict["shared"] else source
    return ScanAlert(
        ts=ts,
        time=iso_time(ts),
        id=_stable_id(source, ts),
        status="open",
        severity=settings.severity(source),
        source=source,
        target=target,
        port=port,
        proto=Proto(record["proto"]).name.lower(),
        reason=reason.name.lower(),
        summary=f"{scanner} {behaviour}.",
        evidence=evidence,
        record_ids=[uid.decode(errors="replace") for uid in probes["uid"][-_CITED_RECORDS:] if uid],
    )


def closing_update(alert: ScanAlert, extent: ScanExtent, targets: list[str]) -> ScanAlert:
    """The update that ends `alert`."""
    at_least = "" if extent["complete"] else "at least "
    summary = (
        f"In all, {alert['summary'].split()[0]} made {at_least}{plural(extent['connections'], 'connection')} "
        f"to {plural(extent['ports'], 'port')} on {plural(extent['hosts'], 'host')}."
    )
    update = alert.copy()
    update.update({"ts": extent["last"], "time": iso_time(extent["last"]), "status": "closed"})
    update.update({"summary": summary, "extent": extent, "targets": targets})
    return update


def digest(ts: float, period_end: float, part: int, scans: list[DigestEntry]) -> ScanAlert:
    """One `part` of a period's digest, with the largest scans first."""
    sources = len({scan["source"] for scan in scans})
    return ScanAlert(
        ts=ts,
        time=iso_time(ts),
        id=_stable_id("digest", period_end, part),
        status="digest",
        severity="low",
        source=None,
        summary=f"Digest of {plural(len(scans), 'alert')} on {plural(sources, 'outside or allowed source')}.",
        scans=sorted(scans, key=lambda scan: -scan["connections"]),
    )
