"""With `+both-ends`, the flow presets allow and price edits as those of release 0.2.0 did.

The rules in `presets` are what that release's `redan rules` printed for these two synthetic files.
"""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from support.numeric_problems import dense

from redan.data import align, read_table
from redan.rules.edits import apply
from redan.rules.presets import PRESETS
from redan.rules.resolve import resolve, with_actions
from redan.rules.schema import read_rules

HERE = Path(__file__).parent


@pytest.mark.parametrize(
    ("name", "data"), [("argus", "presets/flows.binetflow"), ("zeek", "inputs/conn.log")]
)
def test_both_ends_is_the_attacker_of_that_release(name, data):
    table = read_table(HERE / data, need_labels=False)
    # That release overlooked the payload that Zeek leaves unlogged in a connection of no duration.
    table = table.take(np.flatnonzero(table.X[:, 0] > 0))
    table = align(table, table.names, None, ["IsTcp"])[0]
    both = read_rules(HERE / f"presets/{name}.toml"), PRESETS[f"{name}+both-ends"](table)
    old, new = (resolve(rules, table, name) for rules in both)
    assert old.names == new.names
    rng, X, columns = np.random.default_rng(0), with_actions(both[0], table).X, np.flatnonzero(old.free)
    rows = rng.integers(len(X), size=3000)
    steps = np.floor(
        rng.integers(2, size=(3000, len(columns)))
        * rng.uniform(0, 20, (3000, len(columns)))
        / old.price[columns]
    )
    proposals = replace(dense(0, columns, X[rows][:, columns] + steps), row=rows)
    was, now = apply(old, X, proposals), apply(new, X, proposals)
    # The one difference: a port that refused sends no payload.
    is_impossible = np.zeros(len(rows), bool)
    if name == "zeek":
        replies = steps[:, [old.names[column].endswith("resp_bytes") for column in columns]].ravel()
        is_impossible = (X[rows, table.position["conn_state=REJ"]] == 1) & (replies > 0)
    assert 0.1 < now.valid.mean() < 0.9
    np.testing.assert_array_equal(now.valid, was.valid & ~is_impossible)
    np.testing.assert_allclose(now.cost[now.valid], was.cost[now.valid])
    np.testing.assert_allclose(now.X[now.valid], was.X[now.valid])
