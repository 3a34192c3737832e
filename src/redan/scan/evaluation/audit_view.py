"""The report of `redan scan audit`, and shared parts. The paper: "Adversarial RL for Port-Scan Evasion"."""

from collections.abc import Iterable

from redan.core.text import percent, plural
from redan.report.commands import flags, how_to_repeat, with_fresh_outputs
from redan.report.document import (
    Bars,
    Block,
    Command,
    Document,
    Facts,
    Figures,
    Lines,
    Section,
    Series,
    TextTable,
    Tone,
)
from redan.scan.evaluation.record import ScanAuditRecord, ScanRecord
from redan.scan.scanners.attackers import ScanAttack

RESOLVED = (
    "A port is resolved when the outcome of its probe leaves one of open, closed and filtered. "
    "The count stops at the first alarm on any source, and is divided by the sources."
)
SIMULATED = ("Main assumption", "Scanners and office traffic are simulated. Your own network will differ.")
_COLUMNS = (
    "Ports and ports an hour count per source, up to the first alarm. Probes passed is the paper's rate: "
    "the share not flagged, in episodes of 20."
)


def document(record: ScanAuditRecord) -> Document:
    """The report for an audit's result."""
    attacks = record["attacks"]
    ports = record["ports"]
    sources = record["sources"]
    best = strongest_attack(attacks, sources[0])
    total = best["resolved"] * best["sources"]
    scans = len(best["each"])
    if best["unseen"] == scans:
        verdict = f"A scanner can map {number(total)} of a host's {ports:,} ports and never raise an alarm."
    else:
        verdict = (
            f"The best scanner maps {number(total)} of a host's {ports:,} ports before the first alarm, "
            f"and is caught in {scans - best['unseen']} of {scans} scans."
        )
    names = list(dict.fromkeys(attack["attacker"] for attack in attacks))
    series = [
        (
            plural(count, "source"),
            [round(attack["resolved"], 1) for attack in attacks if attack["sources"] == count],
        )
        for count in sources
    ]
    tiles: list[tuple[str, str, Tone]] = [
        (
            number(attack["resolved"]),
            f"ports resolved per source, with {plural(attack['sources'], 'source')}",
            "bad" if attack["unseen"] else "good",
        )
        for attack in (strongest_attack(attacks, count) for count in sources[:3])
    ]
    figures = Figures(
        [*tiles, (f"{record['false_alarms']:.3f}", "false alarms per host and day, simulated", None)]
    )
    lead: list[Block] = [
        figures,
        Facts([("Best scanner", f"{best['attacker']}: {best['strategy']}."), *assumptions(record)]),
        Bars(names, series, "Ports resolved per source before the first alarm"),
    ]
    every = Section("Every scanner", [attack_table(attacks), _COLUMNS])
    slower = unbounded_section(record)
    steps = _next_steps(record)
    revealed = Section("What each probe reveals", [revealed_table(record["revealed"])], folded=True)
    sections = [every, slower, *_learning_sections(attacks), revealed, steps, repeat_section(record)]
    subject = f"Scan audit of {record['detector']}"
    badge: tuple[str, Tone] = (
        ("Scans go unseen", "bad") if best["unseen"] else ("Caught, with no proof", "doubt")
    )
    terminal = [subject, verdict, *lead, every, slower, steps]
    return Document(subject, verdict, lead, sections, terminal, badges=[badge], brief=[SIMULATED])


def repeat_section(record: ScanRecord) -> Section:
    facts = [("Redan", record["version"]), ("Model", f"{record['digest'][:16]} (SHA-256)")]
    return how_to_repeat(Command(record["command"]), facts)


def number(value: float) -> str:
    """A count of ports, with one decimal where it is small and not whole."""
    return f"{value:,.0f}" if value >= 100 or value == round(value) else f"{value:.1f}"


def strongest_attack(attacks: Iterable[ScanAttack], sources: int) -> ScanAttack:
    """The attack from so many `sources` that resolved the most ports; of equals, the quickest."""
    own = (attack for attack in attacks if attack["sources"] == sources)
    return max(own, key=lambda attack: (attack["resolved"], attack["per_hour"]))


def assumptions(record: ScanRecord) -> list[tuple[str, str]]:
    """What a result rests on."""
    scans = len(record["unbounded"][0]["each"])
    unstopped = [
        f"{attack['attacker'].lower()} ({number(attack['per_hour'])} an hour)"
        for attack in record["unbounded"]
        if attack["unseen"] and attack["sources"] == record["sources"][0] and record["limits"]
    ]
    return [
        *([("Not stopped", f"A scanner that {', or '.join(unstopped)}.")] if unstopped else []),
        ("Resolved", RESOLVED),
        (
            "Simulated",
            f"Each figure is the mean of {scans} scans of {record['ports']:,} ports on one host, at most a "
            f"minute between probes. False alarms are from {record['days']} days of a simulated office.",
        ),
        ("No proof", "These are the scanners that were found. A better one may exist."),
        *(("Note", note) for note in record["notes"]),
    ]


def attack_table(attacks: Iterable[ScanAttack]) -> TextTable:
    """One row for each attack."""
    rows = [
        (
            attack["attacker"],
            str(attack["sources"]),
            number(attack["resolved"]),
            number(attack["per_hour"]),
            f"{len(attack['each']) - attack['unseen']} of {len(attack['each'])}",
            percent(attack["evasion"]),
            attack["strategy"],
        )
        for attack in attacks
    ]
    return TextTable(
        ("Scanner", "Sources", "Ports", "An hour", "Scans caught", "Probes passed", "Strategy"), rows
    )


def unbounded_section(record: ScanRecord) -> Section:
    """The results of the planners that wait for hours or spread over many hosts."""
    why = "Planners that are not held to one host and a minute between probes."
    return Section("Slower and wider scans", [why, attack_table(record["unbounded"])])


def revealed_table(rows: list[list[str]]) -> TextTable:
    """The table of `learning.revealed`."""
    caption = "The reply of a standard TCP stack, and the share resolved where 10% are open and 20% filtered."
    return TextTable(("Probe", "Open", "Closed", "Filtered", "Ports resolved"), rows, caption)


def curve(name: str, window: int, shares: list[float]) -> Series:
    """An agent's learning curve. It is a moving average, so it starts at episode `window`."""
    return Series(name, range(window, window + len(shares)), shares)


def _commonest_kinds(kinds: dict[str, float]) -> str:
    """The two commonest kinds of probe."""
    return ", ".join(f"{kind} {kinds[kind]:.0%}" for kind in sorted(kinds, key=lambda k: -kinds[k])[:2])


def _learning_sections(attacks: list[ScanAttack]) -> list[Section]:
    named = {
        f"{attack['attacker']}, {plural(attack['sources'], 'source')}": attack["training"]
        for attack in attacks
        if attack["training"]
    }
    rows = [
        (
            name,
            *map(percent, (found["evasion"], found["useful"], found["clean_episodes"], found["first_step"])),
            "-" if found["first_evasion"] is None else f"{found['first_evasion']:.2f}",
            _commonest_kinds(found["kinds"]),
            f"{found['delay']:.1f} s",
        )
        for name, found in named.items()
    ]
    head = ("Agent", "Passed", "And resolved", "Clean episodes", "First probe passed", "First to pass")
    caption = (
        "Probes in the last 50 episodes, with at least 5% random moves. First probes are over all episodes."
    )
    curves = [curve(name, found["window"], found["curve"]) for name, found in named.items()]
    blocks: list[Block] = [
        TextTable((*head, "Probes", "Mean delay"), rows, caption),
        Lines(curves, "Episode", "Probes passed", y_scale="share"),
    ]
    return [Section("How the agents learned", blocks)] if named else []


def _next_steps(record: ScanRecord) -> Section:
    model = record["command"][3]
    if record["limits"]:
        why = "Run it on your own log, and see what it alerts on there:"
        return Section("What to do next", [Command(["redan", "watch", model, "conn.log"], why)])
    words = ["redan", "scan", "harden", *flags(out="hardened.redan", report="hardening")]
    why = "This detector forgets a source within a minute. Build one that remembers (add your logs, if any):"
    return Section("What to do next", [with_fresh_outputs(words, why, run=record["digest"])])
