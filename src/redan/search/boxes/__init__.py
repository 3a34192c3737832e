"""The cheapest evasion of a model on numeric features, by branch and bound over boxes of values.

A box gives each editable column an interval. The search narrows a box by the rules, bounds the model's
margin over it from below, discards it if that bound is still flagged, and otherwise splits it.

| step | modules |
|---|---|
| compile the rules and the model to flat arrays | `program`, `packing`, `registers` |
| narrow a box | `costs`, `intervals`, `propagate`, `reach` |
| bound the model over it | `bounds`, `trees`, `decomposition`, `unit_ranges`, `crown`, `linear_bounds` |
| split it, and test single edits | `branch`, `points` |
| look for evasions where branching runs out | `local`, `stages` |
| share out the work | `schedule`, `search` |
"""
