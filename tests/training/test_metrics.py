import numpy as np
import pytest
from scipy.stats import binomtest
from sklearn import metrics as reference

from redan.core.errors import InputError
from redan.core.stats import threshold_at_fpr, wilson
from redan.training.metrics import Metrics


def test_metrics_agree_with_scikit_learn_through_ties():
    rng = np.random.default_rng(0)
    y = rng.integers(2, size=300)
    scores = np.round(rng.normal(y, 1), 1)
    ours, flagged = Metrics.of(y, scores, 0.5), scores > 0.5
    assert ours.auc == pytest.approx(reference.roc_auc_score(y, scores))
    expected = reference.precision_recall_fscore_support(y, flagged, average="binary")[:3]
    assert (ours.precision, ours.detection, ours.f1) == pytest.approx(expected)
    assert ours.false_positives == pytest.approx(flagged[y == 0].mean())


def test_rates_without_a_denominator_are_undefined():
    alone = Metrics.of(np.ones(3), np.zeros(3), 0.5)
    assert alone.detection == 0
    assert np.isnan([alone.false_positives, alone.precision, alone.auc]).all()


@pytest.mark.parametrize(("hits", "total"), [(0, 10), (3, 10), (10, 10), (917, 1000)])
def test_wilson_agrees_with_scipy(hits, total):
    assert wilson(hits, total) == pytest.approx(tuple(binomtest(hits, total).proportion_ci(method="wilson")))


@pytest.mark.parametrize("decimals", [1, 9])
@pytest.mark.parametrize("fpr", [0, 0.004, 0.01, 0.29, 0.999])
def test_the_threshold_is_the_lowest_within_the_rate(fpr, decimals):
    scores = np.round(np.random.default_rng(1).random(100), decimals)
    threshold = threshold_at_fpr(scores, fpr)
    assert (scores > threshold).mean() <= fpr < (scores > np.nextafter(threshold, -1)).mean()


@pytest.mark.parametrize(("scores", "fpr"), [([0.1], 5), ([0.1], float("nan")), ([], 0.01), ([np.nan], 0.01)])
def test_a_rate_that_cannot_be_met_is_refused(scores, fpr):
    with pytest.raises(InputError):
        threshold_at_fpr(np.array(scores), fpr)
