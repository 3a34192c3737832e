"""Redan's attack on labels alone, against the proven optimum, the published query attack and HopSkipJump.

Budget 40, on held-out malware without duplicate rows. The figures are counts, not timings.
python -m benchmarks audit-labels [--rows N] [--cases NAME...]
HopSkipJump needs `pip install --no-deps adversarial-robustness-toolbox tqdm`, and varies between runs.
"""

import argparse
import importlib.util
from pathlib import Path

import numpy as np

import redan
from benchmarks.support.common import data_folder
from redan.attacks.crafting import flippable
from redan.auditor.binding import bind_rules
from redan.core.arrays import Floats, to_dense
from redan.data import Labels, Table, read_table
from redan.models.detector import Options
from redan.models.saved import Model
from redan.rules.threat import Threat
from redan.training.fit import fit
from redan.training.splits import split

BUDGET = 40
CASES = {
    "xgboost": ("drebin215", "xgboost"),
    "mlp": ("drebin215", "mlp"),
    "forest": ("drebin215", "forest"),
    "defensedroid": ("defensedroid", "xgboost"),
}
RUNS = {
    "Redan, 25": {"access": "labels", "queries": 25},
    "Redan, 100": {"access": "labels", "queries": 100},
    "gray-box query, 25": {"attack": "query-gray", "queries": 25},
    "black-box query, 25": {"attack": "query-black", "queries": 25},
}


def hop_skip_jump(model: Model, threat: Threat, rows: Floats) -> tuple[Floats, Floats]:
    """The edits and queries of ART's attack on each row.

    It moves real numbers, so the target rounds what it is sent and undoes what the rules forbid.
    """
    from art.attacks.evasion import HopSkipJump
    from art.estimators.classification import BlackBoxClassifier

    np.random.seed(0)
    edits, queries = np.full(len(rows), np.inf), np.zeros(len(rows))
    for at, row in enumerate(rows):
        allowed = flippable(threat, row)

        def verdicts(batch: Floats, at: int = at, row: Floats = row, allowed: Floats = allowed) -> Floats:
            cells = np.where(allowed, batch >= 0.5, row)
            flagged = model.lowered.score(cells) > model.threshold
            queries[at] += len(batch)
            # It is credited with the cheapest evasion that it ever sent, not only the one that it returns.
            edits[at] = (allowed & (cells != row))[~flagged].sum(axis=1).astype(float).min(initial=edits[at])
            return np.eye(2)[flagged.astype(int)]

        target = BlackBoxClassifier(verdicts, row.shape, 2, clip_values=(0, 1))
        attack = HopSkipJump(
            target, batch_size=1024, max_iter=10, max_eval=1000, init_eval=100, verbose=False
        )
        attack.generate(np.nan_to_num(row[None]).astype(np.float32), mask=allowed[None].astype(np.float32))
    return edits, queries


def line(case: str, attack: str, edits: Floats, queries: Floats, optimum: Floats) -> None:
    evaded = edits <= BUDGET
    figures = "- | - | -"
    if evaded.any():
        ratio = edits[evaded].sum() / optimum[evaded].sum()
        figures = f"{edits[evaded].mean():.2f} | {np.median(edits[evaded]):g} | {ratio:.2f}"
    print(
        f"| {case} | {attack} | {len(edits)} | {evaded.mean():.1%} | {figures} | {queries.mean():,.1f} |",
        flush=True,
    )


def measure(case: str, table: Table, rules: Path | str, peer_rows: int) -> None:
    parts = split(table, 0.3, 0, "random")
    model, held = fit(table.take(parts.train), CASES[case][1]), table.take(parts.test)
    settings = {"rules": rules, "budget": BUDGET, "jobs": 1}
    full = redan.audit(model, held, **settings).rows
    caught = (full["status"] != "missed").to_numpy()
    # Where the full search leaves a gap, its lower bound stands for the optimum, which flatters nobody.
    optimum, upper = (full[bound].fill_null(np.inf).to_numpy()[caught] for bound in ("lower", "upper"))
    line(case, "full access", upper, np.zeros(len(upper)), optimum)
    results = {}
    for name, run in RUNS.items():
        rows = redan.audit(model, held, **settings, **run).rows.filter(caught)
        results[name] = rows["upper"].fill_null(np.inf).to_numpy(), rows["queries"].to_numpy()
        line(case, name, *results[name], optimum)
    if peer_rows and importlib.util.find_spec("art"):
        some = np.random.default_rng(0).permutation(len(optimum))[:peer_rows]
        rows = to_dense(held.X[np.flatnonzero(held.y == 1)[caught][some]])
        threat = bind_rules(model, held, Options(), rules)[2]
        line(case, "HopSkipJump", *hop_skip_jump(model, threat, rows), optimum[some])
        for name in ("Redan, 25", "Redan, 100"):
            line(case, f"{name}, same rows", *(part[some] for part in results[name]), optimum[some])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=50, help="rows for HopSkipJump")
    parser.add_argument("--cases", nargs="*", choices=CASES, default=list(CASES))
    args = parser.parse_args()
    print("| case | attack, limit | rows | evaded | mean edits | median | edits / optimum | queries a row |")
    print("|---|---|--:|--:|--:|--:|--:|--:|")
    for case in args.cases:
        folder = data_folder() / CASES[case][0]
        table = read_table([max(folder.glob("*.csv.gz"))], Labels(None, (), ()))
        measure(case, table, folder / "rules.toml" if case != "defensedroid" else "drebin", args.rows)
