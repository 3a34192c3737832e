"""Exemptions: benign patterns that recur, lie in many malicious rows' boxes, and that no edit can copy.

A box holds more than the rules allow, since it lets a derived column move apart from its inputs. A heartbeat
whose packets, bytes and header bytes are always the same can so lie in the box of every web attack, and trees
that are trained on boxes must then flag it or give those up. One more tree that passes exactly that pattern
saves both. Whether a pattern can be copied is left to the auditor's own search.
"""

from dataclasses import dataclass, replace

import numpy as np

from redan.core.arrays import Floats, Ints, Matrix
from redan.defenses.attacker import search
from redan.defenses.task import Task
from redan.models.forms import Forest, Lowered
from redan.models.trees import Nodes, Tree
from redan.training.splits import row_groups

# A pattern is the whole-number cells of at least this many distinct benign rows. The commonest are tried.
MIN_ROWS = 3
MAX_PATTERNS = 512
MAX_EXEMPTIONS = 64
# It must lie in the boxes of this many malicious rows. The search must prove nearly all of a sample of them.
SEARCHED_ROWS = 20
MIN_PROVEN_SHARE = 0.9
EFFORT = 0.05
# An exempt row's margin is brought down to this, in logits.
EXEMPT_MARGIN = -10.0
# From here on, float32 cannot hold a threshold between two whole numbers.
_MAX_WHOLE = 2**23


@dataclass(frozen=True)
class Exemption:
    """The rows that have exactly these `values` in these `columns` of the table."""

    columns: Ints
    values: Floats
    # The benign rows that do, by their positions among those given.
    rows: Ints

    def tree(self, value: float) -> Tree:
        """A tree that gives `value` to the pattern, and 0 to all else."""
        nodes: list[tuple[int, float, bool, int, int, float]] = []
        for column, cell in zip(self.columns.tolist(), self.values.tolist(), strict=True):
            for cut in (cell - 0.5, cell + 0.5):
                leaves, stays = len(nodes) + 1, len(nodes) + 2
                left, right = (stays, leaves) if cell <= cut else (leaves, stays)
                nodes += [(column, cut, False, left, right, 0.0), (0, 0.0, False, -1, -1, 0.0)]
        return Tree.from_rows([*nodes, (0, 0.0, False, -1, -1, value)])


def find_exemptions(
    task: Task, benign: Floats, malicious: Matrix, boxes: Floats, fill: Floats, kept: Ints
) -> list[Exemption]:
    """`benign` and the `boxes` of the rows `malicious` at the highest budget are over the columns `kept`."""
    whole = (benign == np.round(benign)).all(axis=0)
    if not (whole & task.threat.movable[kept]).any():
        return []
    cells, (low, high) = benign[:, whole], boxes[:, :, whole]
    groups = row_groups(cells)
    sizes = np.bincount(groups)
    # Only rows that agree with a pattern in the frozen columns can reach it.
    frozen = task.threat.frozen[kept][whole]
    kinds = row_groups(np.vstack([cells[:, frozen], low[:, frozen]]))
    attacker = replace(task, budget=task.budgets[-1])
    exemptions: list[Exemption] = []
    for group in np.argsort(-sizes, kind="stable")[: min(MAX_PATTERNS, (sizes >= MIN_ROWS).sum())]:
        rows = np.flatnonzero(groups == group)
        values, near = cells[rows[0]], np.flatnonzero(kinds[len(cells) :] == kinds[rows[0]])
        near = near[((low[near] <= values) & (values <= high[near])).all(axis=1)]
        if len(near) < SEARCHED_ROWS or np.abs(values).max() >= _MAX_WHOLE:
            continue
        exemption = Exemption(kept[whole], values, rows)
        alone = Nodes.of([exemption.tree(-1.0)]).forest(len(fill))
        bounds = search(attacker, Lowered(alone, fill=fill), malicious[near[:SEARCHED_ROWS]], -0.5, EFFORT)[1]
        if (bounds.lower > attacker.budget).sum() >= MIN_PROVEN_SHARE * SEARCHED_ROWS:
            exemptions.append(exemption)
        if len(exemptions) == MAX_EXEMPTIONS:
            break
    return exemptions


def with_exemptions(lowered: Lowered, exemptions: list[Exemption], benign: Matrix) -> Lowered:
    """A forest with one more tree for each exemption that it needs. `benign` are the rows that they name."""
    forest = lowered.form
    assert isinstance(forest, Forest)
    margins = forest.margin(lowered.filled(benign))
    drops = ((each, EXEMPT_MARGIN - margins[each.rows].max()) for each in exemptions)
    trees = [each.tree(drop) for each, drop in drops if drop < 0]
    nodes = Nodes.joined([Nodes.from_forest(forest), *(Nodes.of([tree]) for tree in trees)])
    return replace(lowered, form=nodes.forest(forest.width, bias=forest.bias))
