"""Applying a preset's edits to rows, as the tests of presets do."""

import tomllib

import numpy as np

from redan.data import Table, align
from redan.rules.draft import draft
from redan.rules.edits import apply
from redan.rules.presets import PRESETS
from redan.rules.resolve import mentioned, resolve, with_actions
from redan.rules.schema import parse_rules
from support.numeric_problems import dense


def table_of(records, names=None, **more):
    names = tuple(names or records[0])
    X = np.array([[record[name] for name in names] for record in records], float)
    return Table(names, X, np.ones(len(X), np.int8), np.arange(len(X)), **more)


def preset(name, table):
    """The preset as `redan rules` prints it, read back."""
    rules = parse_rules(tomllib.loads(draft(table, name)), name)
    assert rules == PRESETS[name](table)
    table = align(table, table.names, None, sorted(mentioned(rules, table)))[0]
    return resolve(rules, table, name), with_actions(rules, table)


def edit(threat, X, row, values):
    columns = np.array([threat.names.index(name) for name in values])
    return apply(threat, X, dense(row, columns, np.array([list(values.values())], float)))


def extremes(threat, X, proposals, mixtures=200):
    """The least and the most of each column, over many mixtures of values in the ranges."""
    rng = np.random.default_rng(0)
    lucks = [lambda: 0.0, lambda: 1.0, *[lambda: rng.choice([1e-12, 1.0, rng.random()])] * mixtures]
    rows = np.array([apply(threat, X, proposals, luck).X for luck in lucks])
    return rows.min(axis=0), rows.max(axis=0)
