"""The commands that a report ends with: what to do next, and how to repeat the run."""

import hashlib
import json
import math
import os
from collections.abc import Sequence
from pathlib import PurePath

from redan.core.limits import UNLIMITED
from redan.report.document import NEXT_STEPS, Block, Command, Facts, Section
from redan.report.records import AuditRecord, RunInputs
from redan.report.terminal import assured_share, is_service, requirement_met

# The options that name a file or folder to write.
_OUTPUT_OPTIONS = ("--out", "--report", "--test-out", "--export")
# What stands in a command for a file that the record does not name.
_PLACEHOLDERS = ("MODEL", "DATA", "RULES")
# For a command that changes the sample, the budget or the attacker, which a baseline must share.
_NO_BASELINE = {"baseline": None, "tolerance": None}
# For a record without "inputs": that of a saved model, or of release 0.1.0.
NO_INPUTS = RunInputs(model=None, data=None, family=None, options=[])


def path_of(given: object) -> str | None:
    """A path as a command can take it, or None for anything but a path."""
    if not isinstance(given, str | os.PathLike):
        return None
    path = os.fsdecode(given)
    return os.path.join(".", path) if path.startswith("-") else path


def flags(**options: object) -> list[str]:
    """Keywords as a command's options. Those that are None or False are left out."""
    words = []
    for name, given in options.items():
        flag = f"--{name.replace('_', '-')}"
        for value in given if isinstance(given, list | tuple) else [given]:
            if value is True:
                words.append(flag)
            elif name == "budget" and value == UNLIMITED:
                words += [flag, "inf"]
            elif value is not None and value is not False:
                words += [flag, repr(value).removesuffix(".0") if isinstance(value, float) else str(value)]
    return words


def with_fresh_outputs(words: Sequence[str], why: str = "", *, run: object = None) -> Command:
    """A command whose outputs have fresh names, so that pasting it replaces no other command's output.

    Each name gains a digest of the command and of `run`: any JSON that identifies the files it reads.
    """
    tag = hashlib.sha256(json.dumps([words, run], sort_keys=True).encode()).hexdigest()[:6]
    renamed = list(words)
    for at, option in enumerate(words[:-1]):
        if option in _OUTPUT_OPTIONS:
            stem, dot, suffixes = PurePath(words[at + 1]).name.partition(".")
            renamed[at + 1] = os.path.join(os.path.dirname(words[at + 1]), f"{stem}-{tag}{dot}{suffixes}")
    return Command(renamed, why)


def audit_command(record: AuditRecord, why: str = "", **changes: object) -> Command:
    """The command that gave an audit's record, with some options changed."""
    given = record.get("inputs", NO_INPUTS)
    # In release 0.2.0 a guard always blocked.
    block = record.get("block", "all")
    options = {
        "rules": given.get("rules", "RULES"),
        "budget": record["budget"],
        "threshold": record["threshold"] if record["threshold_from"] == "given" else None,
        "access": None if record["access"] == "full" else record["access"],
        **{name: record.get(name) for name in ("fpr", "queries", "attack", "limit", "require")},
        **{name: record.get(name) for name in ("require_detected", "require_fpr", "baseline", "time_limit")},
        "tolerance": record.get("tolerance") if record.get("baseline") else None,
        "fingerprint": bool(record["fingerprint"]),
        "guard": record.get("guard"),
        "block": block if record.get("guard") and block != "none" else None,
        "effort": None if record["effort"] == 1 else record["effort"],
        "seed": record["seed"] or None,
        "family": given["family"],
    }
    files = [given["model"] or "MODEL", *(given["data"] or ["DATA"])]
    return Command(["redan", "audit", *files, *given["options"], *flags(**options | changes)], why)


def next_steps(record: AuditRecord) -> Section:
    """What an audit's findings call for, the most pressing first."""
    summary = record["summary"]
    steps: list[Block] = []
    held_back = "worse" in record and not requirement_met(record)
    if held_back:
        cause = "the families and rows that got worse" if record["worse"]["row_count"] else "what failed"
        steps.append(f"Hold this release back, and look into {cause}.")
    if record["threshold_from"] == "assumed" and summary["benign"]:
        why = "The threshold was assumed. Give your own with --threshold, or set it by false positives:"
        steps.append(audit_command(record, why, fpr=0.01))
    if record["access"] != "full" or record["attack"]:
        steps.append(_full_audit_command(record))
    # Each with the rows that call for it.
    remedies = [(summary["evaded"] + summary["missed"], _harden_command(record))]
    if record["access"] == "full" and not record["attack"]:
        why = "Undecided rows are not safe. Search ten times as long, to decide more of them:"
        longer = audit_command(record, why, effort=min(10 * record["effort"], 1e6))
        if record.get("stopped_early"):
            longer = audit_command(record, "Finish the search, with no time limit:", time_limit=None)
        remedies.append((summary["open"] - summary["unscored"], longer))
    steps += [command for rows, command in sorted(remedies, key=lambda remedy: -remedy[0]) if rows > 0]
    if summary["proven"] and "padding" not in summary and record["budget"] < UNLIMITED:
        why = "See what holds against every edit that the rules allow, at any cost:"
        steps.append(audit_command(record, why, budget=math.inf, require=None, **_NO_BASELINE))
    floor = math.floor(100 * assured_share(summary)) / 100
    # A gate is refused on the model's training data.
    if floor and not held_back and not record["data"].get("is_training_data"):
        why = "Keep what is proven. In CI, this exits with 1 when a new model falls below it:"
        assumed = {"threshold": record["threshold"]} if record["threshold_from"] == "assumed" else {}
        steps.append(audit_command(record, why, require=max(floor, record["require"] or 0), **assumed))
    more_rows = audit_command(record, "Audit more rows:", limit=None, **_NO_BASELINE)
    return Section(NEXT_STEPS, steps or [more_rows])


def _full_audit_command(record: AuditRecord) -> Command:
    if is_service(record):
        # A service gives no full access, so the command leaves a place for the model's file.
        record = {**record, "inputs": {**record["inputs"], "model": None}}
    why = "This attacker proves nothing. With the model's file, search every edit that the rules allow:"
    return audit_command(
        record, why, access=None, queries=None, attack=None, guard=None, block=None, **_NO_BASELINE
    )


def _harden_command(record: AuditRecord) -> Command:
    """It names the audited rows only if they are training data, so that test rows stay unseen."""
    given = record.get("inputs", NO_INPUTS)
    options = flags(
        rules=given.get("rules", "RULES"),
        budget=record["budget"],
        fpr=record["fpr"] or 0.01,
        family=given["family"],
        out="hardened.redan",
        report="hardening",
    )
    if record["data"].get("is_training_data") and given["data"]:
        data = given["data"]
        why = "Train a detector that resists these edits, and compare it:"
    else:
        data = ["TRAINING_DATA"]
        why = "Train a detector that resists these edits, on your training data:"
    words = ["redan", "harden", *data, *given["options"], *options]
    return with_fresh_outputs(words, why, run=record["digests"])


def how_to_repeat(command: Command, facts: list[tuple[str, str]]) -> Section:
    """A report's last section: the command that repeats the run, and `facts` that identify its inputs."""
    why = "The same files, options and seed give the same result."
    if blanks := [word for word in _PLACEHOLDERS if word in command.words]:
        why += f" Put your files in place of {' and '.join(blanks)}, which the result does not name."
    blocks: list[Block] = [with_fresh_outputs(command.words, why, run=facts)]
    if facts:
        blocks.append(Facts(facts))
    return Section("How to repeat this run", blocks)
