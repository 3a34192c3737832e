"""Which columns hardening works with: those that the model takes, may learn from, or only the rules read."""

from dataclasses import dataclass, replace

import numpy as np

from redan.auditor.binding import bind_rules
from redan.core.arrays import Ints
from redan.data import Table, align
from redan.models.detector import Detector, Options
from redan.models.inputs import require_agreement
from redan.rules import choose as rule_choice
from redan.rules.check import check_rules
from redan.rules.resolve import mentioned, resolve, with_actions
from redan.rules.schema import Rules
from redan.rules.threat import Threat
from redan.training.leakage import ColumnSelection, Patterns, select_columns


@dataclass(frozen=True)
class HardeningColumns:
    """The user's table and rules, over every column that the model or the rules read."""

    table: Table
    rules: Rules
    threat: Threat
    # The columns that the saved model takes. To stand in for a model or to read columns by position, it may
    # have to take some that were left out, and gives them no weight.
    model_names: tuple[str, ...]
    selection: ColumnSelection
    # The user's own model over `table`, if one was given.
    users_model: Detector | None = None
    # The positions of its inputs.
    users_inputs: Ints | None = None

    @property
    def taken(self) -> Ints:
        """The positions of the columns that the saved model takes."""
        return np.array([self.table.position[name] for name in self.model_names])

    @property
    def learnable(self) -> Ints:
        """The positions of the columns that it may learn from."""
        return np.array([self.table.position[name] for name in self.selection.table.names])


def columns_for_data(
    table: Table, given: rule_choice.RulesSource, drop: Patterns, keep: Patterns
) -> HardeningColumns:
    """The columns for a new model, which reads all that are not left out."""
    selection = select_columns(table, drop, keep)
    taken = selection.table if table.named else table
    # A flow preset works from the whole record, whichever of its columns the model reads.
    whole_record = table.layout or rule_choice.is_flow_preset(given, table)
    rules, source = rule_choice.choose(given, table if whole_record else taken, uncut=table)
    rules_only = sorted(mentioned(rules, table) - set(taken.names))
    table = align(table, taken.names, len(taken.names), rules_only)[0] if rules_only else taken
    threat = resolve(rules, table, source)
    columns = HardeningColumns(with_actions(rules, table), rules, threat, taken.names, selection)
    return replace(columns, threat=check_rules(rules, threat, columns.table, read=columns.learnable))


def columns_like(
    model: object,
    table: Table,
    given: rule_choice.RulesSource,
    drop: Patterns,
    keep: Patterns,
    options: Options,
) -> HardeningColumns:
    """The columns for a model that takes the same ones as the user's `model`."""
    aligned, rules, threat = bind_rules(model, table, options, given)
    require_agreement(aligned, aligned.ambiguities)
    taken = aligned.with_columns(()).table
    selection = select_columns(taken, drop, keep)
    return HardeningColumns(
        aligned.table, rules, threat, taken.names, selection, aligned.detector, aligned.source
    )
