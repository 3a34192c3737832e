"""Branch and bound over 0/1 edits, written once for every lowered form.

A form plugs in with one module (see `linear.py`) that defines:

- a NamedTuple of arrays, its state, with the three kernels that `hooks.implement` describes;
- `build(form, moves) -> Plugin`, entered in `search.BUILDERS`.

The heart of it is `floor`: a linear bound under the margin for every further set of edits that
the remaining cost can buy. The engine prunes where no affordable set of credits reaches the
threshold, and otherwise branches on the best credit for its price: make that edit, or freeze it.
"""
