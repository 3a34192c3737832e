"""XGBoost: its scikit-learn wrappers, bare boosters, and JSON or UBJSON files."""

from redan.models.libraries.xgboost.adapter import adapt, open_bytes

__all__ = ["adapt", "open_bytes"]
