import numpy as np
import polars as pl
import pytest

import redan

FRAME = pl.DataFrame({"a": [1, 1, 1, 0], "b": [0, 1, 1, 0]})


def first(rows):
    return np.asarray(rows)[:, 0]


def test_a_frame_with_an_unlabelled_row_is_audited_as_its_file_is():
    result = redan.audit(first, FRAME.with_columns(label=pl.Series(["S", None, "S", "B"])))
    assert result.rows["row"].to_list() == [0, 2] and result.record["data"]["skipped"] == {"unlabelled": 1}


@pytest.mark.parametrize(
    ("X", "cause"),
    [
        (FRAME.to_numpy(), "no labels. Give y"),
        (FRAME, "Give y, or name it with label="),
        (FRAME.with_columns(label=pl.Series(["p", "q", "p", "q"])), "holds 'p', 'q'"),
    ],
)
def test_absent_or_doubtful_labels_are_named_as_the_cause(X, cause):
    with pytest.raises(redan.InputError, match=cause):
        redan.audit(first, X)


def test_an_unusable_out_is_refused_before_any_work(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(redan.InputError, match="not a folder"):
        redan.audit(lambda _: pytest.fail("the model was asked"), FRAME, [1, 1, 1, 0], out=tmp_path / "file")
