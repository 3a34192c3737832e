"""The report of `redan scan harden`, whose baseline is the paper "Adversarial RL for Port-Scan Evasion"."""

from redan.core.text import plural
from redan.report.commands import flags, with_fresh_outputs
from redan.report.document import Bars, Block, Command, Document, Facts, Figures, Section, TextTable
from redan.scan.evaluation.audit_view import (
    SIMULATED,
    assumptions,
    attack_table,
    number,
    repeat_section,
    strongest_attack,
    unbounded_section,
)
from redan.scan.evaluation.record import ScanHardeningRecord

# The names of the first and the final detector among a result's "variants".
BEFORE = "The paper's detector"
AFTER = "Hardened"


def document(record: ScanHardeningRecord) -> Document:
    """The report for a hardening's result."""
    variants = {row["name"]: row for row in record["variants"]}
    sources = record["sources"]
    ports = {
        name: [strongest_attack(row["attacks"], count)["resolved"] for count in sources]
        for name, row in variants.items()
    }
    alarms = {name: f"{row['false_alarms']:.3f}" for name, row in variants.items()}
    verdict = (
        f"A scanner that knows the hardened detector maps {number(ports[AFTER][0] * sources[0])} of a host's "
        f"{record['ports']:,} ports before the first alarm; against the paper's detector it maps "
        f"{number(ports[BEFORE][0] * sources[0])}."
    )
    labels = [plural(count, "source") for count in sources]
    figures = Figures(
        [
            *(
                (number(new), f"ports per source with {label}; before, {number(old)}", None)
                for label, new, old in zip(labels[:3], ports[AFTER], ports[BEFORE], strict=False)
            ),
            (alarms[AFTER], f"false alarms per host and day, simulated; before, {alarms[BEFORE]}", None),
        ]
    )
    kept = f"Round {record['kept']} of {record['rounds']} is kept" if record["kept"] else "No round is kept"
    retraining = f"{kept}. A round is kept only if it adds no false alarm on the training traffic."
    lead: list[Block] = [
        figures,
        Facts([("Trained on", f"{record['data']}."), ("Retraining", retraining), *assumptions(record)]),
        Bars(labels, [(name, ports[name]) for name in (BEFORE, AFTER)], "Ports resolved per source"),
    ]
    ablation = TextTable(
        ("Detector", *(f"Ports, {label}" for label in labels), "False alarms", "Held-out alerts"),
        [
            (name, *map(number, ports[name]), alarms[name], f"{row['held_out_alerts']:,}")
            for name, row in variants.items()
        ],
        "Ports per source for the best fresh scanner; false alarms per host and day of the simulated office; "
        "alerts on the training data's held-out benign records.",
    )
    judges = [Section(name, [attack_table(variants[name]["attacks"])]) for name in (BEFORE, AFTER)]
    model = record["out"]
    steps = [
        Command(["redan", "watch", model, "conn.log"], "Run it on your own log:"),
        with_fresh_outputs(
            ["redan", "scan", "audit", model, *flags(out="audit")],
            "Attack it with every scanner:",
            run=record["digest"],
        ),
    ]
    sections = [
        Section("What each part buys", [ablation]),
        unbounded_section(record),
        Section("The fresh scanners", judges, folded=True),
        Section("What to do next", steps),
    ]
    subject = f"Hardening against port scans: {record['detector']}"
    terminal = [subject, verdict, *lead, *sections]
    return Document(subject, verdict, lead, [*sections, repeat_section(record)], terminal, brief=[SIMULATED])
