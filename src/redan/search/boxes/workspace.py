"""One thread's scratch arrays for the box search. The kernels allocate nothing themselves."""

from typing import NamedTuple

import numpy as np

from redan.core import jit
from redan.core.arrays import Bools, Floats
from redan.search.boxes.packing import PackedModel
from redan.search.boxes.program import CompiledRules
from redan.search.boxes.registers import INTERVAL, Records, record_type
from redan.search.boxes.trees import TreeWalk, new_tree_walk
from redan.search.boxes.unit_ranges import CrownBuffers, new_crown_buffers

# The scalars of one row's search.
#   pass_margin      a margin up to this passes, however the library rounds its link
#   flag_margin      a margin above this is flagged; one in between is borderline
#   scale            a typical cost, by which others count as negligible: the budget, if there is one
#   horizon          the cost within which local searches look for a first evasion
#   best_cost        the cost of `best_point`, the cheapest edit found that surely passes
#   borderline_cost  the cost of `borderline_point`, the cheapest one found that may pass
#   cap              the search looks at costs up to this
#   work             the steps taken, each about as long as visiting a tree's node
#   margin           the most that the margin can be at the point last classified
#   rng_state        the state of the local searches' random numbers
#   has_stale        the row's recorded values disagree with its formulas
#   decomposing      forests are bounded by dual decomposition
#   guided           the last such bound found a point that the trees pass
#   heuristic        the search is after evasions, and proves nothing
STATE = record_type(
    floats="pass_margin flag_margin budget scale horizon best_cost borderline_cost cap work margin rng_state",
    bools="has_stale heuristic decomposing guided",
)
# The stack of boxes has room for about this many intervals, within these depths.
_STACK_INTERVALS = 1 << 21
_STACK_DEPTHS = (32, 512)


@jit.by_reference
class Workspace(NamedTuple):
    """Everything that the search of a row writes to. The kernels call it `ws`."""

    # One STATE.
    state: Records
    # Four full sets of registers: the current box, `point` with its formulas applied, one for any
    # helper's own use, and the unedited row.
    box: Records
    at_point: Records
    scratch: Records
    unedited: Records
    # The constraints that the unedited row satisfies. Only those bind its edits.
    binding: Bools
    # A point is a value for each free column. Helpers take and leave theirs in `point`.
    point: Floats
    # Where a bisection started, and where a local search stands.
    saved_point: Floats
    current_point: Floats
    best_point: Floats
    borderline_point: Floats
    # Where the decomposition found the trees lowest: a value for each moving column.
    lowest_point: Floats
    # The boxes still to search: the intervals of their moving columns, and the signs of their conditions.
    stack: Records
    stack_signs: Floats
    # None for a model without trees, or without networks. Numba then leaves out the code for those.
    tree_walk: TreeWalk | None
    crown: CrownBuffers | None


def new_workspace(rules: CompiledRules, model: PackedModel, decompose: bool) -> Workspace:
    """A blank workspace for searching this model under these rules."""
    program = rules.program
    depth = int(np.clip(_STACK_INTERVALS // max(program.n_moving, 1), *_STACK_DEPTHS))
    return Workspace(
        state=np.zeros(1, STATE),
        box=rules.new_registers(),
        at_point=rules.new_registers(),
        scratch=rules.new_registers(),
        unedited=rules.new_registers(),
        binding=np.zeros(len(program.constraints), bool),
        point=np.zeros(program.n_free),
        saved_point=np.zeros(program.n_free),
        current_point=np.zeros(program.n_free),
        best_point=np.zeros(program.n_free),
        borderline_point=np.zeros(program.n_free),
        lowest_point=np.zeros(program.n_moving),
        stack=np.zeros((depth, program.n_moving), INTERVAL),
        stack_signs=np.zeros((depth, len(program.conditions))),
        tree_walk=new_tree_walk(program, model.trees, decompose) if len(model.trees.roots) else None,
        crown=new_crown_buffers(program, model.networks) if len(model.networks.layers) else None,
    )
