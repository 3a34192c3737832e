"""Equal rows are searched once, and every row still gets the findings that it would have had."""

from functools import partial

import numpy as np
import pytest
from scipy import sparse
from sklearn.linear_model import LogisticRegression

import redan
from redan.auditor.repeats import Repeats
from redan.rules.edits import Proposals
from redan.search.problem import Findings


def findings_of(X):
    """For each row, one proposal for each of its cells that is over 1, so that some rows have none."""
    cells = X.toarray() if sparse.issparse(X) else X
    row, column = np.nonzero(cells > 1)
    proposals = Proposals(row, np.arange(len(row) + 1), column, cells[row, column])
    return Findings(np.nansum(cells, axis=1), proposals)


@pytest.mark.parametrize("container", [np.array, sparse.csr_array])
def test_every_row_gets_its_own_findings(container):
    cells = np.random.default_rng(0).choice([0, 1, 2, np.nan], (300, 3))
    repeats = Repeats.of(container(cells))
    assert repeats.distinct.shape[0] == len(np.unique(np.nan_to_num(cells, nan=-1), axis=0)) < 300
    found, expected = repeats.for_every_row(findings_of(repeats.distinct)), findings_of(cells)
    np.testing.assert_array_equal(found.lower, expected.lower)
    np.testing.assert_equal(vars(found.proposals), vars(expected.proposals))


def test_a_resumed_audit_counts_and_reports_repeated_rows(tmp_path):
    rng = np.random.default_rng(0)
    X = rng.integers(2, size=(200, 12))
    y = (X[:, :4].sum(axis=1) > 2).astype(int)
    model = LogisticRegression().fit(X, y)
    once = redan.audit(model, X, y, jobs=1)
    repeated = partial(redan.audit, model, np.tile(X, (3, 1)), np.tile(y, 3), jobs=1, out=tmp_path)
    calls = []

    def interrupt(*call):
        calls.append(call)
        if len(calls) == 2:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        repeated(progress=interrupt)
    thrice = repeated(progress=interrupt)
    assert thrice.rows.drop("row").rows() == 3 * once.rows.drop("row").rows()
    assert "resumed" in calls[-1][0] and calls[-1][1:] == (3 * once.summary["detected"],) * 2
