"""Numeric features: the cheapest consistent edit, by branch and bound over boxes of values."""
