"""Refusing rules that freeze, without naming it, a column that follows from editable ones.

Such a column changes in every real attack. Held fixed, it lets the model see the unedited row.
"""

from collections.abc import Sequence

import numpy as np
from scipy import sparse

from redan.core.arrays import Bools, Ints, Matrix, take_columns
from redan.core.errors import InputError, listing
from redan.core.spool import join_rows
from redan.data.table import BaseTable, indicator
from redan.rules.edits import columns_of
from redan.rules.relations import Relation, find_relations
from redan.rules.relations.sample import LONG_SUM
from redan.rules.relations.sums import prefix_families
from redan.rules.rounding import decimal_unit
from redan.rules.schema import Rules, toml_value
from redan.rules.selection import entry_columns, frozen_by_name
from redan.rules.threat import Threat

SAMPLE_ROWS = 2000
_MOST_GROUPS = 24
_ROWS_FOR_DIGITS = 200
# The rows of a text column whose values may be too rare to confirm a relation.
_MOST_UNEXPLAINED = 40
_MOST_FORMULAS = 12
_LONGEST_FORMULA = 10_000


def sample_rows(table: BaseTable, count: int = SAMPLE_ROWS) -> Matrix:
    """Up to `count` of the table's rows, in its order. They do not depend on how it is cut into chunks."""
    wanted = np.sort(np.random.default_rng(0).choice(table.length, min(count, table.length), replace=False))
    parts = []
    for chunk in table.chunks():
        parts.append(chunk.X[wanted[(wanted >= 0) & (wanted < len(chunk))]])
        wanted = wanted - len(chunk)
    return join_rows(parts)


def check_frozen(
    rules: Rules, threat: Threat, table: BaseTable, sample: Matrix, is_read: Bools, uncut: BaseTable
) -> None:
    """Raise InputError if `sample` shows a column that the model reads to be wrongly frozen."""
    if not (is_read & threat.frozen).any():
        return
    unvouched = threat.frozen & ~frozen_by_name(rules, table) & ~_tied(threat)
    targets = is_read & unvouched
    if not targets.any():
        return
    # Where total = a + b is a formula, b = total - a is the same fact, and no sign that b can move.
    excluded: dict[int, set[int]] = {}
    for column, _ in threat.derived:
        for source in threat.with_inputs([column]):
            excluded.setdefault(source, set()).add(column)
    groups = [] if table.zero_one[targets].all() else _groups(rules, threat, table)

    # A ratio's other operand may be a column that nothing reads.
    unread = [at for at in np.flatnonzero(~uncut.zero_one) if uncut.names[at] not in table.position]
    names = [*threat.names, *(uncut.names[place] for place in unread)]
    targets, drivers = (np.pad(marks, (0, len(unread))) for marks in (targets, threat.movable))
    links = np.pad(unvouched & ~is_read & ~table.zero_one, (0, len(unread)), constant_values=True)
    if unread:
        parts = [sample, take_columns(sample_rows(uncut), np.array(unread))]
        sample = sparse.hstack(parts, format="csr") if any(map(sparse.issparse, parts)) else np.hstack(parts)
        places = [uncut.position.get(name, 0) for name in names]
        _exclude_results(excluded, sample, places, np.flatnonzero(targets | links), len(threat.names))

    def following(columns: Bools, sources: Bools) -> list[Relation]:
        found = find_relations(sample, names, columns, sources, groups, excluded)
        return _of_whole_columns(found, table, sample)

    # An unread column that follows from editable ones passes their changes on.
    chain: list[Relation] = []
    while not (relations := following(targets, drivers)):
        if links.sum() > targets.sum():
            # It is then quicker to ask first which of them a target follows from.
            read = [column for relation in following(targets, links) for column in relation.inputs]
            links &= np.isin(np.arange(len(links)), read)
        if not (moving := following(links & ~drivers, drivers)):
            return
        drivers[[link.column for link in moving]] = True
        chain += moving
    raise InputError(_refusal(names, relations, chain))


def _of_whole_columns(relations: list[Relation], table: BaseTable, sample: Matrix) -> list[Relation]:
    """The relations, less those for a text column of which only a value or so goes with other columns."""
    for name, values in table.categories.items():
        features = {table.position.get(indicator(name, value)) for value in values}
        own = [relation for relation in relations if relation.column in features]
        if not own:
            continue
        explained = sum(cells.sum() for cells in columns_of(sample, [found.column for found in own]).values())
        if len(own) < 2 or sample.shape[0] - explained > _MOST_UNEXPLAINED:
            relations = [relation for relation in relations if relation not in own]
    return relations


def _exclude_results(
    excluded: dict[int, set[int]], sample: Matrix, places: list[int], targets: Ints, first_unread: int
) -> None:
    """Add to `excluded` the unread columns that are likelier to be a target's result than its operand.

    Results are usually added at the end of a table. But a quotient has more decimals than its operands, and
    a total is no smaller than its parts.
    """
    cells = columns_of(sample[:_ROWS_FOR_DIGITS], [*targets.tolist(), *range(first_unread, len(places))])
    units = {column: decimal_unit(values) for column, values in cells.items()}
    unread = np.arange(first_unread, len(places))
    values = np.array([cells[column] for column in unread.tolist()])
    unit = np.array([units[column] for column in unread.tolist()])
    for target in targets.tolist():
        is_part = (unit == units[target]) & ~((values > cells[target]) | (values < 0)).any(axis=1)
        is_result = (np.take(places, unread) > places[target]) & (unit <= units[target]) & ~is_part
        excluded.setdefault(target, set()).update(unread[is_result].tolist())


def _tied(threat: Threat) -> Bools:
    """The columns of one-hot groups and equalities. The rules say how each follows from the others."""
    tied = np.zeros(len(threat.names), bool)
    sides = {(rule.text, id(rule.left), id(rule.right)) for rule in threat.constraints}
    for rule in threat.constraints:
        if rule.comparison == "==" or (rule.text, id(rule.right), id(rule.left)) in sides:
            tied[list(rule.columns())] = True
    return tied


def _groups(rules: Rules, threat: Threat, table: BaseTable) -> list[Ints]:
    """Sets of columns that a table may hold the total of: all 0/1 features, an entry's, or a prefix's."""
    features = table.zero_one.copy()
    features[len(features) - threat.actions :] = False
    groups = [
        np.flatnonzero(features & threat.free).tolist(),
        np.flatnonzero(features).tolist(),
        *entry_columns(rules, table),
        *prefix_families(threat.names, np.flatnonzero(threat.free | features).tolist()),
    ]
    # Shorter sums are found without help.
    distinct = dict.fromkeys(tuple(group) for group in groups if len(group) > 3 and threat.free[group].any())
    return [np.array(group) for group in list(distinct)[:_MOST_GROUPS]]


def _refusal(columns: Sequence[str], relations: list[Relation], chain: list[Relation]) -> str:
    names = [columns[column] for column in sorted(relation.column for relation in relations)]
    for link in reversed(chain):
        if any(link.column in relation.inputs for relation in relations):
            relations = [link, *relations]
    subject = "It is frozen, yet follows" if len(names) == 1 else "They are frozen, yet follow"
    return "\n".join(
        [
            f"the model reads {listing(names)}. {subject}, in the unedited rows, from columns that the "
            "attacker can change. Add to the rules file (`redan rules DATA` prints a preset as one):",
            "[derived]",
            *(formula_line(columns, relation) for relation in _acyclic(relations)[:_MOST_FORMULAS]),
            "Or, for what truly stays fixed under attack:",
            "[[features]]",
            f"names = [{', '.join(map(toml_value, names))}]",
            'allow = "none"',
        ]
    )


def _acyclic(relations: list[Relation]) -> list[Relation]:
    """One relation for each equation. Of c = a / b and b = a / c, that of the later column is kept."""
    kept: list[Relation] = []
    for relation in sorted(relations, key=lambda relation: -relation.column):
        if not any(relation.column in other.inputs and other.column in relation.inputs for other in kept):
            kept.append(relation)
    return kept[::-1]


def formula_line(columns: Sequence[str], relation: Relation) -> str:
    """The relation as a line under [derived], or as a comment if its formula is unknown or too long."""
    name = toml_value(columns[relation.column])
    if relation.formula and len(relation.formula) <= _LONGEST_FORMULA:
        caution = "  # add any term that these rows never set" if len(relation.inputs) > LONG_SUM else ""
        return f"{name} = {toml_value(relation.formula)}{caution}"
    if relation.argument and len(relation.argument) <= _LONGEST_FORMULA:
        return f"# {name} is a monotone function of {toml_value(relation.argument)}: write its formula"
    return f"# {name} is a function of {listing(columns[column] for column in relation.inputs)}"
