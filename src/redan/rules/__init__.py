"""The threat model: what an attacker may change, and at what price.

| step | modules |
|---|---|
| rules as written | `schema`, `expressions`, `patterns`, `choose`, `presets` |
| drafted from a table | `draft`, `column_types`, `discovery` |
| resolved against a table's columns | `selection`, `resolve`, `threat` |
| checked against its rows | `check`, `formulas`, `frozen`, `relations`, `rounding` |
| applied to rows | `edits`, `ranges`, `wording` |
"""
