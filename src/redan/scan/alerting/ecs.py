"""An alert in Elastic Common Schema. The alert itself stands under the custom field `redan`."""

from redan.scan.alerting.alerts import ScanAlert, iso_time

# The release against whose field list the tests check.
ECS_VERSION = "9.4.0"
# The numbers that Elastic's own rules give to low, medium and high.
_SEVERITY_NUMBERS = {"info": 0, "low": 21, "medium": 47, "high": 73}


def to_ecs(alert: ScanAlert) -> dict[str, object]:
    """The document for an alert, an update or a digest."""
    event: dict[str, object] = {
        "id": alert["id"],
        "kind": "alert",
        "category": ["intrusion_detection", "network"],
        "type": [{"open": "start", "closed": "end", "digest": "info"}[alert["status"]]],
        "action": alert["status"],
        "severity": _SEVERITY_NUMBERS[alert["severity"]],
        "dataset": "redan.watch",
    }
    document: dict[str, object] = {
        "@timestamp": alert["time"],
        "ecs": {"version": ECS_VERSION},
        "message": alert["summary"],
        "event": event,
        "observer": {"product": "Redan", "type": "ids"},
    }
    if "scans" in alert:
        addresses = [scan["source"] for scan in alert["scans"]]
    else:
        addresses = [str(alert["source"]), alert["target"], *alert.get("targets", ())]
        document["source"] = {"ip": alert["source"]}
        document["destination"] = {"ip": alert["target"], "port": alert["port"]}
        document["network"] = {"transport": alert["proto"]}
        document["rule"] = {"name": alert["reason"]}
    if "extent" in alert:
        event["start"] = iso_time(alert["extent"]["first"])
        event["end"] = iso_time(alert["extent"]["last"])
    return document | {"related": {"ip": list(dict.fromkeys(addresses))}, "redan": alert}
