"""Joining a model, a table and rules, so that all three speak of the same columns."""

from redan.data.table import TableT
from redan.models.detector import Options
from redan.models.inputs import AlignedModel, open_readings
from redan.rules.check import check_rules
from redan.rules.choose import RulesSource, choose, is_flow_preset
from redan.rules.resolve import mentioned, resolve
from redan.rules.schema import Rules
from redan.rules.threat import Threat


def bind_rules(
    model: object, table: TableT, options: Options, given: RulesSource
) -> tuple[AlignedModel[TableT], Rules, Threat]:
    """Open a model for a table, resolve the rules over its columns, and check them against its rows.

    Gives the model with all its readings, over the columns that it or the rules read; the rules as written;
    and the rules as arrays over those columns. If `given` is None, the rules are the table's default.
    """
    aligned = open_readings(model, table, options)
    full = aligned.full_table
    # A flow preset describes the whole record, whichever of its columns the model reads.
    whole_record = full.layout or is_flow_preset(given, full)
    described = aligned.with_columns(full.names).table if whole_record else aligned.table
    rules, source = choose(given, described, uncut=full)
    unread = mentioned(rules, full) - set(aligned.table.names)
    if unread or rules.actions:
        aligned = aligned.with_columns(sorted(unread), rules)
    threat = resolve(rules, aligned.table, source, uncut=full)
    return aligned, rules, check_rules(rules, threat, aligned.table, read=aligned.source, uncut=full)
