"""Branch and bound over flips of 0/1 features: the cheapest evasion of each row, with a proof.

The search is written once, for every form of model. At each node the form supplies a linear lower bound on
the margin: a base, less a *credit* for each further flip. A fractional knapsack over the credits tells
whether the remaining budget could reach the threshold. If not, the node is pruned. Otherwise the search
branches on the flip with the most credit for its price: make it, or forbid it.

- `search`, `discontinuous`, `missing`: from a `Problem` to arrays, and back to `Findings`.
- `engine`, `greedy`, `branch`, `constraints`: the compiled search.
- `hooks`: what a form supplies. `linear`, `forest`, `dense`, `kernel_machine`, `neighbours` and `blend`
  supply it, and each is entered in `search.BUILDERS`.
"""
