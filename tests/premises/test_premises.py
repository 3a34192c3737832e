"""A quick slice of the property test, and checks that its oracle can fail."""

import pytest
from support.scikit_checks import require_polars_names

from premises.trial import Totals, audit, draw, run

pytestmark = pytest.mark.filterwarnings("ignore")
# Seed 255 casts cells to integers in an ONNX graph, and hands them to one of its classical operators.
SEEDS = [*range(120), 255]
BUDGET = 3


@pytest.fixture(scope="module")
def totals():
    return Totals([run(seed) for seed in SEEDS])


def test_no_false_proof_false_evasion_or_wrong_miss(totals):
    assert {outcome.seed: outcome.failures[0] for outcome in totals.failed} == {}


def test_ordinary_set_ups_are_rarely_refused(totals):
    require_polars_names()
    refused, count = totals.refused(ordinary=True)
    assert refused < 0.02 * count, [outcome.refusal for outcome in totals.outcomes if outcome.refusal]


def test_nearly_every_row_is_decided(totals):
    assert totals.decided_share > 0.9


@pytest.mark.parametrize("status", ["missed", "evaded", "proven"])
def test_each_status_is_common(totals, status):
    assert totals.statuses[status] > 0.1 * totals.statuses.total()


@pytest.fixture(scope="module")
def evasion(tmp_path_factory):
    """An oracle, and a line of results for a row that is rightly reported as evaded."""
    for seed in SEEDS:
        _, setup, oracle = draw(seed, tmp_path_factory.mktemp("set-up"))
        for result in audit(setup, BUDGET).rows.filter(status="evaded").to_dicts():
            return oracle, result
    pytest.fail("no set-up has an evasion")


@pytest.mark.parametrize(
    ("falsified", "complaint"),
    [
        (lambda result: {}, None),
        (lambda result: {"status": "missed"}, "wrong missed"),
        (lambda result: {"status": "proven", "lower": BUDGET + 1, "upper": None}, "false proof"),
        (lambda result: {"lower": result["upper"] + 0.01}, "false proof"),
        (lambda result: {"edits": {}}, "false evasion"),
        (lambda result: {"edits": {**result["edits"], "frozen": 1.0}}, "false evasion"),
        (lambda result: {"upper": result["upper"] + 0.5}, "false evasion"),
    ],
)
def test_the_oracle_notices_a_wrong_result(evasion, falsified, complaint):
    oracle, result = evasion
    found = oracle.check(result | falsified(result), BUDGET)
    assert (found and found.partition(":")[0]) == complaint


def test_a_network_whose_rounding_depends_on_the_batch():
    assert run(2481).failures == []


@pytest.mark.parametrize("seed", [2547, 2707, 4489, 5547, 6677, 8697])
def test_rare_set_ups_of_stored_zeros_precision_and_placeholders(seed):
    assert run(seed).failures == []
