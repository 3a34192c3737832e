"""The peers of all_commands.py that need no Redan: each model's own library, with pandas.

python benchmarks/peers/libraries.py train KIND DATA MODEL
python benchmarks/peers/libraries.py predict MODEL DATA SCORES
"""

import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import pandas as pd

# Of CICIDS2017's columns, those that identify a flow or give its label away.
IDENTIFIERS = ["id", "Flow ID", "Src IP", "Src Port", "Dst IP", "Dst Port", "Timestamp", "Attempted Category"]


def read(path: Any) -> tuple[pd.DataFrame, Any]:
    if Path(path).suffix == ".arff":
        from scipy.io import arff

        frame = pd.DataFrame(arff.loadarff(path)[0])
    elif Path(path).suffix == ".xlsx":
        import polars as pl

        frame = pl.read_excel(path, infer_schema_length=None).to_pandas()
    else:
        frame = pd.read_csv(path)
    y = frame.pop("class") if "class" in frame else frame.pop("Label") != "BENIGN"
    return frame.drop(columns=IDENTIFIERS, errors="ignore"), y.to_numpy(int)


def train(kind: str, X: Any, y: Any) -> Any:
    """What `redan train` does: fit, judge on a held-out quarter, and fit again on all rows."""
    from sklearn.metrics import roc_auc_score
    from sklearn.model_selection import train_test_split

    if kind == "lightgbm":
        from lightgbm import LGBMClassifier

        model = LGBMClassifier(verbose=-1)
    else:
        from sklearn.ensemble import RandomForestClassifier

        model = RandomForestClassifier(n_jobs=-1, random_state=0)
    seen, held, labels, truth = train_test_split(X, y, stratify=y, random_state=0)
    roc_auc_score(truth, model.fit(seen, labels).predict_proba(held)[:, 1])
    return model.fit(X, y)


def save(model: Any, path: Path) -> None:
    if hasattr(model, "booster_"):
        model.booster_.save_model(path)
    else:
        import joblib

        joblib.dump(model, path)


def scorer(path: Path) -> Callable[[pd.DataFrame], Any]:
    if path.suffix == ".txt":
        import lightgbm

        booster = lightgbm.Booster(model_file=path)
        return lambda X: booster.predict(X.to_numpy())
    if path.suffix == ".pt2":
        import torch

        network = torch.export.load(path).module()
        return lambda X: network(torch.tensor(X.to_numpy("float32"))).detach().sigmoid().numpy()[:, 0]
    if path.suffix == ".cbm":
        import catboost

        model = catboost.CatBoostClassifier().load_model(path)
    else:
        import skops.io

        model = skops.io.load(path, trusted=skops.io.get_untrusted_types(file=path))
    return lambda X: model.predict_proba(X)[:, 1]


def main(job: str, subject: str, data: str, out: str) -> None:
    X, y = read(data)
    if job == "train":
        save(train(subject, X.to_numpy(), y), Path(out))
    else:
        scores = scorer(Path(subject))(X)
        pd.DataFrame({"score": scores, "flagged": (scores > 0.5).astype(int)}).to_csv(out, index_label="row")


if __name__ == "__main__":
    main(*sys.argv[1:])
