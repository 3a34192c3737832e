"""Joining a model, a table and rules, so that all three speak of the same columns."""

from redan.data.table import TableT
from redan.models.detector import Detector, Options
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
    prefixes = _hashed_prefixes(aligned.detector)
    if new_tokens := sorted(name for name in _named(rules) - set(full.names) if name.startswith(prefixes)):
        # A model that hashes tokens reads those that it is opened for.
        return bind_rules(model, full.keep((*full.names, *new_tokens)), options, given)
    if unread or rules.actions:
        aligned = aligned.with_columns(sorted(unread), rules)
    threat = resolve(rules, aligned.table, source, uncut=full)
    return aligned, rules, check_rules(rules, threat, aligned.table, read=aligned.source, uncut=full)


def unbounded_tokens(detector: Detector, rules: Rules, threat: Threat) -> str | None:
    """Why nothing is proven, if the rules let an edit add any token to a model that hashes tokens."""
    prefixes, named = _hashed_prefixes(detector), _named(rules)
    addable = (name for name, rises in zip(threat.names, threat.increase, strict=True) if rises)
    by_pattern = any(name.startswith(prefixes) and name not in named for name in addable)
    if by_pattern or (prefixes and rules.default in ("both", "increase")):
        return (
            "it hashes any token, and only the data's tokens were tried. For proofs, list the tokens that "
            'can be added under `names` in the rules, and write default = "none" or "decrease"'
        )
    return None


def _hashed_prefixes(detector: Detector) -> tuple[str, ...]:
    return tuple(tokenizer.prefix for tokenizer in detector.tokenizers if tokenizer.vocabulary is None)


def _named(rules: Rules) -> set[str]:
    return {name for entry in rules.features for name in entry.names}
