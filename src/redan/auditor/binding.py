"""Joining a model, a table and rules, so that all three speak of the same columns."""

from typing import Any

import numpy as np

from redan.core.errors import InputError
from redan.core.spool import Values
from redan.data import Table
from redan.models.detector import Options
from redan.models.inputs import AlignedModel, open_readings
from redan.rules.choose import RulesSource, choose
from redan.rules.resolve import mentioned, resolve
from redan.rules.schema import Rules
from redan.rules.threat import Threat


def bind_rules(
    model: Any, table: Table, options: Options, given: RulesSource
) -> tuple[AlignedModel, Rules, Threat]:
    """As `bind`, keeping too the columns that only the rules read."""
    bound = open_readings(model, table, options)
    table = bound.full_table
    # A flow preset works from the whole record, whichever of its columns the model reads.
    rules, source = choose(given, table if table.layout else bound.table)
    if (also := mentioned(rules, table) - set(bound.table.names)) or rules.actions:
        bound = bound.with_columns(sorted(also), rules)
    return bound, rules, resolve(rules, bound.table, source)


def refuse_constant(bound: AlignedModel, *scores: Values) -> None:
    """A model that gives one score to everything is being misread, and any proof about it would be empty."""
    table, count = bound.table, sum(part.count for part in scores)
    low, high = min(part.low for part in scores), max(part.high for part in scores)
    if not count:
        raise InputError(
            f"The model can score no row of {table.source}. Fill missing cells as you did for training."
        )
    if bound.detector.stateful:
        return
    both = all(table.counts)
    if low != high or not (both or count >= 100):
        return
    rng = np.random.default_rng(0)
    probes = (rng.random((33, len(table.names))) < np.linspace(0, 1, 33)[:, None]).astype(np.uint8)
    if not both and not table.zero_one.all():
        # Flows of one attack often share a leaf in every tree, and so do rows of zeros and ones.
        probes = probes * np.where(table.zero_one, 1, np.round(10 ** rng.uniform(0, 8, probes.shape)))
    others = bound.detector.score(probes)
    if (others[~np.isnan(others)] == low).all():
        raise InputError(
            f"The model gives every row of {table.source} the same score, {low:.6g}. Check that it was "
            "fitted on these columns, at this scale; for XGBoost, try --zeros missing or --zeros value."
        )
