"""Choosing the rules for a run: the user's file or mapping, a preset, or the default for the table."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from redan.core.errors import InputError, listing
from redan.data.table import BaseTable
from redan.report.commands import path_of
from redan.rules.patterns import expanded
from redan.rules.presets import FLOW_PRESETS, NAMES, PRESETS, default_preset
from redan.rules.schema import Rules, parse_rules, read_rules
from redan.rules.selection import entry_columns

# A file, a preset's name, or what a file would parse to.
RulesSource: TypeAlias = str | os.PathLike[str] | Mapping[str, Any] | Rules | None


def is_flow_preset(given: RulesSource, table: BaseTable) -> bool:
    """Whether these are rules for a whole flow record, whichever of its columns a model reads."""
    name = default_preset(table) if given is None else given
    return isinstance(name, str) and name in FLOW_PRESETS


def _naming_frozen(preset: Rules, table: BaseTable) -> Rules:
    """The preset, naming each column that one of its patterns freezes: it knows them to be fixed."""
    if not any(entry.allow == "none" and entry.match for entry in preset.features):
        return preset
    features = [
        entry.model_copy(update={"names": [table.names[column] for column in columns], "match": []})
        if entry.allow == "none"
        else entry
        for entry, columns in zip(preset.features, entry_columns(preset, table), strict=True)
    ]
    return preset.model_copy(update={"features": features})


def rules_argument(given: RulesSource, table: BaseTable) -> str | None:
    """What --rules takes to choose the same rules again. "RULES" stands for those given in memory."""
    if given is None:
        return default_preset(table)
    return path_of(given) or "RULES"


def choose(given: RulesSource, table: BaseTable, uncut: BaseTable | None = None) -> tuple[Rules, str]:
    """The rules for a table, and what to call them. Only flow layouts and 0/1 tables have default rules.

    If `table` is cut down to what a model reads, ranges and sums run over the columns of `uncut`.
    """
    rules, source = _as_written(given, table)
    columns = dict.fromkeys((*(table if uncut is None else uncut).names, *table.names))
    try:
        return expanded(rules, list(columns)), source
    except InputError as error:
        raise InputError(f"{source}: {error}") from error


def _as_written(given: RulesSource, table: BaseTable) -> tuple[Rules, str]:
    if isinstance(given, Rules | Mapping):
        return parse_rules(given if isinstance(given, Rules) else dict(given), "the rules"), "the rules"
    if given is None:
        if preset := default_preset(table):
            given = preset
        elif table.zero_one.all():
            return Rules(default="both"), "no rules (any feature, either way, at price 1)"
        else:
            numeric = listing((table.names[column] for column in np.flatnonzero(~table.zero_one)), 3)
            raise InputError(
                f"{table.source} has numeric columns ({numeric}), so Redan needs to be told what may change "
                "and at what price. Draft that with `redan rules DATA > rules.toml`, and pass it as --rules."
            )
    if isinstance(given, str) and given in PRESETS:
        return _naming_frozen(PRESETS[given](table), table), f"the {given} preset"
    if not isinstance(given, str | os.PathLike) or not os.path.exists(given):
        raise InputError(f"{given} is neither a file nor a preset ({NAMES}). `redan rules` drafts a file.")
    return read_rules(Path(given)), os.fspath(given)
