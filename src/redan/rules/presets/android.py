"""Presets for tables of 0/1 app features."""

import re

from redan.data.table import Table
from redan.rules.schema import Entry, Rules

# DREBIN's prefixes for hardware, requested permissions and intents, and those names without a prefix.
_MANIFEST = re.compile(
    r"(?i:(feature|permission|intent)\s*::).*|[A-Z0-9_]+|android\.hardware\.[\w.]+"
    r"|([\w.]+\.)?(permission|intent\.(action|category))\.[\w.]+"
)
_USED_PERMISSION = re.compile(r"real_permission\s*::.*")


def add_only(table: Table) -> Rules:
    """Any feature can be added, at price 1. None can be removed."""
    return Rules(default="increase")


def drebin(table: Table) -> Rules:
    """DREBIN's feature families, each edit at price 1.

    Hardware, requested permissions and intents can only be added. Used permissions are frozen.
    Components, API calls, addresses and anything unrecognised can be added or removed.
    """
    manifest = Entry(allow="increase", names=list(filter(_MANIFEST.fullmatch, table.names)))
    used = Entry(allow="none", names=list(filter(_USED_PERMISSION.fullmatch, table.names)))
    return Rules(default="both", features=[entry for entry in (manifest, used) if entry.names])
