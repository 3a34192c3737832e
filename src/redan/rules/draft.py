"""Drafting a first rules file for a table, for its owner to edit."""

import inspect
import re
from collections.abc import Collection, Sequence
from itertools import compress

import numpy as np

from redan.core.arrays import Bools
from redan.core.errors import InputError
from redan.data import align
from redan.data.table import Table, indicator
from redan.rules import column_types
from redan.rules.discovery import Discovery, Finding, with_inputs
from redan.rules.expressions import quote_name
from redan.rules.frozen import formula_line
from redan.rules.patterns import range_members
from redan.rules.presets import NAMES, PRESETS, default_preset, mapped_preset
from redan.rules.relations.sample import LONG_SUM
from redan.rules.resolve import ZERO_ONE_BUDGET, mentioned, resolve
from redan.rules.schema import Entry, Rules, Selector, filled, to_toml, toml_value

_GUIDE = """\
What an attacker may change, and at what price. A proof holds under these rules and no others.

allow    none, increase, decrease or both. On a 0/1 feature, increase adds it and decrease removes it.
price    per unit of change. A row costs the sum (by `combine`: max, l2) of price x |change|.
names    exact names; or match = ["perm_*", "first..last"] for patterns. A later entry overrides an earlier.

Also possible:
constraints = ["`android.telephony.SmsManager` <= SEND_SMS"]   (above the first entry)
[[one_hot]] with names or match, for features of which exactly one is set
[derived] with lines such as TotBytes = "SrcBytes + DstBytes"
"""
NO_PRESET = "none"
_OPEN = "This draft lets everything change both ways, which cannot flatter the detector. Narrow it."
_MAY_FOLLOW = "may follow from others (see [derived]), so moving costs nothing"
_RELATIONS = """\
The relations below were found in the rows. Each share is a lower bound, from rows held out of the search.
Delete any that an attacker could break. Those behind a # may be chance: remove the # where they must hold."""


def draft(
    table: Table,
    preset: str | None = None,
    remarks: Sequence[str] = (),
    *,
    read: Collection[str] | None = None,
    dropped: Collection[str] = (),
) -> str:
    """A commented rules file: the preset's, the layout's, or one in which everything may change.

    That one covers the features that a model has `read`, and those that they follow from, but none `dropped`.
    """
    preset = preset or default_preset(table) or NO_PRESET
    ready_made = None if preset == NO_PRESET else PRESETS.get(preset) or mapped_preset(preset)
    if ready_made is None and preset != NO_PRESET:
        raise InputError(f"There is no preset or mapping {preset!r}. Choose from {NAMES} or {NO_PRESET}.")
    kept = np.array([name not in dropped for name in table.names], bool)
    about = _OPEN
    if ready_made is not None:
        table = table.keep(tuple(compress(table.names, kept))) if dropped else table
        rules = ready_made(table)
        about = inspect.getdoc(ready_made) or ""
        # A preset that does not fit the table is refused now, and not when its printout is used.
        resolve(rules, align(table, table.names, None, mentioned(rules, table))[0], f"the {preset} preset")
        body = to_toml(rules)
    elif table.implicit_zeros and table.zero_one[kept].all():
        # Such a file names only the features that its rows have, and a model may know more.
        body = to_toml(Rules(default="both", budget=ZERO_ONE_BUDGET))
    else:
        is_read = np.array([read is None or name in read for name in table.names], bool)
        body = _OpenDraft(table, kept, is_read & kept).text()
    return f"{_commented(_GUIDE, about, *remarks)}\n{body}"


class _OpenDraft:
    """Rules in which everything may change, but for the relations that the rows establish."""

    def __init__(self, table: Table, kept: Bools, is_read: Bools) -> None:
        self._table = table
        self._text_columns = {
            name: [table.position[indicator(name, value)] for value in values]
            for name, values in table.categories.items()
        }
        self._is_text = np.zeros(len(table.names), bool)
        self._is_text[[column for columns in self._text_columns.values() for column in columns]] = True
        self._codes = column_types.named_codes(table)
        quotable = np.array(["`" not in name for name in table.names], bool)
        discovery = Discovery(table, kept & quotable & ~self._is_text & ~self._codes)
        found = discovery.formulas()
        self._covered = with_inputs(found, np.flatnonzero(is_read).tolist())
        self._one_hot = [group for group in discovery.one_hot_groups() if self._covered >= set(group.inputs)]
        self._orderings = [pair for pair in discovery.orderings(found) if self._covered >= set(pair.inputs)]
        self._formulas = {column: found[column] for column in sorted(self._covered & found.keys())}
        unstated = sorted(self._covered & discovery.unstated.keys() - found.keys())
        self._unstated = {
            column: formula_line(table.names, discovery.unstated[column]) for column in unstated
        }
        totals = [each.inputs for each in found.values() if each.in_force and self._is_long_sum(each)]
        self._ranges = {pattern: total for total in totals if (pattern := self._range(total))}
        self._flags = column_types.known_flags(table, [*totals, *discovery.families])
        self._flags[[column for group in self._one_hot for column in group.inputs]] = True

    def text(self) -> str:
        entries = self._entries()
        one_hot = [Selector(names=self._names(group.inputs)) for group in self._one_hot]
        comments = {("features", number): comment for number, (_, comment) in enumerate(entries)}
        comments |= {("one_hot", number): _record(group) for number, group in enumerate(self._one_hot)}
        budget = ZERO_ONE_BUDGET if self._table.zero_one[sorted(self._covered)].all() else 1.0
        parts = [to_toml(Rules(combine="sum", budget=budget))]
        if self._formulas or self._orderings or one_hot:
            parts.insert(0, _commented(_RELATIONS) + "\n")
        if self._orderings:
            lines = (_line(f"{toml_value(pair.text)},", pair) for pair in self._orderings)
            parts += ["constraints = [\n", *(f"  {line}" for line in lines), "]\n"]
        if entries:
            parts.append(to_toml(Rules(features=[entry for entry, _ in entries]), comments))
        if one_hot:
            parts.append(to_toml(Rules(one_hot=one_hot), comments))
        if self._formulas or self._unstated:
            parts += ["\n[derived]\n", *map(self._formula_lines, self._formulas)]
        return "".join([*parts, *(f"{line}\n" for line in self._unstated.values())])

    def _entries(self) -> list[tuple[Entry, str]]:
        """The entries under [[features]], each with its comment."""
        derived = {column for column, finding in self._formulas.items() if finding.in_force}
        free = [column for column in sorted(self._covered - derived) if not self._is_text[column]]
        drafted = column_types.entries(self._table, free, self._flags, self._codes)
        # At a price, such a column would flatter the detector if it does follow. Free, it covers both cases.
        doubtful = drafted.keys() & {*self._formulas, *self._unstated}
        for column in doubtful:
            drafted[column] = drafted[column][0].model_copy(update={"price": 0.0}), _MAY_FOLLOW
        entries = []
        for pattern, columns in self._ranges.items():
            if drafted.keys() >= set(columns) and (priced := sorted(set(columns) - doubtful)):
                entries.append(_total_entry(pattern, [drafted.pop(column)[0] for column in priced]))
        alike: dict[tuple[str, str], list[int]] = {}
        for column, (entry, comment) in drafted.items():
            alike.setdefault((entry.model_dump_json(), comment), []).append(column)
        for (_, comment), members in alike.items():
            entries.append(
                (drafted[members[0]][0].model_copy(update={"names": self._names(members)}), comment)
            )
        if text := [name for name, own in self._text_columns.items() if not self._covered.isdisjoint(own)]:
            entry = Entry(allow="both", price=1.0, binary=True, names=text)
            entries.append((entry, "text columns: per change of value"))
        return entries

    def _formula_lines(self, column: int) -> str:
        finding = self._formulas[column]
        formula, caution = toml_value(finding.text), ""
        if self._is_long_sum(finding):
            if pattern := self._range(finding.inputs):
                formula = toml_value(f"sum(`{pattern}`)")
            else:
                caution = ". Add any term that these rows never set"
        # A backslash at the end of a line joins it to the next.
        if len(lines := filled(re.split(r"(?<= \+) (?=\S)", formula[1:-1]))) > 1:
            formula = '"""' + " \\\n  ".join(lines) + '"""'
        return _line(f"{toml_value(self._table.names[column])} = {formula}", finding, caution)

    def _is_long_sum(self, finding: Finding) -> bool:
        terms = sorted(map(quote_name, self._names(finding.inputs)))
        return len(terms) > LONG_SUM and sorted(finding.text.split(" + ")) == terms

    def _range(self, columns: Sequence[int]) -> str | None:
        """The range that stands for exactly these columns, if there is one."""
        names = self._names(columns)
        pattern = f"{names[0]}..{names[-1]}"
        return pattern if range_members(pattern, self._table.names) == names else None

    def _names(self, columns: Sequence[int]) -> list[str]:
        return [self._table.names[column] for column in columns]


def _total_entry(pattern: str, parts: list[Entry]) -> tuple[Entry, str]:
    """One entry for the parts of a total, which share a unit. It allows all that their own entries do."""
    if all(part.binary for part in parts):
        return parts[0].model_copy(update={"match": [pattern]}), "0/1 features that add up to a total"
    entry = Entry(
        match=[pattern],
        allow="both",
        price=min(part.price or 0.0 for part in parts),
        integer=all(part.binary or part.integer for part in parts),
        min=0.0 if all(part.binary or part.min == 0 for part in parts) else None,
    )
    return entry, "parts of a total: a cost of 1 moves the most varied by its spread"


def _record(finding: Finding) -> str:
    return f"holds on {np.floor(1000 * finding.share) / 10:g}% of rows or more"


def _line(text: str, finding: Finding, caution: str = "") -> str:
    """A relation with its record, as a comment unless it is in force."""
    line = f"{text}  # {_record(finding)}{caution}"
    return f"{line}\n" if finding.in_force else _commented(line)


def _commented(*texts: str) -> str:
    return "".join(f"# {line}".rstrip() + "\n" for line in "\n".join(texts).splitlines())
