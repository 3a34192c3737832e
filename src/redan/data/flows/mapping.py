"""A user's mapping of columns, which describes a flow table that Redan does not recognise."""

from pathlib import Path

from redan.core.errors import InputError, listing, suggestion
from redan.core.toml import read_toml
from redan.data.flows.sensors import FIELDS, SECONDS, SensorFormat

_CHOICES = {"sizes": ("payload", "ip", "frames"), "time_unit": tuple(SECONDS), "one_way": (False, True)}


def read_mapping(path: Path) -> SensorFormat:
    """The sensor that a TOML file describes."""
    written = read_toml(path)
    for key, value in written.items():
        if key not in (known := (*_CHOICES, *FIELDS)):
            hint = suggestion(key, known) or f" The keys are {', '.join(known)}."
            raise InputError(f"{path}: there is no key {key!r}.{hint}")
        if key in _CHOICES and value not in _CHOICES[key]:
            raise InputError(f"{path}: {key} is {value!r}. Give one of {str(_CHOICES[key])[1:-1].lower()}.")
        if key in FIELDS and not isinstance(value, str):
            raise InputError(f"{path}: {key} is {value!r}. Give the name of a column, in quotes.")
    # A wrong guess at the sizes or the unit would misprice every edit.
    needed = ["sizes", "orig_pkts", "orig_bytes"]
    needed += ["time_unit"] if "duration" in written else []
    needed += [] if written.get("one_way") else ["resp_pkts", "resp_bytes"]
    if absent := [key for key in needed if key not in written]:
        raise InputError(f"{path} lacks {listing(absent)}. Add a line for each.")
    settings = {key: written.pop(key) for key in _CHOICES if key in written}
    return SensorFormat(name=str(path), columns=written, is_mapping=True, **settings)
