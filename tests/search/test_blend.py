"""Weighted sums of scores, of every kind of member and link, against exhaustive search."""

import numpy as np
import pytest
from sklearn.ensemble import RandomForestClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.neural_network import MLPClassifier
from support.exhaustive import assert_agrees, cheapest, every_row, random_rules
from support.scikit_checks import fitted

import redan
from redan.models.detector import Detector
from redan.models.forms import Blend, Link, Lowered, Step
from redan.models.load import as_detector
from redan.search.flips import blend
from redan.search.flips.hooks import FlipRules
from redan.search.flips.search import prepare

WIDTH = 9
LINKS = [
    (),
    (Step("sigmoid", 2.0, -1.0),),
    (Step("exp", 0.5),),
    (Step("softplus"), Step("odds")),
    (Step("above", shift=0.31),),
    (Step("affine", 3.0, 1.0), Step("table", xs=(-2.0, 0.5, 0.51, 2.0, 4.0), ys=(0.0, 0.1, 0.6, 0.6, 1.0))),
]


@pytest.fixture(scope="module")
def forms():
    rng = np.random.default_rng(0)
    made = []
    for seed in range(4):
        X = rng.integers(0, 2, (120, WIDTH))
        mix = X @ (rng.normal(size=WIDTH) + np.linspace(-1, 1, WIDTH)) + 2 * X[:, 0] * X[:, seed]
        network = MLPClassifier((5,), max_iter=20, learning_rate_init=0.05, random_state=seed)
        for model in (LogisticRegression(), RandomForestClassifier(3, random_state=seed), network):
            made.append(as_detector(fitted(model, X, mix > np.median(mix))).lower().form)
    return made


def case(forms, seed):
    rng = np.random.default_rng(seed)
    chosen = [forms[3 * rng.integers(4) + 1], forms[3 * rng.integers(4) + 2 * rng.integers(2)]]
    chosen += [forms[k] for k in rng.integers(len(forms), size=rng.integers(4))]
    links = rng.integers(len(LINKS), size=len(chosen)) if seed % 2 else [seed // 2 % len(LINKS)] * len(chosen)
    members = tuple(Lowered(form, Link(LINKS[link])) for form, link in zip(chosen, links, strict=True))
    lowered = Lowered(Blend(members, rng.uniform(0.2, 2, len(members))))
    scores = np.unique(lowered.score(every_row(WIDTH)).round(7))
    at = int(rng.uniform(0, 0.5) ** 2 * (len(scores) - 1))
    detector = Detector("blend", lowered.score, lambda: lowered, scores[at : at + 2].mean(), width=WIDTH)
    return rng, detector, rng.integers(0, 2, (24, WIDTH)).astype(float)


@pytest.mark.parametrize("combine", ["sum", "max"])
def test_blends_are_solved_exactly(forms, combine):
    for seed in range(60 if combine == "sum" else 12):
        rng, detector, X = case(forms, seed)
        rules = random_rules(rng, WIDTH, (1.0,) if seed % 3 == 0 else (0.5, 1.0, 1.5)) | {"combine": combine}
        result = redan.audit(detector, X, np.ones(len(X), int), rules=rules, budget=5, jobs=1)
        assert set(result.rows["attack"].drop_nulls()) <= {"blend-search"}
        assert_agrees(result, cheapest(detector.score, X, rules, detector.threshold))


def test_little_effort_lowers_the_bound_and_never_breaks_it(forms):
    for seed in range(12):
        _, detector, X = case(forms, seed)
        result = redan.audit(detector, X, np.ones(len(X), int), budget=5, effort=2e-5, jobs=1)
        assert_agrees(result, cheapest(detector.score, X, None, detector.threshold), exact=False)


@pytest.mark.parametrize("steps", LINKS)
def test_the_line_stays_under_the_link(forms, steps):
    rng, link = np.random.default_rng(0), Link(steps)
    form = blend.DirectedRounding(Blend((Lowered(forms[1], link),), np.ones(1)), -1, np.zeros(1))
    rules = FlipRules(*np.ones((2, WIDTH), bool), np.ones(WIDTH), np.zeros(WIDTH, bool))
    links = prepare(form, rules).new_state().links
    for base, reach in zip(rng.normal(1, 2, 60), rng.lognormal(0, 1.5, 60), strict=True):
        assert blend._weighted_score(links, 0, base) == pytest.approx(link(base), abs=1e-12)
        start, slope = blend._line_under_link(links, 0, base, reach)
        drops = np.linspace(0, reach, 1001)
        assert (start - slope * drops <= link(base - drops)).all()
