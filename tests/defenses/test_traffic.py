"""Hardening for several budgets, for repeats and weights, by family, and under drift."""

import math

import lightgbm
import numpy as np
import polars as pl
import pytest
import xgboost
from support.hardening_tables import FLOW_RULES, apps, flows, small_fits
from support.outside_attacks import milp_breaks, padding_breaks

import redan
from redan.core.limits import UNLIMITED
from redan.data import table_from
from redan.defenses import certified
from redan.defenses.choice import conformal_threshold, fpr_interval
from redan.training import fit as training


@pytest.fixture(autouse=True)
def brief(monkeypatch):
    small_fits(monkeypatch)


def harden(X, y=None, **options):
    defaults = {"rules": "add-only", "budget": 2, "fpr": 0.02, "refit": False, "jobs": 1}
    return redan.harden(X, y, **defaults | options)


def frame_of(X, y, **more):
    return pl.DataFrame(X, [f"call{j}" for j in range(X.shape[1])]).with_columns(label=y, **more)


def proven(model, side, cost):
    record = model.report.record
    hits, rows = record[side]["proven"][record["budgets"].index(cost)]
    return hits / rows


def test_one_detector_holds_at_each_budget_and_a_milp_breaks_no_proof():
    X, y = apps(1_200)
    one, both = (harden(X, y, method="pieces", budget=budget) for budget in (2, [2, math.inf]))
    assert one.report.record["budgets"][-1] == UNLIMITED and "proven at any cost" in repr(one.report)
    assert proven(both, "after", UNLIMITED) > max(0.3, proven(one, "after", UNLIMITED) + 0.2)
    assert proven(both, "after", 2) > 0.75
    X, y = apps(90, seed=2)
    status = redan.audit(both, X, y, rules="add-only", budget=math.inf).rows["status"].to_numpy()
    layer, shift = both.lowered.form.layer, both.lowered.link.steps[0].shift
    broken = milp_breaks(layer.weights, layer.bias + shift, X[y == 1], True, False, 40)
    assert "proven" in status and not broken[status == "proven"].any()


def test_on_bits_l2_is_the_sum_at_the_squared_budget():
    X, y = apps(500)
    by_sum = harden(X, y, method="pieces", budget=4)
    by_norm = harden(X, y, method="pieces", rules={"default": "increase", "combine": "l2"}, budget=2)
    assert np.array_equal(by_sum.predict_proba(X), by_norm.predict_proba(X))


def with_common_lookalike(rows=900, copies=600):
    """Most of the malware is one vector, a benign app with one feature fewer."""
    X, y = apps(rows)
    common = X[y == 0][0].copy()
    common[np.flatnonzero(common)[0]] = 0
    return np.vstack([X, np.tile(common, (copies, 1))]), np.r_[y, np.ones(copies, np.int8)], common


def test_a_vector_that_is_most_of_the_malware_is_not_given_up():
    X, y, common = with_common_lookalike()
    model = harden(X, y, method="pieces", refit=True)
    assert model.predict(common[None])[0] == 1
    assert model.report.record["after"]["as_they_occur"]["detected_in_training"] > 0.9


def test_weights_count_as_repeats_do_and_both_figures_are_true():
    X, y = apps(500)
    counts = np.random.default_rng(0).integers(1, 6, len(y))
    new = apps(300, seed=1)
    repeated = harden(np.repeat(X, counts, axis=0), np.repeat(y, counts), method="sec-svm", test=new)
    weighted = harden(X, y, weight=counts, method="sec-svm", test=new)
    assert np.allclose(repeated.predict_proba(new[0]), weighted.predict_proba(new[0]))

    model = harden(frame_of(X, y, seen=counts), weight="seen", method="sec-svm")
    after, held = model.report.record["after"], model.held_out
    flagged = model.predict(X[held])
    assert "seen" not in model.names and after["detected"][0] == flagged[y[held] == 1].sum()
    for key, label in (("detected", 1), ("false_positives", 0)):
        share = np.average(flagged, weights=counts[held] * (y[held] == label))
        assert after["as_they_occur"][key] == pytest.approx(share)


def with_fragile_family(rows=2_500):
    """A small family of flows that lies among the benign ones, where no padding can be withstood."""
    frame, y = flows(rows)
    rng = np.random.default_rng(1)
    small = (
        frame.filter(y == 0)
        .sort("Dur")[len(y) // 4 : len(y) // 4 + 70]
        .with_columns(
            TotPkts=pl.Series(rng.integers(24, 27, 70), dtype=pl.Float64),
            SrcBytes=pl.Series(rng.integers(1_400, 1_440, 70), dtype=pl.Float64),
            DstBytes=pl.Series(rng.integers(3_000, 3_900, 70), dtype=pl.Float64),
        )
    )
    total = pl.col("SrcBytes") + pl.col("DstBytes")
    small = small.with_columns(
        Total=total, ByteRate=total / pl.col("Dur"), PacketRate=pl.col("TotPkts") / pl.col("Dur")
    ).with_columns(Size=total / pl.col("TotPkts"))
    kind = [*np.where(y, "probe", "none"), *["beacon"] * 70]
    return pl.concat([frame, small]).with_columns(kind=pl.Series(kind), label=np.r_[y, np.ones(70, np.int8)])


def test_a_small_family_is_not_traded_for_proofs(monkeypatch):
    # The floor is a claim about the default fit, not about the small one of the other tests.
    monkeypatch.undo()
    frame = with_fragile_family()
    model = harden(frame, family="kind", rules=FLOW_RULES, budget=20)
    families = {family["name"]: family for family in model.report.record["families"]}
    before, after = families["beacon"]["detected"]
    assert before > 0.8 and after >= before - 0.05 and families["beacon"]["rows"] == 70
    assert "beacon" in repr(model.report) and not any("kind" in name for name in model.names)


def test_a_family_that_a_named_method_gives_up_is_named_on_the_first_screen():
    X, y = apps(900)
    # This family is known only by a feature that it lacks, which no monotone model can use.
    X[:, 0] = 1
    hidden = np.flatnonzero(y == 0)[:150]
    X[hidden, 0], y[hidden] = 0, 1
    family = np.where(np.isin(np.arange(900), hidden), "quiet", "loud")
    model = harden(X, y, family=family, method="monotone")
    assert any("'quiet'" in warning for warning in model.report.document().warnings)


def test_test_rows_never_reach_the_model_and_copies_of_training_rows_are_not_judged(tmp_path):
    X, y = apps(500)
    new_X, new_y = apps(200, seed=1)
    frame_of(X, y).write_csv(tmp_path / "old.csv")
    later = frame_of(np.vstack([X[:50], new_X]), np.r_[y[:50], new_y])
    later.select(later.columns[::-1]).write_csv(tmp_path / "new.csv")
    model = harden(tmp_path / "old.csv", test=tmp_path / "new.csv", method="sec-svm", refit=True)
    other = harden(X, y, test=apps(200, seed=2), method="sec-svm")
    assert np.array_equal(model.predict_proba(X), other.predict_proba(X)) and not model.recipe["refit"]
    assert model.held_out.min() == 50 and model.held_out.max() == 249 and len(model.held_out) > 195
    malicious = new_X[model.held_out - 50][new_y[model.held_out - 50] == 1]
    assert model.report.record["after"]["detected"] == [model.predict(malicious).sum(), len(malicious)]


@pytest.mark.parametrize("kind", ["number", "text", "date"])
def test_time_holds_out_only_rows_later_than_every_training_row(kind):
    X, y = apps(300)
    days = np.random.default_rng(0).integers(0, 90, 300)
    dates = pl.Series(np.datetime64("2020-01-01") + days)
    seen = {"number": pl.Series(days), "text": dates.dt.strftime("%Y/%m/%d"), "date": dates}[kind]
    trained = redan.api.train(frame_of(X, y, when=seen), model="linear", time="when", refit=False)
    assert days[trained.split.train].max() < days[trained.split.test].min()
    assert trained.model.n_features_in_ == 40 and 60 < len(trained.split.test) <= 75


def test_a_split_by_family_holds_out_whole_families():
    X, y = apps(400)
    family = np.random.default_rng(0).choice(list("abcdefgh"), 400)
    trained = redan.api.train(frame_of(X, y, strain=family), model="linear", family="strain", split="family")
    train, test = (set(family[rows[y[rows] == 1]]) for rows in (trained.split.train, trained.split.test))
    assert train and test and not train & test and set(trained.families) == test


@pytest.mark.parametrize("kind", ["linear", "knn"])
def test_train_follows_the_weights(kind):
    X, y = apps(300)
    X, y = np.vstack([X, X]), np.r_[y, 1 - y]
    trained = redan.api.train(X, y, model=kind, weight=np.repeat([0.01, 1], 300), jobs=1)
    assert (trained.model.predict(X[300:]) == y[300:]).mean() > 0.9


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"family": "strain"}, "strain"),
        ({"time": "wen"}, "Did you mean 'when'"),
        ({"time": "when"}, "start with the year"),
        ({"weight": "when"}, "row 0"),
        ({"weight": -np.ones(300)}, "0 or more"),
        ({"weight": np.ones(3)}, "each of the 300 rows"),
        ({"weight": np.zeros(300)}, "0 for a whole class"),
        ({"split": "family"}, "one family"),
        ({"test": apps(300), "split": "random"}, "Give one of them"),
        ({"test": frame_of(*apps(300), when=pl.lit("3/7/2020"))}, "equal a training row"),
        ({"test": frame_of(apps(9)[0], np.ones(9, int))}, "no benign rows"),
        ({"budget": [2, math.nan]}, "budget is nan"),
    ],
)
def test_what_cannot_be_done_is_refused(options, words):
    with pytest.raises(redan.InputError, match=words):
        harden(frame_of(*apps(300), when=pl.lit("3/7/2020")), **options)


def test_the_interval_of_the_false_positive_rate_covers_the_true_one():
    rng = np.random.default_rng(0)
    low, high = fpr_interval(250, 0.02)
    rates = np.array([1 - conformal_threshold(rng.random(250), 0.02) for _ in range(2_000)])
    assert ((low < rates) & (rates < high)).mean() == pytest.approx(0.95, abs=0.015)


def test_before_is_judged_only_on_rows_that_it_never_saw_or_the_report_says_so():
    X, y = apps(600)

    def record(like):
        model = harden(X, y, like=like, method="sec-svm")
        return model.held_out, model.report.document().warnings[0]

    held_out, first = record(training.fit(table_from(X[:300], y[:300]), "linear"))
    assert held_out[y[held_out] == 1].min() >= 300 and "judged without" in first
    assert "stand-in" in record(training.fit(table_from(X, y), "linear"))[1]
    assert "cannot know" in record(xgboost.XGBClassifier(n_estimators=3).fit(X, y))[1]


@pytest.mark.parametrize("dual", [None, 2, certified.SUM_DUAL])
def test_interval_bounds_hold_for_every_edit_and_have_the_right_gradient(dual):
    rng = np.random.default_rng(0)
    matrices = [rng.normal(size=shape) for shape in ((5, 6), (7, 3), (4, 1))]
    X, reach = (
        rng.normal(size=(5, 4)),
        certified.Reach(*rng.random((2, 3, 4)) * (rng.random((2, 3, 4)) < 0.8)),
    )
    ball = dual and certified.NormBall(np.array([0.5, 0.4, 0.6, 0]), dual)

    def bounds(matrices):
        return certified.IntervalBounds(matrices, X, reach, ball, 1.0)

    moves = rng.uniform(-reach.down, reach.up, (500, 3, 4))
    if ball:
        cost = np.linalg.norm(moves[..., :3] / ball.radius[:3], 2 if dual == 2 else 1, axis=2, keepdims=True)
        moves[..., :3] /= np.maximum(cost, 1)
    network = certified.Dense(certified.as_layers(matrices))
    reached = network.margin((X[2:] + moves).reshape(-1, 4)).reshape(500, 3).min(axis=0)
    margin = bounds(matrices).margin
    assert np.allclose(margin[:2], network.margin(X[:2])) and (margin[2:] <= reached + 1e-9).all()
    slopes, nudges = rng.normal(size=5), [1e-7 * rng.normal(size=each.shape) for each in matrices]
    change = slopes @ (bounds([*map(np.add, matrices, nudges)]).margin - margin)
    predicted = sum(map(np.vdot, bounds(matrices).gradients(slopes), nudges))
    assert change == pytest.approx(predicted, rel=1e-4)


def test_a_network_on_flows_is_proven_and_padding_breaks_no_proof():
    frame, y = flows(900)
    plain = training.fit(table_from(*flows(600, seed=3)), "mlp", {"hidden_layer_sizes": [16]})
    model = harden(frame, y, rules=FLOW_RULES, budget=3, like=plain)
    assert "16-1" in model.description and proven(model, "after", 3) > 0.85
    frame, y = flows(100, seed=1)
    status = redan.audit(model, frame, y, rules=FLOW_RULES, budget=3).rows["status"].to_numpy()
    X = frame.to_numpy()
    assert not padding_breaks(model.lowered.score, 0.5, X[y == 1], X[y == 0], 3, 300)[
        status == "proven"
    ].any()


def test_exported_trees_have_covers_and_gains_that_explain_their_scores(tmp_path):
    frame, y = flows(500)
    flat = [{**entry, "flat_price": 0.5} for entry in FLOW_RULES["features"]]
    model = harden(frame, y, rules={**FLOW_RULES, "combine": "l2", "features": flat}, budget=[1, 3])
    X = flows(200, seed=1)[0].to_numpy().copy()
    X[::7, 5] = np.nan
    for name in ("m.txt", "m.json", "m.ubj") * 2:
        model.export(tmp_path / name)
    light, extreme = (
        lightgbm.Booster(model_file=tmp_path / "m.txt"),
        xgboost.Booster(model_file=tmp_path / "m.json"),
    )
    assert np.allclose(light.predict(X), model.predict_proba(X)[:, 1], atol=1e-12)
    shap = light.predict(X, pred_contrib=True)
    assert np.allclose(shap.sum(axis=1), light.predict(X, raw_score=True))
    assert np.allclose(
        shap, extreme.predict(xgboost.DMatrix(X), pred_contribs=True, validate_features=False), atol=1e-3
    )
    # The base value is the mean margin of the training rows.
    assert shap[0, -1] == pytest.approx(light.predict(model.sample, raw_score=True).mean(), abs=0.3)
    gains = extreme.get_score(importance_type="total_gain")
    assert light.feature_importance("gain").max() == pytest.approx(max(gains.values()), rel=1e-3)
    audits = (
        redan.audit(one, frame, y, rules=FLOW_RULES, budget=3, limit=20)
        for one in (model, tmp_path / "m.txt")
    )
    assert next(audits).rows["status"].equals(next(audits).rows["status"])
    light.save_model(tmp_path / "own.txt")
    xgboost.train(
        {}, xgboost.DMatrix(X, y[:200], feature_names=frame.columns), 1, xgb_model=extreme
    ).save_model(tmp_path / "own.json")
    for name in ("own.txt", "own.json"):
        with pytest.raises(redan.InputError):
            model.export(tmp_path / name)


def test_a_heartbeat_that_no_padding_can_copy_costs_no_proofs():
    rng = np.random.default_rng(0)
    y = np.arange(900) % 3 == 0
    packets = np.where(y, rng.integers(2, 5, 900), rng.integers(30, 90, 900))
    sent = np.where(y, rng.integers(100, 200, 900), rng.integers(900, 5_000, 900))
    wire = sent + 40 * packets
    heartbeat = np.arange(900) % 9 == 1
    packets[heartbeat], sent[heartbeat] = 6, 300
    rules = {
        "combine": "max",
        "features": [
            {"names": ["packets", "seconds"], "allow": "increase", "price": 1},
            {"names": ["sent"], "allow": "increase", "price": 0.01, "integer": True},
        ],
        "derived": {"wire": "old(wire) + sent - old(sent) + 40 * (packets - old(packets))"},
    }
    shares = []
    for options in (0, 72):
        wire[heartbeat] = 540 + options
        frame = pl.DataFrame({"seconds": rng.random(900), "packets": packets, "sent": sent, "wire": wire})
        model = harden(frame, y.astype(int), rules=rules, budget=[8], keep="*")
        assert not model.predict(frame.filter(heartbeat)).any()
        shares.append(proven(model, "after", 8))
    # Without TCP options of its own, the heartbeat can be copied exactly.
    assert shares[0] < 0.5 and shares[1] > 0.95
