"""The cheapest evasion of a network or a linear model on many numeric columns, by branching on its units.

| step | module |
|---|---|
| the model and the linear rules as one graph | `graph`, `linear_rules`, `workspace` |
| minimise a linear function within a cost | `inputs`, `curves`, `chains` |
| bound the margin, with optimised slopes and multipliers | `dual`, `simplex` |
| split the ranges of units and inputs | `branch`, `input_splits` |
| look for evasions | `attack`, `tangents`, `solver` |
| share out the work | `row_search`, `search` |
"""
