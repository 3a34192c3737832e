"""The schema of a rules file, and reading and writing it as TOML. The manual explains each key."""

import json
from pathlib import Path
from typing import Annotated, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError
from pydantic_core import ErrorDetails

from redan.core.errors import InputError, suggestion
from redan.core.toml import read_toml
from redan.rules.costs import Combine

Allow = Literal["none", "increase", "decrease", "both"]
# Prices and budgets are bounded, so that no product of one with a cell overflows.
MOST_COST = 1e15
Cost = Annotated[float, Field(ge=0, le=MOST_COST, allow_inf_nan=False)]
_LINE_LENGTH = 106
# One string stands for a list of one.
Names = Annotated[list[str], BeforeValidator(lambda value: [value] if isinstance(value, str) else value)]


class _Strict(BaseModel):
    """A part of the file. It takes no unknown key, and converts no type."""

    model_config = ConfigDict(extra="forbid", frozen=True, strict=True)


class Selector(_Strict):
    """Some columns, by exact names and by glob patterns."""

    names: Names = []
    match: Names = []


class Entry(Selector):
    """An entry under [[features]]: how its columns may change. A key that is left out is None."""

    allow: Allow
    price: Cost | None = None
    flat_price: Cost | None = None
    binary: bool | None = None
    integer: bool | None = None
    min: float | None = None
    max: float | None = None
    # A report's phrase for an increase, then for a decrease, with {} for the amount: "hold {} s longer".
    says: Annotated[Names, Field(max_length=2)] | None = None


class Action(_Strict):
    """Something that the attacker does, which no column records. Its amount starts at 0 and can rise."""

    name: str
    price: Cost
    flat_price: Cost | None = None
    integer: bool | None = None
    min: float | None = None
    max: float | None = None
    says: str | None = None

    def entry(self) -> Entry:
        """The action as an entry for the column that holds its amount."""
        return Entry(names=[self.name], allow="increase", binary=False, **self.model_dump(exclude={"name"}))


class Rules(_Strict):
    """A whole rules file. Its constraints and formulas are still text. `terms` names reusable formulas."""

    combine: Combine = "sum"
    default: Allow | None = None
    budget: Cost | None = None
    constraints: Names = []
    features: list[Entry] = []
    one_hot: list[Selector] = []
    actions: list[Action] = []
    terms: dict[str, str] = {}
    derived: dict[str, str] = {}


def read_rules(path: Path) -> Rules:
    """The rules in a TOML file."""
    written = read_toml(path, "`redan rules` drafts a rules file.")
    return parse_rules(written, str(path))


def parse_rules(written: object, source: str) -> Rules:
    """Rules from parsed TOML. An unknown key is an error, since a typo could overstate robustness."""
    try:
        return Rules.model_validate(written)
    except ValidationError as error:
        # An unknown key is often the cause of a missing one, so it is reported first.
        fault = min(error.errors(), key=lambda fault: fault["type"] != "extra_forbidden")
        raise InputError(f"{source}: {_explain(fault)}") from error


def _explain(fault: ErrorDetails) -> str:
    """One of pydantic's errors, in the terms of the file."""
    path = fault["loc"]
    place = ", ".join(f"entry {key + 1}" if isinstance(key, int) else key for key in path)
    if fault["type"] == "missing":
        return f"{place} is missing. Add it."
    if fault["type"] != "extra_forbidden":
        return f"{place} is {repr(fault['input'])[:60]}. {fault['msg']}."
    key = str(path[-1])
    if len(path) == 1:
        keys = Rules.model_fields
    elif key in Rules.model_fields:
        return f"{place}: no such key. Move it above the first [[table]]."
    else:
        keys = (Action if path[0] == "actions" else Entry).model_fields
    remedy = suggestion(key, keys) or f" The keys are {', '.join(keys)}."
    return f"{place}: no such key.{remedy}"


def to_toml(rules: Rules, comments: dict[tuple[str, int], str] | None = None) -> str:
    """The text that `read_rules` reads back as `rules`. `comments` are by the key and number of an entry."""
    top = []
    tables = []
    for key, value in rules.model_dump(exclude_unset=True, exclude_none=True).items():
        if isinstance(value, dict):
            tables += [
                "",
                f"[{key}]",
                *(f"{toml_value(name)} = {toml_value(item)}" for name, item in value.items()),
            ]
        elif isinstance(value, list) and value and isinstance(value[0], dict):
            for number, entry in enumerate(value):
                comment = (comments or {}).get((key, number))
                tables += ["", f"[[{key}]]" + (f"  # {comment}" if comment else "")]
                lists_last = sorted(entry.items(), key=lambda item: isinstance(item[1], list))
                tables += [f"{name} = {toml_value(item)}" for name, item in lists_last]
        else:
            top.append(f"{key} = {toml_value(value)}")
    return "\n".join([*top, *tables]) + "\n"


def filled(parts: list[str]) -> list[str]:
    """The parts joined by spaces into lines of a readable length. No part is split."""
    lines = parts[:1]
    for part in parts[1:]:
        if len(lines[-1]) + len(part) < _LINE_LENGTH:
            lines[-1] += f" {part}"
        else:
            lines.append(part)
    return lines


def toml_value(value: object) -> str:
    """A list, mapping, string, number or Boolean in TOML. Characters that do not print are escaped."""
    if isinstance(value, list):
        items = [toml_value(item) for item in value]
        if len(filled(items)) < 2:
            return f"[{', '.join(items)}]"
        return "[\n" + "".join(f"  {line}\n" for line in filled([f"{item}," for item in items])) + "]"
    if isinstance(value, dict):
        return (
            "{ " + ", ".join(f"{toml_value(key)} = {toml_value(item)}" for key, item in value.items()) + " }"
        )
    if isinstance(value, str):
        text = json.dumps(value, ensure_ascii=False)
        return "".join(char if char.isprintable() else f"\\U{ord(char):08X}" for char in text)
    return repr(value).lower()
