"""Presets for tables of 0/1 app features."""

import re

from redan.data.table import BaseTable
from redan.rules.schema import Allow, Entry, Rules

# DREBIN's prefixes for hardware, requested permissions and intents, and those names without a prefix.
_MANIFEST = re.compile(
    r"(?i:(feature|permission|intent)\s*::).*|[A-Z0-9_]+|android\.hardware\.[\w.]+"
    r"|([\w.]+\.)?(permission|intent\.(action|category))\.[\w.]+"
)
_USED_PERMISSION = re.compile(r"real_permission\s*::.*")


def add_only(table: BaseTable) -> Rules:
    """Any feature can be added, at price 1. None can be removed."""
    return Rules(default="increase")


def drebin(table: BaseTable) -> Rules:
    """DREBIN's feature families, each edit at price 1.

    Hardware, requested permissions and intents can only be added. Used permissions are frozen.
    Components, API calls, addresses and anything unrecognised can be added or removed.
    """
    entries = (_family(table, _MANIFEST, "increase"), _family(table, _USED_PERMISSION, "none"))
    return Rules(default="both", features=[entry for entry in entries if entry.names or entry.match])


def _family(table: BaseTable, members: re.Pattern[str], allow: Allow) -> Entry:
    """Prefixed names go by pattern, so that the printed rules suit other files of the same kind."""
    names = list(filter(members.fullmatch, table.names))
    patterns = sorted({name.partition("::")[0] + "::*" for name in names if "::" in name})
    lists = {"match": patterns, "names": [name for name in names if "::" not in name]}
    return Entry.model_validate({"allow": allow} | {key: value for key, value in lists.items() if value})
