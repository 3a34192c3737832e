"""The report of `redan scan lab`, which tests the paper "Adversarial RL for Port-Scan Evasion"."""

from redan.core.text import percent, plural
from redan.report.document import Block, Command, Document, Facts, Lines, Section, Series, TextTable
from redan.scan.lab.record import LabRecord, LiveAgentRun, NmapScan, ProbeCase


def document(record: LabRecord) -> Document:
    """The report for a result. The first experiment's finding is its headline."""
    experiments = []
    if "nmap" in record:
        experiments.append(_nmap_section(record["nmap"]))
    if "records" in record:
        experiments.append(_records_section(record["records"]))
    if "agent" in record:
        experiments.append(_agent_section(record["agent"]))
    findings, sections = zip(*experiments, strict=True)
    facts = [
        ("Detector", record["detector"]),
        ("Sensor", f"{record['sensor']}, run on the packets at the target's interface"),
        (
            "Network",
            "Linux's own TCP, between two namespaces with no route out and no other traffic to speak of",
        ),
    ]
    repeat = Section("How to repeat this run", [Command(record["command"], "Timings will differ a little.")])
    return Document("Port-scan lab", findings[0], [*findings[1:], Facts(facts)], [*sections, repeat])


def _nmap_section(scans: list[NmapScan]) -> tuple[str, Section]:
    caught = sum(scan["alerts"] > 0 for scan in scans)
    others = sum(scan["other_alerts"] for scan in scans)
    rows = [
        (
            scan["scan"],
            f"-T{scan['timing']}",
            str(scan["ports"]),
            f"{scan['seconds']:.1f}",
            str(len(scan["open_found"])),
            str(scan["alerts"]),
            "no alert" if scan["ports_before_alert"] is None else str(scan["ports_before_alert"]),
        )
        for scan in scans
    ]
    head = ("scan", "timing", "ports", "seconds", "found open", "alerts", "ports before the alert")
    finding = f"The detector caught {caught} of {plural(len(scans), 'real nmap scan')}"
    finding += f", and raised {plural(others, 'alert')} on the ordinary client beside them."
    return finding, Section("nmap against the detector", [TextTable(head, rows)])


def _records_section(cases: list[ProbeCase]) -> tuple[str, Section]:
    differing = [case for case in cases if case["real"] != case["simulated"]]
    rows = [
        (case["probe"], case["port"], str(case["payload"]), name, str(real), str(case["simulated"][name]))
        for case in differing
        for name, real in case["real"].items()
        if real != case["simulated"][name]
    ]
    blocks: list[Block] = [
        "Each of the five probes, with each payload, went to an open, a closed and a filtered port. "
        "The state, and the packets and bytes each way, were compared."
    ]
    if rows:
        blocks.append(TextTable(("probe", "port", "payload", "field", "real", "simulated"), rows))
    finding = f"{len(cases) - len(differing)} of {len(cases)} simulated records equal the real ones."
    return finding, Section("The simulator against real TCP", blocks)


def _agent_section(run: LiveAgentRun) -> tuple[str, Section]:
    episodes = range(1, len(run["evasion"]) + 1)
    probes = run["probes"]
    lines = [
        Series("lab", episodes, run["evasion"]),
        Series("simulator, same moves", episodes, run["simulated_evasion"], dashed=True),
    ]
    facts = [
        ("Run", f"{plural(len(episodes), 'episode')}, {probes} probes, {run['seconds']:.0f} s"),
        ("Unflagged", f"{percent(run['evasion'][-1])} of the last episode's probes"),
        ("Same finding", f"{run['same_finding']} of {probes} probes told as much of their port as simulated"),
    ]
    note = (
        "The paper trains for 500 episodes. A run of a few shows that the loop works, not what can be learnt."
    )
    finding = (
        f"The simulator gave the lab's verdict on {run['same_verdict']} of a live agent's {probes} probes."
    )
    chart = Lines(lines, "episode", "probes not flagged", y_scale="share")
    return finding, Section("A DQN learning live", [Facts(facts), chart, note])
