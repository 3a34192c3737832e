"""The commands that a report ends with."""

import math
import os
from typing import Any

from redan.report.document import Block, Command, Facts, Section
from redan.report.folder import Record


def inputs(model: Any, X: Any, family: str | None = None, **options: Any) -> Record:
    """What a record needs beside its settings for the run to be repeated. An object in memory is None."""
    files = [path_of(part) for part in (X if isinstance(X, list | tuple) and 0 < len(X) <= 1000 else [X])]
    paths = {"model": path_of(model), "data": files if all(files) else None}
    return paths | {"family": family, "options": flags(**options)}


def path_of(given: Any) -> str | None:
    """A path as a command can take it."""
    if not isinstance(given, str | os.PathLike):
        return None
    path = os.fsdecode(given)
    return os.path.join(".", path) if path.startswith("-") else path


def flags(**options: Any) -> list[str]:
    """Keywords as a command's options. Those that are None or False are left out."""
    words = []
    for name, given in options.items():
        flag = f"--{name.replace('_', '-')}"
        for value in given if isinstance(given, list | tuple) else [given]:
            if value is True:
                words.append(flag)
            elif value is not None and value is not False:
                words += [flag, repr(value).removesuffix(".0") if isinstance(value, float) else str(value)]
    return words


def rules_word(source: str) -> str | None:
    """What --rules was given, from the name that the rules go by."""
    if source.startswith("no rules ("):
        return None
    if source.startswith("the ") and source.endswith(" preset"):
        return source.split()[1]
    return "RULES" if source == "the rules" else path_of(source)


def audit_command(record: Record, why: str = "", **changes: Any) -> Command:
    """The command that gave an audit's record, with some options changed."""
    given = record.get("inputs", {})
    options = {
        "rules": rules_word(record["rules"]["source"]),
        "budget": record["budget"],
        "threshold": record["threshold"] if record["threshold_from"] == "given" else None,
        "access": None if record["access"] == "full" else record["access"],
        **{name: record[name] for name in ("fpr", "queries", "attack", "limit", "require")},
        "fingerprint": bool(record["fingerprint"]),
        "guard": record.get("guard"),
        "effort": None if record["effort"] == 1 else record["effort"],
        "seed": record["seed"] or None,
        "family": given.get("family"),
    }
    files = [given.get("model") or "MODEL", *(given.get("data") or ["DATA"])]
    return Command(["redan", "audit", *files, *given.get("options", ()), *flags(**options | changes)], why)


def next_steps(record: Record) -> Section:
    """What an audit's findings call for, the most pressing first."""
    summary, given = record["summary"], record.get("inputs", {})
    steps: list[Block] = []
    if record["threshold_from"] == "assumed" and summary["benign"]:
        why = "The threshold was assumed. Give your own with --threshold, or set it by false positives:"
        steps.append(audit_command(record, why, fpr=0.01))
    if record["access"] != "full" or record["attack"]:
        why = "This attacker proves nothing. With the model's file, search every edit that the rules allow:"
        command = audit_command(record, why, access=None, queries=None, attack=None, guard=None)
        if "://" in command.words[2]:
            local = record | {"inputs": given | {"model": None}}
            command = audit_command(local, why, access=None, queries=None, attack=None)
        steps.append(command)
    elif summary["open"] > summary["unscored"]:
        why = "Open rows are not safe. Search ten times as long, to decide more of them:"
        steps.append(audit_command(record, why, effort=min(10 * record["effort"], 1e6)))
    if summary["evaded"] or summary["missed"]:
        words = ["redan", "harden", *(given.get("data") or ["DATA"]), *given.get("options", ())]
        rules, budget = rules_word(record["rules"]["source"]), record["budget"]
        words += flags(
            rules=rules, budget=budget, fpr=record["fpr"] or 0.01, out="hardened.redan", report="hardening"
        )
        why = "Train a detector against these rules, best on all your labelled rows, and compare it:"
        if given.get("family"):
            why = f"Make sure that {given['family']!r} is not among its features. {why}"
        steps.append(Command(words, why))
    if floor := math.floor(100 * summary["proven_share"]) / 100:
        why = "Keep what is proven. In CI, this exits with 1 when a new model falls below it:"
        assumed = {"threshold": record["threshold"]} if record["threshold_from"] == "assumed" else {}
        steps.append(audit_command(record, why, require=max(floor, record["require"] or 0), **assumed))
    return Section("What to do next", steps or [audit_command(record, "Audit more rows:", limit=None)])


def repeating(command: Command, facts: list[tuple[str, str]]) -> Section:
    """A report's last section."""
    blanks = [word for word in ("MODEL", "DATA", "RULES") if word in command.words]
    why = "The same files, options and seed give the same result."
    why += f" Put your files in place of {' and '.join(blanks)}, which the result does not name." * bool(
        blanks
    )
    return Section(
        "How to repeat this run", [Command(command.words, why), *([Facts(facts)] if facts else [])]
    )
