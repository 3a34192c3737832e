"""The result.json of `redan scan lab`."""

from typing import Literal, NotRequired

from typing_extensions import TypedDict


class ProbeCase(TypedDict):
    """One probe's record from the sensor, beside the simulator's."""

    probe: str
    port: str
    payload: int
    real: dict[str, str | int]
    simulated: dict[str, str | int]


class NmapScan(TypedDict):
    scan: str
    timing: int
    ports: int
    seconds: float
    open_found: list[int]
    alerts: int
    ports_before_alert: int | None
    # On the bystander.
    other_alerts: int


class LiveAgentRun(TypedDict):
    seconds: float
    probes: int
    # For each episode, the share of probes not flagged.
    evasion: list[float]
    simulated_evasion: list[float]
    # The probes on which the lab and the simulator agree.
    same_verdict: int
    same_finding: int


class LabRecord(TypedDict):
    format: int
    kind: Literal["scan-lab"]
    sensor: str
    detector: str
    command: list[str]
    # One key for each experiment that ran.
    records: NotRequired[list[ProbeCase]]
    nmap: NotRequired[list[NmapScan]]
    agent: NotRequired[LiveAgentRun]
