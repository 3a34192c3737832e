"""The proofs that fall if a frozen column moves a little, against arithmetic. On synthetic data."""

import numpy as np
import polars as pl
import pytest
from sklearn.linear_model import LogisticRegression
from support.scikit_checks import require_polars_names

import redan

RULES = {"default": "none", "budget": 2, "features": [{"names": ["pad"], "allow": "increase", "price": 1}]}
# With the weights below, the first ten rows have margins of 2.5 to 11.5, of which the budget takes 2.
FRAME = pl.DataFrame({"pad": 0.0, "size": np.arange(10) + 30.5, "intents": np.arange(10) % 2 * 3.0})
FRAME = FRAME.with_columns(size=pl.col("size") + 3 * pl.col("intents"), idle=1.0)


def linear(frame, weights):
    model = LogisticRegression().fit(frame, np.arange(len(frame)) % 2)
    model.coef_, model.intercept_ = np.array([weights], float), np.array([-28.0])
    return model


def summary(model, frame=FRAME, rules=RULES, **settings):
    return redan.audit(model, frame, np.ones(len(frame)), rules=rules, jobs=1, **settings).summary


def test_the_proofs_that_one_step_breaks_are_counted_by_column():
    found = summary(linear(FRAME, [-1, 1, -3, 0]))
    assert found["proven"] == 10
    # One more intent takes 3 from the margins that are left, 0.5 to 9.5. A step of size takes 0.5 or more.
    assert found["reliance"]["rows"] == 10 and found["reliance"]["broken"] == 3
    assert found["reliance"]["columns"][0] == {"name": "intents", "step": 1.0, "broken": 3}
    assert [column["name"] for column in found["reliance"]["columns"]] == ["intents", "size"]


def test_a_frozen_column_counts_through_the_formula_that_reads_it():
    require_polars_names()
    frame = FRAME.with_columns(triple=3 * pl.col("intents"))
    model = linear(frame.select("pad", "size", "triple"), [-1, 1, -1])
    found = summary(model, frame, RULES | {"derived": {"triple": "3 * intents"}})
    assert found["reliance"]["columns"][0] == {"name": "intents", "step": 1.0, "broken": 3}


def test_proofs_with_room_to_spare_stand():
    assert summary(linear(FRAME, [-1, 5, -3, 0]))["reliance"] == {"rows": 10, "broken": 0, "columns": []}


@pytest.mark.parametrize("settings", [{"access": "scores", "queries": 5}, {"budget": 100}])
def test_nothing_is_measured_without_proofs(settings):
    assert "reliance" not in summary(linear(FRAME, [-1, 1, -3, 0]), **settings)
