"""What the tutorial's reader brings: a raw table of synthetic apps, and models trained by XGBoost."""

import numpy as np
import polars as pl
import xgboost

PERMISSIONS = ["SEND_SMS", "READ_SMS", "CAMERA", "RECORD_AUDIO", "INTERNET", "VIBRATE"]
# The chance that an app of each family asks for each permission.
FAMILIES = {
    "none": [0.02, 0.02, 0.1, 0.02, 0.5, 0.5],
    "smsfraud": [0.98, 0.95, 0.1, 0.02, 0.5, 0.5],
    "spyware": [0.02, 0.02, 0.95, 0.98, 0.5, 0.5],
}


def raw_apps(seed, rows=900):
    rng = np.random.default_rng(seed)
    family = rng.choice(list(FAMILIES), rows, p=[0.8, 0.1, 0.1])
    asks = (rng.random((rows, len(PERMISSIONS))) < [FAMILIES[name] for name in family]).astype(int)
    return pl.DataFrame(
        {
            "sha256": [rng.bytes(32).hex() for _ in family],
            **dict(zip(PERMISSIONS, asks.T, strict=True)),
            "nr_permissions": asks.sum(axis=1),
            "size": rng.integers(10_000, 9_000_000, rows),
            "family": family,
            "label": np.where(family == "none", "benign", "malware"),
        }
    )


def write_tutorial_files(folder):
    """forgetful.json is a model that was trained with no spyware."""
    raw_apps(0).write_csv(folder / "apps.csv")
    training = raw_apps(1)
    for name, rows, rounds in (
        ("released", training, 10),
        ("candidate", training, 12),
        ("forgetful", training.filter(pl.col("family") != "spyware"), 10),
    ):
        features = rows.drop("sha256", "family", "label")
        data = xgboost.DMatrix(
            features.to_numpy(), rows["label"] == "malware", feature_names=features.columns
        )
        settings = {"objective": "binary:logistic", "max_depth": 2, "nthread": 1}
        xgboost.train(settings, data, rounds).save_model(folder / f"{name}.json")
