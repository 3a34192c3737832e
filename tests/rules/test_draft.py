"""What a draft finds in a table, and what it leaves to the attacker. Synthetic data, unless it is named."""

import re
import tomllib

import numpy as np
import polars as pl
import pytest
from scipy import sparse
from sklearn.linear_model import LogisticRegression
from support.scikit_checks import require_polars_names

import redan
from redan.data import read_table, table_from
from redan.rules.check import check_rules
from redan.rules.choose import choose
from redan.rules.formulas import contradictions
from redan.rules.resolve import resolve


def checked(text, table):
    """The draft as an audit would hold it, once it has passed the audit's checks."""
    table = table_from(table) if isinstance(table, pl.DataFrame) else table
    rules, source = choose(tomllib.loads(text), table)
    return check_rules(rules, resolve(rules, table, source), table, np.arange(len(table.names)))


def inputs(threat):
    names = threat.names
    return {names[column]: {names[k] for k in formula.columns()} for column, formula in threat.derived}


def stated_shares(text):
    found = re.findall(r'(?ms)^"([^"]+)" = .*?holds on ([\d.]+)%', text)
    return {name: float(share) / 100 for name, share in found}


def flows(rows=900, seed=0):
    rng = np.random.default_rng(seed)
    packets = np.ceil(rng.lognormal(1.5, 1.2, rows))
    sent, received = np.round(packets * rng.uniform(40, 900, (2, rows)))
    duration = np.round(rng.lognormal(0, 2, rows), 3) * (packets > 1)
    with np.errstate(all="ignore"):
        rate = np.nan_to_num((sent + received) / duration, posinf=0)
    measured = {"packets": packets, "sent": sent, "received": received, "duration": duration}
    computed = {"total": sent + received, "rate": rate, "mean": sent / packets, "log": np.log1p(received)}
    return pl.DataFrame(measured | computed | {"again": packets, "large": sent > 2000})


@pytest.mark.parametrize("order", [slice(None), slice(None, None, -1)])
def test_results_are_derived_from_measurements_in_any_order_of_columns(order):
    frame = flows().drop("again")
    threat = checked(redan.draft_rules(frame[:, order]), flows(seed=1).drop("again"))
    assert set(np.compress(threat.free, threat.names)) == {"packets", "sent", "received", "duration"}
    assert inputs(threat)["total"] == {"sent", "received"}


def test_no_formula_fails_on_new_rows_more_often_than_it_says():
    def damaged(rows, seed):
        wrong = np.random.default_rng(seed).random(rows) < 0.03
        return flows(rows, seed).with_columns(pl.col("total") + wrong * 7.0)

    text = redan.draft_rules(damaged(900, 0))
    assert '\n# "total" = ' in text
    text, table = text.replace('# "total"', '"total"'), table_from(damaged(5000, 1))
    threat, shares = checked(text, table), stated_shares(text)
    for column, wrong in contradictions(threat, dict(threat.derived), table.X).items():
        assert 0.9 < shares[table.names[column]] <= 1 - wrong.mean()


@pytest.mark.parametrize("rows", [1, 2, 7, 40, 900])
def test_columns_that_only_go_together_stay_free(rows):
    rng = np.random.default_rng(rows)
    size = rng.lognormal(3, 1, rows)
    flag = rng.random(rows) < 0.3
    columns = {f"count{k}": rng.poisson(size * (k + 1)) for k in range(6)}
    frame = pl.DataFrame(columns | {"flag": flag, "twin": flag, "larger": size + 50 * rng.random(rows)})
    frame = frame.with_columns(size=size, least=pl.min_horizontal("count0", "count2") + 1)
    threat = checked(redan.draft_rules(frame), frame)
    assert threat.free[:-1].all() and not threat.constraints and (threat.high[~threat.binary] == np.inf).all()


def test_a_boundary_that_the_rows_press_against_is_a_constraint():
    rng = np.random.default_rng(0)
    sizes = [rng.integers(1500, size=count) for count in rng.integers(1, 5, size=600)]
    frame = pl.DataFrame({"least": map(min, sizes), "most": map(max, sizes)})
    frame = frame.with_columns(share=np.clip(rng.normal(0.7, 0.3, 600), 0, 1))
    threat = checked(redan.draft_rules(frame), frame)
    assert [constraint.text for constraint in threat.constraints] == ["least <= most"]
    assert threat.high.tolist() == [np.inf, np.inf, 1]


def test_a_column_whose_formula_is_in_doubt_costs_nothing():
    frame = flows().select("sent", "duration", squashed=(pl.col("sent") / 5000).tanh())
    frame = frame.with_columns(mostly=pl.max_horizontal("duration", pl.col("sent") / 1e5 - 0.1))
    threat = checked(redan.draft_rules(frame), frame)
    assert (
        threat.free.all() and threat.price[0] > 0 and threat.price[2] == 0 and threat.price[[1, 3]].min() == 0
    )


def test_bins_follow_from_their_column_and_not_from_each_other():
    bins = {"low": pl.col("sent") < 1000, "high": pl.col("sent") >= 1000}
    frame = flows().select("sent", **bins)
    assert inputs(checked(redan.draft_rules(frame), frame)) == {"low": {"sent"}, "high": {"sent"}}


def apps(rows=900):
    rng = np.random.default_rng(0)
    calls = {f"call{k}": rng.poisson(40 / (k + 1) ** 3, rows) for k in range(30)}
    flags = {f"P{k}": (rng.random(rows) < 3 / (k + 5)) * (k < 39) for k in range(40)}
    totals = {"asked": sum(flags.values()), "risky": sum(list(flags.values())[::3][:12])}
    return pl.DataFrame(calls | {"calls": sum(calls.values())} | flags | totals).cast(pl.Float64)


@pytest.mark.parametrize("stored", [np.asarray, sparse.csr_array])
def test_totals_have_the_terms_that_no_row_sets_and_tell_flags_from_counts(stored):
    table = table_from(apps())
    table = table.remade(lambda chunk: stored(chunk.X))
    text = redan.draft_rules(table)
    threat = checked(text, table)
    assert "sum(`call0..call29`)" in text and "sum(`P0..P39`)" in text
    assert inputs(threat)["risky"] == {f"P{k}" for k in range(0, 36, 3)}
    assert table.zero_one[29] and threat.binary.tolist() == [name[0] == "P" for name in threat.names]


def test_a_dropped_column_inside_a_run_is_no_part_of_its_total():
    frame = apps().insert_column(40, pl.Series("vt", np.arange(900) % 7))
    text = redan.draft_rules(frame, drop="vt")
    assert len(inputs(checked('default = "none"\n' + text, frame))["asked"]) == 40


def test_one_hot_groups_and_codes_are_recognised():
    rng = np.random.default_rng(0)
    kind = rng.integers(3, size=600)
    frame = pl.DataFrame(
        {"bytes": rng.integers(9000, size=600), "Protocol": rng.choice([1, 6, 17], 600)}
        | {"hops": rng.choice([64, 128, 255], 600, p=[0.1, 0.85, 0.05])}
        | {name: (kind == k) * 1 for k, name in enumerate(["red", "green", "blue"])}
    )
    text = redan.draft_rules(frame)
    threat = checked(text, frame)
    assert tomllib.loads(text)["one_hot"] == [{"names": ["red", "green", "blue"]}]
    assert (threat.price[1], threat.flat_price[1]) == (0, 1)
    assert threat.price[2] * (255 - 64) <= 1.01


def test_a_draft_for_a_model_covers_what_it_reads_and_what_that_follows_from():
    require_polars_names()
    frame = flows()
    y = (frame["mean"] > 700).to_numpy()
    model = LogisticRegression().fit(frame.select("mean", "duration"), y)
    rules = tomllib.loads(redan.draft_rules(frame, model=model))
    assert rules["derived"] == {"mean": "sent / packets"}
    assert {name for entry in rules["features"] for name in entry["names"]} == {"packets", "sent", "duration"}
    assert redan.audit(model, frame, y, rules=rules, limit=5, jobs=1).summary["evaded"] > 0


def test_the_draft_of_kronodroid_has_its_totals_and_fits_the_next_year(real_data):
    text = redan.draft_rules(real_data / "kronodroid/2019.csv.gz")
    later = read_table([real_data / "kronodroid/2020.csv.gz"])
    threat, shares = checked(text, later), stated_shares(text)
    assert set(inputs(threat)) >= set(
        tomllib.loads((real_data / "kronodroid/rules.toml").read_text())["derived"]
    )
    for column, wrong in contradictions(threat, dict(threat.derived), later.X).items():
        assert shares[later.names[column]] <= 1 - wrong.mean()


def rounded_columns(frame):
    size, packets, hits = (frame[name].to_numpy() for name in ("size", "packets", "hits"))
    return frame.with_columns(
        kilobytes=size // 1024, percent=np.round(100 * hits / packets), share=np.round(hits / packets, 2)
    )


@pytest.mark.parametrize("column", ["kilobytes", "percent", "share"])
def test_a_formula_covers_the_true_value_of_a_rounded_column(column):
    rng = np.random.default_rng(0)
    packets = rng.integers(20, 400, 1800)
    measured = {"size": rng.integers(500, 90_000, 1800), "packets": packets, "hits": rng.integers(1, packets)}
    frame = rounded_columns(pl.DataFrame(measured)).select(*measured, column)
    threat = checked(redan.draft_rules(frame[:900]), frame[900:])
    formula = dict(threat.derived)[threat.names.index(column)]
    unseen = frame[900:].to_numpy().T
    low, high = (formula.evaluate(unseen.__getitem__, range_share=lambda end=end: end) for end in (0, 1))
    assert ((low - 1e-9 <= unseen[-1]) & (unseen[-1] <= high + 1e-9)).all()
    assert (high - low).max() <= 1 + 1e-9
