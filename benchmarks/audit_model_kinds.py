"""The share of Drebin-215 rows solved exactly for kernel machines, nearest neighbours and ensembles."""

import argparse
import time
import warnings

import numpy as np
from sklearn.calibration import CalibratedClassifierCV
from sklearn.ensemble import RandomForestClassifier, VotingClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.neighbors import KNeighborsClassifier
from sklearn.neural_network import MLPClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVC, LinearSVC
from threadpoolctl import threadpool_limits

import redan
from benchmarks.support.common import data_folder
from redan.data import read_table

VOTERS = [
    ("linear", LogisticRegression(max_iter=500)),
    ("forest", RandomForestClassifier(50, max_depth=10, random_state=0)),
    ("network", MLPClassifier((32,), max_iter=30, random_state=0)),
]
MODELS = {
    "RBF SVM": SVC(),
    "RBF SVM, standardised": make_pipeline(StandardScaler(), SVC()),
    "cubic SVM": SVC(kernel="poly"),
    "1 neighbour": KNeighborsClassifier(1),
    "5 neighbours": KNeighborsClassifier(5),
    "calibrated linear SVM, 5 folds": CalibratedClassifierCV(LinearSVC()),
    "soft vote": VotingClassifier(VOTERS, voting="soft"),
    "hard vote": VotingClassifier(VOTERS),
}


def main() -> None:
    threadpool_limits(1)
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=100)
    parser.add_argument("--only", default="", help="part of a model's name")
    given = parser.parse_args()
    folder = data_folder() / "drebin215"
    table = read_table([next(folder.glob("drebin-215-*.csv.gz"))])
    X, first = np.unique(np.nan_to_num(table.X), axis=0, return_index=True)
    y, held = table.y[first], np.random.default_rng(0).random(len(X)) < 0.25
    sample = np.random.default_rng(0).permutation(first[held & (y == 1)])[: given.rows]
    rows = table.take(sample)

    print("| model | flagged | exact | open | mean lower | mean upper | CPU ms a row |\n|---|" + "--:|" * 6)
    for name, model in MODELS.items():
        if given.only not in name:
            continue
        with warnings.catch_warnings(action="ignore"):
            model.fit(X[~held], y[~held])
        settings = {"rules": folder / "rules.toml", "budget": 10, "jobs": 1}
        redan.audit(model, rows, limit=3, effort=0.01, **settings)
        start = time.process_time()
        found = redan.audit(model, rows, **settings).rows
        spent = time.process_time() - start
        found = found.filter(found["status"] != "missed")
        exact = (found["lower"] == found["upper"]).fill_null(False).mean()
        bounds = f"{found['lower'].mean():.2f} | {found['upper'].mean():.2f}"
        cells = f"{len(found)} | {exact:.0%} | {(found['status'] == 'open').sum()} | {bounds}"
        print(f"| {name} | {cells} | {1000 * spent / len(found):.0f} |", flush=True)
