"""Fitting rules that are written for a flow meter's whole record to the columns that a table has."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from redan.core.arrays import Floats, take_columns, to_dense
from redan.core.errors import InputError, listing
from redan.data import roles
from redan.data.table import BaseTable, Table, indicator
from redan.rules.expressions import quote_name
from redan.rules.schema import Action, Entry, Rules

BUDGET = 20.0
# Flow meters keep time in microseconds, so no flow that lasts at all is shorter than one.
HOLD = Action(name="delay", price=1.0, min=1e-6, says="hold {} s longer")
SEND_PACKETS = Action(name="packets", price=1.0, integer=True, says="send {} more packet(s)")
_NAME = re.compile(r"`[^`]*`|\b[A-Za-z_]\w*\b")


@dataclass
class FlowRulesBuilder:
    """Collects the rules of one flow preset, and writes them in a table's own column names.

    The preset's formulas use *keys* for the meter's columns. A key stands for the column's recorded value.
    If the table lacks the column, it stands for its entry in `fallbacks`: a formula, or the range that the
    value could have. A name in backticks is a column of the table, with its value after the edits.
    """

    preset: str
    table: BaseTable
    # The table's name for each key that it has.
    columns: dict[str, str]
    fallbacks: Mapping[str, str]
    terms: dict[str, str] = field(default_factory=dict)
    actions: list[Action] = field(default_factory=list)
    features: list[Entry] = field(default_factory=list)

    def allow_growth(self, key: str, edit: Action) -> None:
        """Let a quantity grow as `edit` prices it, by the term `more_<key>` to the term `new_<key>`."""
        if key not in self.columns:
            self.add_action(f"more_{key}", edit)
            self.terms[f"new_{key}"] = f"{key} + more_{key}"
            return
        settings = edit.model_dump(exclude={"name"}, exclude_unset=True)
        self.features.append(Entry(names=[self.columns[key]], allow="increase", **settings))
        self.terms[f"new_{key}"] = f"`{self.columns[key]}`"
        self.terms[f"more_{key}"] = f"new_{key} - {key}"

    def add_action(self, name: str, edit: Action) -> None:
        """Add `edit` as an action of this name."""
        self.actions.append(edit.model_copy(update={"name": name}))

    def formulas_for(self, formulas: Mapping[str, str]) -> dict[str, str]:
        """The formulas, by key, of those of these columns that the table has. `own` is a column's value."""
        found = named(feature_columns(self.table), formulas.keys())
        self.columns |= found
        return {key: re.sub(r"\bown\b", key, formulas[key]) for key in found}

    def build(
        self,
        *,
        derived: Mapping[str, str],
        constraints: Iterable[str],
        fixed: Iterable[str],
        needed: Iterable[str],
    ) -> Rules:
        """The rules: the `derived` formulas of the keys at hand, and the `constraints` that read no range.

        The `fixed` columns are frozen by name. A table with unknown numeric columns must have the `needed`
        keys.
        """
        changed = {self.columns.get(key) for key in derived}.union(*(entry.names for entry in self.features))
        fixed = [name for name in dict.fromkeys(fixed) if name not in changed]
        if not self.features and not derived.keys() & self.columns.keys():
            raise InputError(
                f"{self.table.source} has none of the columns that the {self.preset} preset changes, such as "
                f"{listing(derived, 3)}. Draft rules for it with `redan rules`."
            )
        self._refuse_other_names(needed, fixed)
        terms: dict[str, str] = {}
        formulas = {
            self.columns[key]: self._translate(formula, terms)
            for key, formula in derived.items()
            if key in self.columns
        }
        limits = [self._translate(text, terms) for text in constraints if not self._is_range(text)]
        used = set(_NAME.findall(" ".join([*limits, *formulas.values(), *terms.values()])))
        sections = {
            "constraints": limits,
            "features": [*self.features, Entry(names=fixed, allow="none")] if fixed else self.features,
            "actions": [action for action in self.actions if action.name in used],
            "terms": terms,
            "derived": formulas,
        }
        written = {name: section for name, section in sections.items() if section}
        return Rules.model_validate({"combine": "max", "default": "none", "budget": BUDGET} | written)

    def _refuse_other_names(self, needed: Iterable[str], fixed: list[str]) -> None:
        """Refuse a table that may hold the meter's columns under other names, since they would be frozen."""
        table, known = self.table, {*self.columns.values(), *fixed}
        absent = [key for key in needed if key not in self.columns]
        numeric = [table.names[column] for column in np.flatnonzero(~table.zero_one)]
        if absent and (unknown := [name for name in numeric if name not in known]):
            raise InputError(
                f"{table.source} lacks columns that the {self.preset} preset changes ({listing(absent)}), "
                f"and has others that the preset would freeze ({listing(unknown)}). Give --rules a file "
                "with this table's own names: `redan rules` drafts one."
            )

    def _definition(self, name: str) -> str | None:
        """The formula that a term, or the key of an absent column, stands for."""
        return None if name in self.columns else self.terms.get(name) or self.fallbacks.get(name)

    def _is_range(self, text: str) -> bool:
        names = _NAME.findall(text)
        return "between" in names or any(self._is_range(self._definition(name) or "") for name in names)

    def _translate(self, text: str, used_terms: dict[str, str]) -> str:
        """`text` in the table's own names. The terms that it needs are added to `used_terms`."""

        def translate(match: re.Match[str]) -> str:
            name = match[0]
            if name in self.columns:
                return f"old({quote_name(self.columns[name])})"
            if name.startswith("`"):
                return quote_name(name[1:-1])
            definition = self._definition(name)
            if definition is None:
                return name
            if _NAME.fullmatch(definition) or definition.isdigit():
                return self._translate(definition, used_terms)
            if name not in used_terms:
                used_terms[name] = self._translate(definition, used_terms)
            return name

        return _NAME.sub(translate, text)


def feature_columns(table: BaseTable) -> list[str]:
    """The columns that the features come from. A text column counts once."""
    indicators = {indicator(column, value) for column, values in table.categories.items() for value in values}
    return [*(name for name in table.names if name not in indicators), *table.categories]


def named(columns: Iterable[str], wanted: Iterable[str]) -> dict[str, str]:
    """The column for each name, or for each key of a mapping to names, whatever its case and punctuation."""
    by_key = {roles.key(name): name for name in columns}
    pairs = wanted.items() if isinstance(wanted, Mapping) else ((name, name) for name in wanted)
    return {key: by_key[roles.key(name)] for key, name in pairs if roles.key(name) in by_key}


def frozen_columns(table: BaseTable, keys: Sequence[str]) -> list[str]:
    """The columns of these names and `prefix*`es, and their 0/1 columns from `pandas.get_dummies`."""
    features, prefixes = feature_columns(table), tuple(f"{key.lower()}_" for key in keys)
    families = tuple(key[:-1].lower() for key in keys if key.endswith("*"))
    dummies = [name for name in features if name.lower().startswith(prefixes) and name in table.position]
    return [
        *named(features, [key for key in keys if not key.endswith("*")]).values(),
        *(name for name in features if name.lower().startswith(families)),
        *(name for name in dummies if table.zero_one[table.position[name]]),
    ]


def indicators(table: BaseTable, column: str, test: Callable[[str], bool]) -> list[str]:
    """The features which say that a text column holds a value that passes `test` in lower case."""
    return [
        indicator(column, value) for value in table.categories.get(column, ()) if test(value.strip().lower())
    ]


def holds(
    table: BaseTable, column: str | None, test: Callable[[str], bool], numbers: Sequence[int] = ()
) -> str | None:
    """A formula that is 1 where a column holds text that passes `test`, or one of `numbers`, and otherwise 0.

    It is None if the column is not a feature.
    """
    if column is not None and column in table.categories:
        return " + ".join(f"old(`{name}`)" for name in indicators(table, column, test)) or "0"
    if column in table.position and numbers and column not in table.gaps:
        return " + ".join(f"when(abs(old(`{column}`) - {number}), 0, 1)" for number in numbers)
    return None


def cells_of(chunk: Table, *names: str) -> Iterator[Floats]:
    """The cells of each of these features."""
    positions = np.array([chunk.position[name] for name in names], np.int64)
    return iter(to_dense(take_columns(chunk.X, positions)).T)
