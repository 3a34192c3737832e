"""From rules as written to a Threat over one table's columns."""

import fnmatch
import graphlib
from collections.abc import Mapping
from typing import Any

import numpy as np

from redan.core.arrays import Bools, Matrix, stored, take_columns
from redan.core.errors import InputError, listing, suggestion
from redan.data.table import Table, indicator
from redan.rules.expressions import (
    Constraint,
    Expression,
    Terms,
    names_in,
    parse_constraints,
    parse_formula,
    sum_of,
)
from redan.rules.schema import Columns, Entry, Rules
from redan.rules.threat import Threat

ZERO_ONE_BUDGET = 10.0


def mentioned(rules: Rules, table: Table) -> set[str]:
    """The features that the rules need, whether or not the model reads them."""
    texts = [*rules.constraints, *rules.terms.values(), *rules.derived.values()]
    own = {*rules.terms, *(action.name for action in rules.actions)}
    names = set(rules.derived).union(*map(names_in, texts)) - own
    for columns in [*rules.features, *rules.one_hot]:
        names.update(columns.names)
        for pattern in columns.match:
            names.update(_matching(pattern, _features_by_name(table)))
    for column in names & set(table.categories):
        names.update(indicator(column, value) for value in table.categories[column])
    return names


def with_actions(rules: Rules, table: Table) -> Table:
    """The table with a column of zeros at its end for each action, unless it has them already."""
    names = tuple(action.name for action in rules.actions)
    used = (abs(chunk.X[:, -len(names) :]).sum() for chunk in table.chunks())
    if not names or (table.names[-len(names) :] == names and not any(used)):
        return table
    if taken := [name for k, name in enumerate(names) if name in table.position or name in names[:k]]:
        raise InputError(f"the action {taken[0]!r} has the name of a column or of another action. Rename it.")
    return table.keep(table.names + names)


def resolve(rules: Rules, table: Table, source: str, uncut: Table | None = None) -> Threat:
    """Apply the rules to the columns of `with_actions(rules, table)`.

    Args:
        rules: The rules as written.
        table: The table, which may be cut down to the columns that a model and the rules read.
        source: What to call the rules in messages.
        uncut: The table with all its columns, if `table` was cut down.
    """
    try:
        return _resolve(rules, with_actions(rules, table), source, table if uncut is None else uncut)
    except InputError as error:
        raise InputError(f"{source}: {error}") from error


def _resolve(rules: Rules, table: Table, source: str, uncut: Table) -> Threat:
    width, plain = len(table.names), bool(table.zero_one.all())
    if rules.default not in (None, "none") and not plain:
        numeric = [table.names[column] for column in np.flatnonzero(~table.zero_one)]
        raise InputError(
            f'default = "{rules.default}" is for tables of 0/1 features, but these are numeric: '
            f'{listing(numeric)}. Write default = "none", and give the free columns entries with prices.'
        )
    lookup = _features_by_name(table)
    groups = {f"the text column {column}": lookup[column] for column in table.categories}
    is_text = np.zeros(width, bool)
    is_text[[column for members in groups.values() for column in members]] = True
    for number, group in enumerate(rules.one_hot, 1):
        groups[f"one_hot entry {number}"] = _select(group, lookup, f"one_hot entry {number}")

    entries = [Entry(allow=rules.default or "none"), *rules.features, *(a.entry() for a in rules.actions)]
    chosen = np.zeros(width, np.int64)
    for number, entry in enumerate(rules.features, 1):
        chosen[_select(entry, lookup, f"features entry {number}")] = number
    chosen[width - len(rules.actions) :] = np.arange(len(entries) - len(rules.actions), len(entries))
    terms = _terms(rules, table)
    derived = _derived(rules.derived, table, terms)
    is_derived = np.zeros(width, bool)
    is_derived[[column for column, _ in derived]] = True

    def each(key: str, absent: Any) -> Any:
        values = [absent if (value := getattr(entry, key)) is None else value for entry in entries]
        return np.array(values)[chosen]

    def refuse(faulty: Any, cause: str) -> None:
        if faulty.any():
            raise InputError(cause.format(listing(table.names[column] for column in np.flatnonzero(faulty))))

    allow, low, high = each("allow", ""), each("min", -np.inf), each("max", np.inf)
    counts = np.array([(e.integer, e.min, e.max) != (None, None, None) for e in entries])[chosen]
    if plain and rules.default in (None, "none") and has_counts(uncut):
        # Beside counts, a priced column may be one that happens to be 0 or 1 in these rows.
        counts |= each("price", -1.0) >= 0
    binary = (is_text | np.where(counts, each("binary", False), each("binary", plain))) & ~is_derived
    free = (allow != "none") & ~is_derived
    if rules.default is None:
        uncovered = (chosen == 0) & ~is_derived
        rest = 'default = "both" to free the rest, or "none" to' if plain else 'default = "none" to'
        refuse(uncovered, f"no entry covers {{}}. Add one, or write {rest} freeze them.")
    refuse(binary & ~table.zero_one, "values other than 0 and 1 stand in {}. Remove `binary = true`.")
    refuse(free & ~binary & (each("price", -1.0) < 0), "there is no price for {}. Numeric features need one.")
    refuse(~(low <= high), "min is above max for {}. Mend them.")
    # Changing a text column moves two of its features, and is one change.
    share = np.where(is_text & (rules.combine == "sum"), 0.5, 1.0)

    constraints = [c for text in rules.constraints for c in parse_constraints(text, table.position, terms)]
    unsettled: set[int] = set()
    for column, formula in derived:
        if formula.ranged or formula.columns() & unsettled:
            unsettled.add(column)
    for constraint in constraints:
        if constraint.columns() & unsettled:
            raise InputError(
                f"the constraint {constraint.text!r} reads a ranged column. Compare with an end."
            )
    for name, members in groups.items():
        faulty = np.zeros(width, bool)
        faulty[members] = ~(table.zero_one & (binary | ~free))[members]
        refuse(faulty, name.replace("{", "{{").replace("}", "}}") + " needs 0/1 features, unlike {}.")
        if free[members].any():
            total = sum_of([Expression("column", column=column) for column in members])
            one = Expression("number", number=1.0)
            # As two constraints, so that a row with none of the group set may still set only one.
            constraints += [Constraint(name, total, "<=", one), Constraint(name, one, "<=", total)]
    low, high = np.where(binary, np.maximum(low, 0), low), np.where(binary, np.minimum(high, 1), high)
    return Threat(
        names=table.names,
        combine=rules.combine,
        increase=free & (allow != "decrease") & ~(binary & (high < 1)),
        decrease=free & (allow != "increase") & ~(binary & (low > 0)),
        price=np.where(free, each("price", 1.0) * share, 0.0),
        binary=binary,
        integer=binary | each("integer", False),
        low=low,
        high=high,
        derived=derived,
        constraints=tuple(constraints),
        budget=rules.budget
        if rules.budget is not None or not binary[free].all() or not plain
        else ZERO_ONE_BUDGET,
        source=source,
        phrases={int(j): tuple(says) for j in np.flatnonzero(free) if (says := entries[chosen[j]].says)},
        actions=len(rules.actions),
    )


def has_counts(table: Table) -> bool:
    """Whether some column has only whole numbers, and not only 0 and 1."""
    whole = np.flatnonzero(~table.zero_one)
    for chunk in table.chunks() if len(whole) else ():
        cells = take_columns(chunk.X, whole)
        whole = whole[_no_fractions(cells)]
    return bool(len(whole))


def _no_fractions(X: Matrix) -> Bools:
    fractions = X.astype(np.float64)
    with np.errstate(invalid="ignore"):
        stored(fractions)[...] = stored(fractions) % 1 > 0
    return np.asarray(fractions.sum(axis=0)).ravel() == 0


def entry_columns(rules: Rules, table: Table) -> list[list[int]]:
    """The columns of each entry under [[features]]."""
    lookup = _features_by_name(table)
    return [_select(entry, lookup, f"features entry {k}") for k, entry in enumerate(rules.features, 1)]


def covered_by_entries(rules: Rules, table: Table) -> Bools:
    """The columns that some entry names or matches, so that the default does not apply to them."""
    covered = np.zeros(len(table.names), bool)
    for columns in entry_columns(rules, table):
        covered[columns] = True
    return covered


def frozen_by_name(rules: Rules, table: Table) -> Bools:
    """The columns that an entry with allow = "none" lists under `names`."""
    lookup = _features_by_name(table)
    named = np.zeros(len(table.names), bool)
    for entry in rules.features:
        if entry.allow == "none":
            named[[column for name in entry.names for column in lookup[name]]] = True
    return named


def _features_by_name(table: Table) -> dict[str, list[int]]:
    """What each name stands for: a feature, or all the features of a text column."""
    lookup = {name: [column] for name, column in table.position.items()}
    for column, values in table.categories.items():
        lookup[column] = [table.position[indicator(column, value)] for value in values]
    return lookup


def _matching(pattern: str, lookup: Mapping[str, list[int]]) -> list[str]:
    return [name for name in lookup if fnmatch.fnmatchcase(name, pattern)]


def _select(columns: Columns, lookup: Mapping[str, list[int]], place: str) -> list[int]:
    if not columns.names and not columns.match:
        raise InputError(f"{place} names no column. Give it `names` or `match`, or delete it.")
    names = list(columns.names)
    if unknown := [name for name in names if name not in lookup]:
        hint = suggestion(unknown[0], lookup) or " Check that these rules are for this data."
        raise InputError(f"{place} names {listing(unknown)}, which the data's features do not include.{hint}")
    for pattern in columns.match:
        found = _matching(pattern, lookup)
        if not found:
            raise InputError(f"in {place}, {pattern!r} matches no feature. Check its spelling and its case.")
        names += found
    return sorted({column for name in names for column in lookup[name]})


def _terms(rules: Rules, table: Table) -> Terms:
    """Each term may use those above it."""
    terms: dict[str, Expression] = {}
    for name, text in rules.terms.items():
        if name in table.position:
            raise InputError(f"the term {name!r} has the name of a column or an action. Rename it.")
        terms[name] = parse_formula(text, table.position, terms)
    if both := [action.name for action in rules.actions if action.name in rules.derived]:
        raise InputError(f"{both[0]!r} is an action, so it can have no formula. Delete one or the other.")
    return terms


def _derived(formulas: Mapping[str, str], table: Table, terms: Terms) -> tuple[tuple[int, Expression], ...]:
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
    alike: dict[tuple[Any, ...], list[str]] = {}
    settings = (threat.increase, threat.decrease, threat.price, threat.binary, threat.integer)
    keys = zip(*(a.tolist() for a in (*settings, threat.low, threat.high)), strict=True)
    for column, key in enumerate(keys):
        if (key[0] or key[1]) and column < len(threat.names) - threat.actions:
            alike.setdefault((*key, threat.phrases.get(column)), []).append(threat.names[column])
    features = []
    for (up, down, price, binary, integer, low, high, says), names in alike.items():
        entry = {"allow": "both" if up and down else "increase" if up else "decrease", "price": price}
        bounds = {key: value for key, value in (("min", low), ("max", high)) if np.isfinite(value)}
        features.append(entry | {"binary": binary} | ({} if binary else {"integer": integer} | bounds))
        features[-1] |= {"names": names} | ({"says": list(says)} if says else {})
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
    return {"source": threat.source} | written | {"default": "none", "features": features}
