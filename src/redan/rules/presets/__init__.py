"""Ready-made rules. A preset is a function from a table to the rules for its columns."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TypeAlias

from redan.data.flows.mapping import read_mapping
from redan.data.flows.sensors import TON_IOT, sensor_of
from redan.data.table import BaseTable
from redan.rules.presets import android, argus, cicflowmeter, conversation, sensors, zeek
from redan.rules.schema import Rules

Preset: TypeAlias = Callable[[BaseTable], Rules]
# After a preset's name, this lets the attacker write the responder's packets too.
BOTH_ENDS = "+both-ends"
_CONVERSATIONS: dict[str, Callable[..., Rules]] = {
    "argus": argus.argus,
    "zeek": zeek.zeek,
    "ton-iot": zeek.zeek,
    **{name: partial(sensors.preset, name) for name in sensors.FORMATS},
}


def _for_attacker(rules: Callable[..., Rules], name: str) -> Preset:
    both_ends = name.endswith(BOTH_ENDS)
    preset = partial(rules, both_ends=both_ends)
    preset.__doc__ = conversation.ABOUT + (conversation.BOTH_ENDS if both_ends else conversation.ONE_END)
    return preset


FLOW_PRESETS: dict[str, Preset] = {"cicflowmeter": cicflowmeter.cicflowmeter} | {
    name + end: _for_attacker(rules, name + end)
    for name, rules in _CONVERSATIONS.items()
    for end in ("", BOTH_ENDS)
}
# A flow preset has the name of its layout. A docstring heads the file that `redan rules` prints.
PRESETS: dict[str, Preset] = {"add-only": android.add_only, "drebin": android.drebin, **FLOW_PRESETS}
NAMES = ", ".join(name for name in PRESETS if not name.endswith(BOTH_ENDS))


def default_preset(table: BaseTable) -> str | None:
    """The name of the preset that a table's columns call for, if any."""
    if table.layout:
        return table.layout
    columns = table.columns or table.names
    if sensor := sensor_of(columns):
        return sensor.name
    return "ton-iot" if set(TON_IOT.values()).issubset(columns) else None


def mapped_preset(name: str) -> Preset | None:
    """The preset for the mapping of columns in the file of this name, if there is such a file."""
    path = Path(name.removesuffix(BOTH_ENDS))
    return _for_attacker(partial(sensors.rules_for, read_mapping(path)), name) if path.is_file() else None
