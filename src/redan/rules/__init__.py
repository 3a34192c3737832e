"""The threat model: what an attacker may change, and at what price.

| step | modules |
|---|---|
| rules as written | `schema`, `expressions`, `choose`, `presets`, `draft` |
| resolved against a table's columns | `selection`, `resolve`, `threat` |
| checked against its rows | `check`, `formulas`, `frozen`, `relations`, `rounding` |
| applied to rows | `edits`, `ranges`, `wording` |
"""
