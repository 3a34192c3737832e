import pickle

import numpy as np
import pytest

import redan
from redan.models.forms import Blend, Layer, Linear, Link, Lowered, Pool, Step
from redan.models.saved import Model

# Member k flags the rows that have feature k.
MEMBERS = tuple(Linear(Layer(np.eye(3)[:, [k]], np.zeros(1))) for k in range(3))


def model(policy, tickets=(1, 1, 1), **rule):
    pool = Pool(MEMBERS, np.full(3, 0.5), np.array(tickets), policy, **rule)
    return Model(Lowered(pool, fill=np.zeros(3)), None, 0.5, "a pool")


@pytest.mark.parametrize("quorum", [1, 2, 3])
def test_a_vote_flags_at_its_quorum_and_has_no_sessions(quorum):
    voting = model("vote", quorum=quorum)
    assert voting.predict(np.tri(4, 3, -1)).tolist() == [votes >= quorum for votes in range(4)]
    assert voting.detector().session is None


def test_draws_follow_the_tickets_however_the_queries_are_batched():
    detector, X = model("draw", (1, 3, 6)).detector(), np.tile([0, 1, np.nan], (4000, 1))
    assert detector.score(X[:1]).tolist() == [0.3]
    answers, live = detector.session(7)(X), detector.session(7)
    assert set(answers) == {0, 1} and answers.mean() == pytest.approx(0.3, abs=0.03)
    assert np.array_equal(answers, np.r_[live(X[:11]), live(X[11:])])
    assert not np.array_equal(answers, detector.session(8)(X))


def test_turns_change_after_their_period_and_start_anywhere():
    detector, X = model("turns", period=5).detector(), np.tile([1.0, 0, 0], (30, 1))
    live = detector.session(0)
    turns = np.r_[live(X[:7]), live(X[7:])].reshape(2, 3, 5)
    assert (turns == turns[:1, :, :1]).all() and turns[0, :, 0].sum() == 1
    firsts = [detector.session(seed)(X[:1])[0] for seed in range(300)]
    assert np.mean(firsts) == pytest.approx(detector.score(X[:1])[0], abs=0.1)


def test_a_loaded_pool_predicts_live_and_gives_the_chance(tmp_path):
    model("turns", period=2).save(tmp_path / "pool.redan")
    opened, row = redan.load(tmp_path / "pool.redan"), np.array([[1, 0, 0]])
    assert sum(opened.predict(row)[0] for _ in range(6)) == 2
    assert pickle.loads(pickle.dumps(opened)).predict_proba(row)[0, 1] == 1 / 3


@pytest.mark.parametrize("rule", [{"tickets": (1, 0, 1)}, {"tickets": (1, 1)}, {"quorum": 4}, {"period": 0}])
def test_a_malformed_pool_cannot_exist(rule):
    with pytest.raises(ValueError, match="pool"):
        model("draw", **rule)


def test_a_pool_inside_another_score_cannot_be_saved():
    lowered = Lowered(model("draw").lowered.form)
    for wrapped in (Lowered(lowered.form, Link((Step("exp"),))), Lowered(Blend((lowered,), np.ones(1)))):
        with pytest.raises(ValueError, match="malformed"):
            Model(wrapped, None, 0.5, "wrapped").pack()
