"""Resolving rules as written into a Threat over one table's columns."""

import graphlib
from collections.abc import Mapping
from typing import Any

import numpy as np

from redan.core.arrays import Bools, take_columns
from redan.core.errors import InputError, listing, suggestion
from redan.data.table import BaseTable, TableT, indicator
from redan.rules.expressions import (
    Constraint,
    Expression,
    Terms,
    names_in,
    parse_constraints,
    parse_formula,
    sum_of,
)
from redan.rules.rounding import has_more_decimals
from redan.rules.schema import Entry, Rules
from redan.rules.selection import entry_columns, matching, name_lookup, select
from redan.rules.threat import Formulas, Threat

# The default budget where every feature is 0 or 1, so that a cost counts flips.
ZERO_ONE_BUDGET = 10.0


def mentioned(rules: Rules, table: BaseTable) -> set[str]:
    """The features that the rules need, whether or not the model reads them."""
    texts = [*rules.constraints, *rules.terms.values(), *rules.derived.values()]
    own = {*rules.terms, *(action.name for action in rules.actions)}
    names = set(rules.derived).union(*map(names_in, texts)) - own
    for selector in [*rules.features, *rules.one_hot]:
        names.update(selector.names)
        for pattern in selector.match:
            names.update(matching(pattern, name_lookup(table)))
    for column in names & set(table.categories):
        names.update(indicator(column, value) for value in table.categories[column])
    return names


def with_actions(rules: Rules, table: TableT) -> TableT:
    """The table with a column of zeros at its end for each action, unless it has them already."""
    names = tuple(action.name for action in rules.actions)
    if not names:
        return table
    if table.names[-len(names) :] == names:
        amounts = (abs(chunk.X[:, -len(names) :]).sum() for chunk in table.chunks())
        if not any(amounts):
            return table
    if taken := [name for k, name in enumerate(names) if name in table.position or name in names[:k]]:
        raise InputError(f"the action {taken[0]!r} has the name of a column or of another action. Rename it.")
    return table.keep(table.names + names)


def resolve(rules: Rules, table: BaseTable, source: str, uncut: BaseTable | None = None) -> Threat:
    """Apply the rules to the columns of `with_actions(rules, table)`. `source` names them in messages.

    If `table` is cut down to what a model and the rules read, `uncut` is the table with all its columns.
    """
    try:
        return _resolve(rules, with_actions(rules, table), source, table if uncut is None else uncut)
    except InputError as error:
        raise InputError(f"{source}: {error}") from error


def _resolve(rules: Rules, table: BaseTable, source: str, uncut: BaseTable) -> Threat:
    all_zero_one = bool(table.zero_one.all())
    if rules.default not in (None, "none") and not all_zero_one:
        raise InputError(
            f'default = "{rules.default}" is for tables of 0/1 features, but these are numeric: '
            f'{_listed(table, ~table.zero_one)}. Write default = "none", and give the free columns entries '
            "with prices."
        )
    settings = _ColumnSettings(rules, table)
    terms = _terms(rules, table)
    derived = _derived(rules.derived, table, terms)
    is_derived = np.zeros(len(table.names), bool)
    is_derived[[column for column, _ in derived]] = True
    is_text = np.zeros(len(table.names), bool)
    for name, values in table.categories.items():
        is_text[[table.position[indicator(name, value)] for value in values]] = True

    priced = settings.given("price") | settings.given("flat_price")
    # A column whose entry does not give its type is 0/1 only if the whole table is.
    assumed_binary = all_zero_one & ~(
        settings.given("integer") | settings.given("min") | settings.given("max")
    )
    if all_zero_one and rules.default in (None, "none") and has_counts(uncut):
        # Beside counts, a priced column may be one that happens to be 0 or 1 in these rows.
        assumed_binary &= ~priced
    binary = np.where(settings.given("binary"), settings.values("binary", False), assumed_binary)
    binary = (binary | is_text) & ~is_derived
    allow = settings.values("allow", "")
    free = (allow != "none") & ~is_derived
    low = settings.values("min", -np.inf)
    high = settings.values("max", np.inf)

    if rules.default is None:
        rest = 'default = "both" to free the rest, or "none" to' if all_zero_one else 'default = "none" to'
        if names := _listed(table, settings.by_default & ~is_derived):
            raise InputError(f"no entry covers {names}. Add one, or write {rest} freeze them.")
    if names := _listed(table, binary & ~table.zero_one):
        raise InputError(f"values other than 0 and 1 stand in {names}. Remove `binary = true`.")
    if names := _listed(table, free & ~binary & ~priced):
        raise InputError(f"there is no price for {names}. Numeric features need one.")
    if names := _listed(table, ~(low <= high)):
        raise InputError(f"min is above max for {names}. Mend them.")

    low = np.where(binary, np.maximum(low, 0), low)
    high = np.where(binary, np.minimum(high, 1), high)
    flat_price = settings.values("flat_price", 0.0)
    price = np.where(priced, settings.values("price", 0.0), 1.0) + flat_price * binary
    # Changing a text column moves two of its features, and is one change.
    price = price * np.where(is_text, {"sum": 0.5, "l2": 0.5**0.5, "max": 1.0}[rules.combine], 1.0)
    counts_flips = all_zero_one and binary[free].all()
    return Threat(
        names=table.names,
        combine=rules.combine,
        increase=free & (allow != "decrease") & ~(binary & (high < 1)),
        decrease=free & (allow != "increase") & ~(binary & (low > 0)),
        price=np.where(free, price, 0.0),
        flat_price=np.where(free & ~binary, flat_price, 0.0),
        binary=binary,
        integer=binary | settings.values("integer", False),
        low=low,
        high=high,
        derived=derived,
        constraints=(*_constraints(rules, table, terms, derived), *_one_hot(rules, table, free, binary)),
        budget=ZERO_ONE_BUDGET if rules.budget is None and counts_flips else rules.budget,
        source=source,
        phrases={j: tuple(says) for j in np.flatnonzero(free).tolist() if (says := settings.entry(j).says)},
        actions=len(rules.actions),
    )


class _ColumnSettings:
    """The entry that applies to each column: the last that selects it, its action's, or the default."""

    def __init__(self, rules: Rules, table: BaseTable) -> None:
        actions = [action.entry() for action in rules.actions]
        self._entries = [Entry(allow=rules.default or "none"), *rules.features, *actions]
        self._index = np.zeros(len(table.names), np.int64)
        for index, columns in enumerate(entry_columns(rules, table), 1):
            self._index[columns] = index
        self._index[len(table.names) - len(actions) :] = 1 + len(rules.features) + np.arange(len(actions))

    @property
    def by_default(self) -> Bools:
        return self._index == 0

    def entry(self, column: int) -> Entry:
        return self._entries[self._index[column]]

    def given(self, key: str) -> Bools:
        """For each column, whether its entry has this key."""
        return np.array([getattr(entry, key) is not None for entry in self._entries])[self._index]

    def values(self, key: str, absent: float | str) -> np.ndarray:
        """For each column, its entry's value for this key, or `absent`."""
        values = [getattr(entry, key) for entry in self._entries]
        return np.array([absent if value is None else value for value in values])[self._index]


def _listed(table: BaseTable, columns: Bools) -> str:
    """The names of these columns for a message; empty if there are none."""
    return listing(table.names[column] for column in np.flatnonzero(columns))


def _constraints(rules: Rules, table: BaseTable, terms: Terms, derived: Formulas) -> list[Constraint]:
    """The constraints as written. None may read a column whose value the record does not settle."""
    constraints = [c for text in rules.constraints for c in parse_constraints(text, table.position, terms)]
    ranged: set[int] = set()
    for column, formula in derived:
        if formula.ranged or formula.columns() & ranged:
            ranged.add(column)
    for constraint in constraints:
        if constraint.columns() & ranged:
            raise InputError(
                f"the constraint {constraint.text!r} reads a ranged column. Compare with an end."
            )
    return constraints


def _one_hot(rules: Rules, table: BaseTable, free: Bools, binary: Bools) -> list[Constraint]:
    """Constraints that keep exactly one feature set in each text column and each [[one_hot]] group."""
    if not table.categories and not rules.one_hot:
        return []
    lookup = name_lookup(table)
    groups = {f"the text column {name}": lookup[name] for name in table.categories}
    for number, selector in enumerate(rules.one_hot, 1):
        groups[f"one_hot entry {number}"] = select(selector, lookup, f"one_hot entry {number}")
    suitable = table.zero_one & (binary | ~free)
    constraints = []
    for place, members in groups.items():
        if unsuitable := [table.names[column] for column in members if not suitable[column]]:
            raise InputError(f"{place} needs 0/1 features, unlike {listing(unsuitable)}.")
        if free[members].any():
            total = sum_of([Expression("column", column=column) for column in members])
            one = Expression("number", number=1.0)
            # As two constraints, so that a row with none of the group set may still set only one.
            constraints += [Constraint(place, total, "<=", one), Constraint(place, one, "<=", total)]
    return constraints


def has_counts(table: BaseTable) -> bool:
    """Whether some column has only whole numbers, and not only 0 and 1."""
    whole = np.flatnonzero(~table.zero_one)
    for chunk in table.chunks() if len(whole) else ():
        cells = take_columns(chunk.X, whole)
        whole = whole[~has_more_decimals(cells, 0)]
    return bool(len(whole))


def _terms(rules: Rules, table: BaseTable) -> Terms:
    """The parsed terms. Each may use those above it."""
    terms: dict[str, Expression] = {}
    for name, text in rules.terms.items():
        if name in table.position:
            raise InputError(f"the term {name!r} has the name of a column or an action. Rename it.")
        terms[name] = parse_formula(text, table.position, terms)
    if both := [action.name for action in rules.actions if action.name in rules.derived]:
        raise InputError(f"{both[0]!r} is an action, so it can have no formula. Delete one or the other.")
    return terms


def _derived(formulas: Mapping[str, str], table: BaseTable, terms: Terms) -> Formulas:
    """The parsed formulas, each after those of its inputs."""
    parsed = {}
    for name, text in formulas.items():
        if name not in table.position:
            hint = suggestion(name, table.names) or " Delete its formula."
            raise InputError(f"the derived column {name!r} is not among the data's features.{hint}")
        parsed[table.position[name]] = parse_formula(text, table.position, terms)
    needs = {column: sorted(formula.columns() & set(parsed)) for column, formula in parsed.items()}
    try:
        return tuple((column, parsed[column]) for column in graphlib.TopologicalSorter(needs).static_order())
    except graphlib.CycleError as error:
        circle = listing(table.names[column] for column in error.args[1][1:])
        raise InputError(f"the formulas for {circle} depend on themselves. Break the circle.") from error


def as_resolved(rules: Rules, threat: Threat) -> dict[str, Any]:
    """The rules as a result stores them: every free column named, with every setting spelled out."""
    written = rules.model_dump(exclude_none=True, exclude={"budget"})
    if ranges := [
        f"{threat.names[column]} {sign} {float(end)!r}"
        for column, _ in threat.derived
        for sign, end in ((">=", threat.low[column]), ("<=", threat.high[column]))
        if np.isfinite(end)
    ]:
        # A derived column is not free, but its `min` and `max` still rule out edits.
        written["derived_ranges"] = sorted(ranges)
    if threat.non_finite:
        written["non_finite"] = {
            threat.names[column]: {kind: repr(value) for kind, value in recorded._asdict().items()}
            for column, recorded in threat.non_finite.items()
        }
    return {"source": threat.source} | written | {"default": "none", "features": _entries(threat)}


def _entries(threat: Threat) -> list[dict[str, object]]:
    """One entry for each set of free columns that have the same settings. Actions are left out."""
    columns = np.flatnonzero(threat.free[: len(threat.names) - threat.actions])
    arrays = (
        threat.increase,
        threat.decrease,
        threat.price,
        threat.flat_price,
        threat.binary,
        threat.integer,
        threat.low,
        threat.high,
    )
    alike: dict[tuple, list[str]] = {}
    for column, *settings in zip(
        columns.tolist(), *(array[columns].tolist() for array in arrays), strict=True
    ):
        alike.setdefault((*settings, threat.phrases.get(column)), []).append(threat.names[column])
    entries = []
    for (increase, decrease, price, flat_price, binary, integer, low, high, says), names in alike.items():
        one_way = "increase" if increase else "decrease"
        entry = {"allow": "both" if increase and decrease else one_way, "price": price, "binary": binary}
        if flat_price:
            entry["flat_price"] = flat_price
        if not binary:
            entry["integer"] = integer
            entry |= {key: end for key, end in (("min", low), ("max", high)) if np.isfinite(end)}
        entry["names"] = names
        if says:
            entry["says"] = list(says)
        entries.append(entry)
    return entries
