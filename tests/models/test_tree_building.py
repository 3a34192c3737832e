from dataclasses import replace

import numpy as np
import pytest

from redan.core.errors import InputError
from redan.models.trees import Nodes, Tree, float32_at_most, float32_below


def stump(threshold=0.0, missing_left=False):
    """0 on the left and 1 on the right, with the leaves in reverse order."""
    return Tree([0, 0, 0], [threshold, 0, 0], [missing_left] * 3, [2, -1, -1], [1, -1, -1], [9, 1, 0])


def goes_left(nodes, cells):
    return nodes.forest(1).margin(np.array(cells, float)[:, None]) == 0


@pytest.mark.parametrize(("exact", "compare"), [(float32_at_most, np.less_equal), (float32_below, np.less)])
def test_float32_comparisons_become_exact_thresholds(exact, compare):
    rng = np.random.default_rng(0)
    wide = rng.normal(size=2000) * 10.0 ** rng.uniform(-48, 37, 2000)
    largest = float(np.finfo(np.float32).max)
    given = np.concatenate([wide, wide.astype(np.float32), [0, -0.0, 1, 0.5, largest, -largest, 1e300]])
    cut = exact(given)
    with np.errstate(over="ignore"):
        assert compare(cut.astype(np.float32).astype(float), given).all()
        assert not compare(np.nextafter(cut, np.inf).astype(np.float32).astype(float), given).any()


@pytest.mark.parametrize("missing_left", [False, True])
@pytest.mark.parametrize("threshold", [-3, -1.5, -1, 0, 1, 1.5, 3])
def test_a_band_of_cells_goes_as_missing_ones_do(threshold, missing_left):
    cells = np.append(np.arange(-4, 4, 0.25), np.nan)
    expected = np.where((np.abs(cells) <= 1) | np.isnan(cells), missing_left, cells <= threshold)
    nodes = Nodes.of([stump(threshold, missing_left)]).as_missing(-1, 1)
    assert np.array_equal(goes_left(nodes, cells), expected)


@pytest.mark.parametrize("seed", range(20))
def test_splits_on_sets(seed):
    rng = np.random.default_rng(seed)
    codes, missing_left = rng.permutation(12)[: seed // 2], bool(seed % 2)
    nodes = Nodes.of([stump(0, missing_left)]).on_sets({0: (codes, np.nextafter(codes + 1.0, 0))})
    cells = np.arange(-2, 14, 0.5)
    assert goes_left(nodes, [*cells, np.nan]).tolist() == [*np.isin(np.floor(cells), codes), missing_left]


def test_trees_are_weighted_dropped_and_put_in_order():
    backwards = Tree(
        [0] * 5, [0, 0, 0, 0, 5], [0] * 5, [1, -1, -1, -1, 2], [4, -1, -1, -1, 3], [0, 1, 2, 3, 0]
    )
    forest = Nodes.of([stump(), backwards, stump()]).forest(1, bias=0.5, weights=[0, 10, -1])
    assert len(forest.roots) == 2
    assert forest.margin(np.array([[-1.0], [1], [6]])).tolist() == [10.5, 19.5, 29.5]


@pytest.mark.parametrize(
    "damage",
    [
        {"left": [0, -1, -1]},
        {"left": [3, -1, -1]},
        {"right": [-1, -1, -1]},
        {"feature": [1, 0, 0]},
        {"feature": [-1, 0, 0]},
        {"left": [2, 0, -1], "right": [1, 2, -1]},
        {"value": [0, 1]},
    ],
    ids=str,
)
def test_malformed_trees_are_refused(damage):
    with pytest.raises(ValueError, match=r"tree|column"):
        Nodes.of([stump()._replace(**damage)]).forest(1)
    with pytest.raises(ValueError, match=r"tree|column"):
        Nodes.of([stump()._replace(**damage)]).vet(1)


def test_trees_may_not_share_nodes():
    with pytest.raises(ValueError, match="runs into another"):
        replace(Nodes.of([stump()]), roots=np.array([0, 1])).forest(1)


def test_a_tree_too_deep_for_a_library_is_refused():
    node = np.arange(12_001)
    left = np.where((node % 2 == 0) & (node < node[-1]), node + 1, -1)
    with pytest.raises(InputError, match="levels in one tree"):
        Nodes.of([Tree(0 * node, node, 0 * node, left, left + 1, node)]).vet(1)
