"""LightGBM: its scikit-learn wrappers, bare boosters, and text files."""

from redan.models.libraries.lightgbm.adapter import adapt, open_bytes

__all__ = ["adapt", "open_bytes"]
