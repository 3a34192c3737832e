"""CatBoost: fitted objects, and its binary and JSON files."""

from redan.models.libraries.catboost.adapter import adapt, open_bytes

__all__ = ["adapt", "open_bytes"]
