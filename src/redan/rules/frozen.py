"""Refusing rules that freeze, without naming it, a column that follows from editable ones.

Such a column changes in every real attack. Held fixed, it lets the model see the unedited row.
"""

import re
from collections.abc import Sequence

import numpy as np
from scipy import sparse

from redan.core.arrays import Bools, Ints, Matrix, take_columns
from redan.core.errors import InputError, listing
from redan.core.spool import join_rows
from redan.data.table import BaseTable
from redan.rules.relations import Relation, find_relations
from redan.rules.schema import Rules, toml_value
from redan.rules.selection import entry_columns, frozen_by_name
from redan.rules.threat import Threat

SAMPLE_ROWS = 2000
# What ends the prefix of a family of columns, as in "permission::SEND_SMS".
_PREFIX = re.compile(r".+?(?=\s*::|[_.:/ ])")
_MOST_GROUPS = 24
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
    targets = is_read & threat.frozen
    if targets.any():
        targets &= ~frozen_by_name(rules, table) & ~_tied(threat)
    if not targets.any():
        return
    # Where total = a + b is a formula, b = total - a is the same fact, and no sign that b can move.
    excluded: dict[int, set[int]] = {}
    for column, _ in threat.derived:
        for source in threat.with_inputs([column]):
            excluded.setdefault(source, set()).add(column)
    groups = [] if table.zero_one[targets].all() else _groups(rules, threat, table)

    # A ratio's other operand may be a column that nothing reads. But such a column may as well be the
    # result, and results are usually added at the end. So only those before a target are its operands.
    places = {int(at): uncut.position.get(threat.names[at], 0) for at in np.flatnonzero(targets)}
    numeric = np.flatnonzero(~uncut.zero_one[: max(places.values())])
    unread = [place for place in numeric if uncut.names[place] not in table.position]
    for target, own in places.items():
        later = (len(targets) + k for k, place in enumerate(unread) if place > own)
        excluded.setdefault(target, set()).update(later)
    if unread:
        parts = [sample, take_columns(sample_rows(uncut), np.array(unread))]
        sample = sparse.hstack([sparse.csr_array(part) for part in parts], format="csr")
    names = [*threat.names, *(uncut.names[place] for place in unread)]
    targets, drivers = (np.pad(marks, (0, len(unread))) for marks in (targets, threat.movable))
    if relations := find_relations(sample, names, targets, drivers, groups, excluded):
        raise InputError(_refusal(names, relations))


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
    families: dict[str, list[int]] = {}
    for column in np.flatnonzero(threat.free | features).tolist():
        if prefix := _PREFIX.match(threat.names[column]):
            families.setdefault(prefix[0], []).append(column)
    groups = [
        np.flatnonzero(features & threat.free).tolist(),
        np.flatnonzero(features).tolist(),
        *entry_columns(rules, table),
        *sorted(families.values(), key=len, reverse=True),
    ]
    # Shorter sums are found without help.
    distinct = dict.fromkeys(tuple(group) for group in groups if len(group) > 3 and threat.free[group].any())
    return [np.array(group) for group in list(distinct)[:_MOST_GROUPS]]


def _refusal(columns: Sequence[str], relations: list[Relation]) -> str:
    names = [columns[column] for column in sorted(relation.column for relation in relations)]
    subject = "It is frozen, yet follows" if len(names) == 1 else "They are frozen, yet follow"
    return "\n".join(
        [
            f"the model reads {listing(names)}. {subject}, in the unedited rows, from columns that the "
            "attacker can change. Add to the rules file (`redan rules DATA` prints a preset as one):",
            "[derived]",
            *(_formula_line(columns, relation) for relation in _acyclic(relations)[:_MOST_FORMULAS]),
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


def _formula_line(columns: Sequence[str], relation: Relation) -> str:
    """The relation as a line under [derived], or as a comment if its formula is unknown or too long."""
    name = toml_value(columns[relation.column])
    if relation.formula and len(relation.formula) <= _LONGEST_FORMULA:
        return f"{name} = {toml_value(relation.formula)}"
    if relation.argument and len(relation.argument) <= _LONGEST_FORMULA:
        return f"# {name} is a monotone function of {toml_value(relation.argument)}: write its formula"
    return f"# {name} is a function of {listing(columns[column] for column in relation.inputs)}"
