import numpy as np
import pytest
from support.small_audits import WEIGHTS, audit, line

import redan
from redan.auditor import freezing


@pytest.mark.parametrize("rows", [slice(50), slice(None)], ids=["all", "sample"])
@pytest.mark.parametrize("constraints", [[], ["b <= a + c"]], ids=["free", "tied"])
def test_freezing_agrees_with_a_whole_audit_under_narrower_rules(tmp_path, rows, constraints):
    rules = {"default": "both", "constraints": constraints}
    result = audit(rows=rows, rules=rules, out=tmp_path)
    measured, evaded = result.summary["freezing"], result.rows.filter(status="evaded")
    sample = evaded[freezing.sample(result.summary, 0)]
    assert measured["rows"] == len(sample) == min(len(evaded), freezing.FEWEST)
    assert any(trial["proven"] for trial in measured["trials"])
    for trial in measured["trials"]:
        narrower = rules | {"features": [{"names": trial["frozen"], "allow": "none"}]}
        after = sample.join(audit(rows=rows, rules=narrower).rows, "row")
        for status in ("evaded", "proven", "open"):
            assert trial[status] == (after["status_right"] == status).sum()
        still = after.filter(status_right="evaded")
        assert trial["extra_cost"] == pytest.approx((still["upper_right"] - still["upper"]).mean())
    assert ("estimate for all" in result.markdown()) == (len(sample) < len(evaded))


def test_an_audit_without_a_report_or_a_form_searches_once(tmp_path):
    for result in (audit(), audit(lambda rows: rows.to_numpy() @ WEIGHTS, threshold=1.7, out=tmp_path)):
        assert "freezing" not in result.summary and "Freezing was not measured" in result.markdown()


def test_a_form_that_freezing_shows_to_be_unfaithful_proves_nothing(tmp_path):
    honest, asked = line([5, 4], -4.5), np.array([[1, 1]])
    # Only the detour around the frozen f0 reaches the row on which the model leaves its form.
    model = line([5, 4], -5.5, score=lambda rows: honest.score(rows) - 1 + 9 * (rows[:, 0] > rows[:, 1]))
    result = redan.audit(model, asked, [1], rules={"default": "decrease"}, budget=1, out=tmp_path)
    assert result.record["model"]["no_form"] and "freezing" not in result.summary
