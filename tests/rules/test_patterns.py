"""Ranges, sums and group formulas. On synthetic data."""

import tomllib

import numpy as np
import polars as pl
import pytest
from sklearn.tree import DecisionTreeClassifier
from support.manual import ROOT

import redan
from redan import InputError
from redan.data import read_table, table_from
from redan.rules.choose import choose
from redan.rules.edits import Proposals, apply
from redan.rules.patterns import expanded
from redan.rules.resolve import resolve, with_actions
from redan.rules.schema import parse_rules, to_toml
from redan.rules.selection import frozen_by_name

COLUMNS = ["size", "x1", "y1", "x2", "y2", "x10", "y10", "a [b]", "x_total"]


def written_out(**rules):
    return expanded(parse_rules(rules, "the rules"), COLUMNS)


@pytest.mark.parametrize(
    ("formula", "expected"),
    [
        ("sum(`x?`)", "(x1 + x2)"),
        ("sum(`x*`)", "(x1 + x2 + x10)"),
        ("sum(`x1..x10`)", "(x1 + x2 + x10)"),
        ("sum(`y2 .. a [b]`)", "(y2 + x10 + y10 + `a [b]`)"),
        ("2 * sum(`x?`, size)", "2 * (x1 + x2 + size)"),
        ("sum(`x?` * `y?`)", "((x1 * y1) + (x2 * y2))"),
        ("sum(min(`x?`, 1))", "((min(x1, 1)) + (min(x2, 1)))"),
        ("sum(old(`x?`))", "((old(x1)) + (old(x2)))"),
        ("max(size,  `a [b]`)", "max(size,  `a [b]`)"),
    ],
)
def test_a_sum_is_written_out(formula, expected):
    assert written_out(derived={"x_total": formula}).derived == {"x_total": expected}


def test_patterns_pair_up_by_name_whatever_the_order_of_the_table():
    rules = parse_rules({"derived": {"out_*": "2 * `in_*`"}, "constraints": ["`in_*` <= 5"]}, "")
    rules = expanded(rules, ["in_a", "in_b", "out_b", "out_a"])
    assert rules.derived == {"out_a": "2 * in_a", "out_b": "2 * in_b"}
    assert rules.constraints == ["in_a <= 5", "in_b <= 5"]


def test_a_name_that_looks_like_a_pattern_is_that_column():
    rules = parse_rules({"derived": {"a*": "`a..b` + `*`"}}, "")
    assert expanded(rules, ["a", "a*", "ab", "b", "a..b", "*"]) == rules


@pytest.mark.parametrize(
    ("rules", "cause"),
    [
        ({"derived": {"size": "`x?`"}}, "add one up with sum"),
        ({"derived": {"x?": "`y*`"}}, "gives 3 values"),
        ({"constraints": ["`x?` <= `y*`"]}, "equally long"),
        ({"derived": {"size": "sum(`x1..x3`)"}}, "'x3', in the range"),
        ({"derived": {"size": "sum(`y2..size`)"}}, "earlier column first"),
        ({"derived": {"size": "sum(`z*`)"}}, "is not a column"),
        ({"derived": {"size": "sum(`x?`"}}, "gives 2 values"),
        ({"derived": {"size": "sum()"}}, "something other than"),
        ({"actions": [{"name": "a0..a999999999", "price": 1}]}, "limit"),
        ({"features": [{"names": ["x1..x2"], "allow": "none"}]}, "go under `match`"),
    ],
)
def test_a_bad_pattern_is_refused(rules, cause):
    table = table_from(pl.DataFrame(np.eye(len(COLUMNS)), COLUMNS))
    with pytest.raises(InputError, match=cause):
        resolve(choose({"default": "none"} | rules, table)[0], table, "")


def test_a_range_runs_over_the_whole_table_and_vouches_for_nothing():
    table = table_from(pl.DataFrame(np.eye(len(COLUMNS)), COLUMNS))
    entry = {"match": ["y10..x_total"], "allow": "increase", "binary": True}
    rules = {"default": "none", "features": [entry, {"match": ["size..x1"], "allow": "none"}]}
    rules, _ = choose(rules, table.keep(("x_total", "size", "y10")), uncut=table)
    assert np.compress(resolve(rules, table, "").free, COLUMNS).tolist() == ["y10", "a [b]", "x_total"]
    assert not frozen_by_name(rules, table).any()


def test_a_sum_of_thousands_of_columns_is_evaluated():
    table = table_from(np.r_[np.arange(6000.0), 0][None])
    rules = {"default": "none", "derived": {"f6000": "sum(`f0..f5999`)"}}
    rules = parse_rules(tomllib.loads(to_toml(choose(rules, table)[0])), "")
    formula = resolve(rules, table, "").derived[0][1]
    assert formula.evaluate(lambda column: table.X[:, column]) == sum(range(6000))


def example(name):
    path = ROOT / "docs" / "examples" / name
    return path, len(path.read_text().splitlines())


def histograms(rows):
    rng = np.random.default_rng(0)
    counts = rng.poisson(rng.lognormal(2, 1, (rows, 256)))
    size = counts.sum(axis=1)
    return counts, pl.DataFrame({f"hist{k}": counts[:, k] / size for k in range(256)} | {"size": size})


def test_appending_bytes_to_a_histogram_takes_15_lines():
    path, lines = example("append-bytes.toml")
    counts, frame = histograms(1)
    rules, source = choose(path, table_from(frame))
    table = with_actions(rules, table_from(frame))
    columns = np.array([table.position["append7"], table.position["append200"]])
    edit = Proposals(np.array([0]), np.array([0, 2]), columns, np.array([30.0, 500.0]))
    edited = apply(resolve(rules, table, source), table.X, edit).X[0]
    counts[0, [7, 200]] += [30, 500]
    np.testing.assert_allclose(edited[:257], [*(counts[0] / counts.sum()), counts.sum()])
    assert lines <= 15


def test_a_sum_in_a_group_formula_is_recomputed():
    counts = np.arange(1.0, 101)
    table = table_from(np.r_[counts, counts / counts.sum()][None])
    free = {"match": "f0..f99", "allow": "both", "price": 1}
    rules, _ = choose({"features": [free], "derived": {"f100..f199": "`f0..f99` / sum(`f0..f99`)"}}, table)
    edits = Proposals(np.array([0, 0]), np.array([0, 1, 2]), np.array([3, 8]), np.array([900.0, 0]))
    edited = apply(resolve(rules, table, ""), table.X, edits).X
    np.testing.assert_allclose(edited[:, 100:], edited[:, :100] / edited[:, :100].sum(axis=1, keepdims=True))
    assert len(rules.terms) == 1


def test_an_audit_finds_the_fewest_bytes_to_append():
    counts, frame = histograms(60)
    y = (frame["hist65"] < frame["hist65"].quantile(0.2)).to_numpy()
    model = DecisionTreeClassifier(max_depth=1).fit(frame, y)
    found = redan.audit(model, frame, y, rules=example("append-bytes.toml")[0], limit=3, jobs=1).rows
    cut = model.tree_.threshold[0]
    for row in found.iter_rows(named=True):
        own = counts[row["row"]]
        assert row["edits"]["append65"] == np.floor((cut * own.sum() - own[65]) / (1 - cut)) + 1


def test_the_rules_of_kronodroid_take_40_lines(real_data):
    path, lines = example("kronodroid.toml")
    table = read_table([real_data / "kronodroid/2019.csv.gz"])
    short, long = (
        resolve(choose(each, table)[0], table, "") for each in (path, real_data / "kronodroid/rules.toml")
    )
    for setting in ("increase", "decrease", "price", "binary", "integer"):
        np.testing.assert_array_equal(getattr(short, setting), getattr(long, setting))
    assert {c: f.linear() for c, f in short.derived} == {c: f.linear() for c, f in long.derived}
    assert lines <= 40 and max(map(len, path.read_text().splitlines())) <= 110
