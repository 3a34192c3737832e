"""The tables of `audit-pipelines`, their rules, and an attack that shares no code with Redan."""

import re
import tomllib
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import numpy as np
import pandas as pd
import polars as pl

from benchmarks.support.common import data_folder

TRAINING_ROWS = 6_000
NUMERIC_TABLES = ("ton-iot", "nf-bot-iot", "url")
# The attack's rounds, and its candidates for each row in a round.
ROUNDS, CANDIDATES = 12, 40


@dataclass(frozen=True)
class Workload:
    """Distinct rows, split into training rows and held-out malicious ones."""

    name: str
    # Frames of float64 columns, or with `text` also of strings. For "tokens", Series of documents.
    X: Any
    y: Any
    malicious: Any
    rules: dict[str, Any]
    # The largest budget that is tried.
    most: float


@dataclass(frozen=True)
class Kind:
    """A way to train a detector, and the tables on which it is measured."""

    # Gives the fitted model, or the path of its file.
    fit: Callable[[Workload], Any]
    tables: tuple[str, ...] = NUMERIC_TABLES
    # Whether the frames keep their text columns.
    text: bool = False
    # The model's own scores for a frame. By default its probability, or else its decision value.
    score: Callable[[Any, Any], Any] | None = None
    # A `score` up to this passes. By default, the audit's threshold.
    cut: float | None = None
    # More keywords for `redan.audit`, such as the threshold, given the fitted model.
    options: Callable[[Any], dict[str, Any]] = lambda _: {}
    # The share of rows that may stay open.
    target: float = 0.05


def _grows(name: str, price: float, integer: bool = True) -> dict[str, Any]:
    return {"names": [name], "allow": "increase", "price": price, "integer": integer, "binary": False}


def _ton_iot() -> tuple[Any, Any, dict[str, Any], float]:
    frame = pl.read_parquet(data_folder() / "ton-iot/train_test_network.parquet")
    numbers = "dst_port duration src_bytes dst_bytes missed_bytes src_pkts src_ip_bytes dst_pkts dst_ip_bytes"
    names = [*numbers.split(), "dns_qtype", "dns_rcode", "proto", "service", "conn_state"]
    sides = ("src", "dst")
    rules = {
        "combine": "max",
        "default": "none",
        "features": [
            _grows("duration", 1.0, integer=False),
            *(_grows(f"{side}_pkts", 1.0) for side in sides),
            *(_grows(f"{side}_bytes", 0.01) for side in sides),
        ],
        "constraints": [f"{side}_bytes <= 1460 * {side}_pkts" for side in sides],
        "derived": {
            f"{side}_ip_bytes": f"old({side}_ip_bytes) + {side}_bytes - old({side}_bytes)"
            f" + 40 * ({side}_pkts - old({side}_pkts))"
            for side in sides
        },
    }
    return (
        pd.DataFrame({name: frame[name].to_numpy() for name in names}),
        frame["label"].to_numpy(),
        rules,
        200,
    )


def _nf_bot_iot() -> tuple[Any, Any, dict[str, Any], float]:
    frame = pd.read_csv(data_folder() / "other-flows/nf-bot-iot-v2.csv.gz")
    X = frame.filter(regex="^(L4_DST_PORT|PROTOCOL|(IN|OUT)_|TCP_|.*DURATION|M.._TTL|.*_FLOW_PKT)")
    sides = ("IN", "OUT")
    rules = {
        "combine": "max",
        "default": "none",
        "features": [
            *(_grows(f"DURATION_{side}", 0.01) for side in sides),
            *(_grows(f"{side}_PKTS", 1.0) for side in sides),
            *(_grows(f"{side}_BYTES", 0.01) for side in sides),
            _grows("LONGEST_FLOW_PKT", 0.1),
        ],
        "constraints": [f"{side}_BYTES <= 1514 * {side}_PKTS" for side in sides],
    }
    return X.assign(L7=frame["L7_PROTO"].map("p{:g}".format)), frame["Label"].to_numpy(), rules, 200


def _url() -> tuple[Any, Any, dict[str, Any], float]:
    folder = data_folder() / "published/url"
    frame = pd.read_csv(folder / "table.csv.gz")
    rules = tomllib.loads((folder / "rules.toml").read_text())
    return frame.drop(columns="status"), (frame["status"] == "phishing").to_numpy(int), rules, 1


def _tokens() -> tuple[Any, Any, dict[str, Any], float]:
    """DefenseDroid's permissions, receivers and services, as one document an app."""
    frame = pd.read_csv(data_folder() / "defensedroid/defensedroid_prs.csv.gz")
    labels = frame.pop("class").to_numpy()
    words = np.array([re.sub(r"\W+", "_", name.strip()).lower() for name in frame.columns])
    documents = [" ".join(sorted(set(words[row > 0]))) for row in frame.to_numpy()]
    return pd.DataFrame({"text": documents}), labels, {"default": "both"}, 20


@cache
def workload(name: str, text: bool) -> Workload:
    X, y, rules, most = {"ton-iot": _ton_iot, "nf-bot-iot": _nf_bot_iot, "url": _url, "tokens": _tokens}[
        name
    ]()
    numbers = X.select_dtypes("number").columns
    X = X.astype(dict.fromkeys(numbers, float))
    X = X["text"] if name == "tokens" else X if text else X[numbers]
    order = np.random.default_rng(0).permutation(np.flatnonzero(~X.duplicated()))
    training, held = np.split(order, [int(0.7 * len(order))])
    training = np.concatenate([training[y[training] == label][: TRAINING_ROWS // 2] for label in (0, 1)])
    training = np.random.default_rng(0).permutation(training)
    malicious = X.iloc[held[y[held] == 1]].reset_index(drop=True)
    if name != "tokens":
        # The other columns are vouched for as fixed, whatever relations a sample of rows suggests.
        moving = {*(entry["names"][0] for entry in rules["features"]), *rules.get("derived", ())}
        fixed = [{"names": [column], "allow": "none"} for column in X if column not in moving]
        rules = rules | {"features": [*rules["features"], *fixed]}
    return Workload(name, X.iloc[training].reset_index(drop=True), y[training], malicious, rules, most)


def attack(load: Workload, score: Callable[[Any], Any], rows: Any, budget: float) -> Any:
    """The lowest score that a random hill climb within the budget finds for each row."""
    rng = np.random.default_rng(0)
    if load.name == "tokens":
        mutate = partial(_token_mutation, " ".join(load.X[load.y == 0]).split())
    else:
        mutate = partial(_numeric_mutation, load.rules)
    owner = np.repeat(np.arange(len(rows)), CANDIDATES)
    original = rows.iloc[owner].reset_index(drop=True)
    best, lowest = rows.reset_index(drop=True), np.array(score(rows), float)
    for _ in range(ROUNDS):
        trials = mutate(original, best.iloc[owner].reset_index(drop=True), budget, rng)
        scores = np.reshape(score(trials), (len(rows), CANDIDATES))
        own = np.arange(len(rows))
        winners = np.where(
            scores.min(axis=1) <= lowest, len(rows) + own * CANDIDATES + scores.argmin(axis=1), own
        )
        best, lowest = pd.concat([best, trials]).iloc[winners], np.minimum(lowest, scores.min(axis=1))
    return lowest


def _token_mutation(benign: list[str], original: Any, current: Any, budget: float, rng: Any) -> Any:
    """Add a token of a benign app or remove one, and undo other edits until the budget pays for all."""
    documents = []
    for before, now, (side, pick) in zip(original, current, rng.random((len(original), 2)), strict=True):
        own = before.split()
        pool = own if own and side < 0.4 else benign
        token = pool[int(pick * len(pool))]
        earlier = sorted((set(own) ^ set(now.split())) - {token})
        rng.shuffle(earlier)
        documents.append(" ".join(sorted(set(own) ^ set([token, *earlier][: int(budget)]))))
    return pd.Series(documents)


def _numeric_mutation(rules: dict[str, Any], original: Any, current: Any, budget: float, rng: Any) -> Any:
    """Redraw a few changes, and shrink all to the budget. A candidate that breaks a rule stays `current`."""
    entries = [entry for entry in rules["features"] if entry["allow"] != "none"]
    names = [entry["names"][0] for entry in entries]

    def field(key: str, default: object = None) -> Any:
        return np.array([entry.get(key, default) for entry in entries])

    old, price = original[names].to_numpy(), field("price")
    drawn = np.clip(rng.uniform(-1.3, 1.3, old.shape), -1, 1) * budget / price
    drawn = np.where(field("allow") == "increase", np.maximum(1.5 * drawn + budget / price / 2, 0), drawn)
    change = np.where(rng.random(old.shape) < 2 / len(names), drawn, current[names].to_numpy() - old)
    change = np.clip(old + change, field("min", -np.inf), field("max", np.inf)) - old
    if rules["combine"] == "sum":
        change *= budget / np.maximum(np.abs(change) @ price, budget)[:, None]
    change = np.clip(change, -budget / price, budget / price)
    new = old + np.where(field("integer"), np.trunc(change), change * (1 - 1e-9))
    before = {name: original[name].to_numpy() for name in original}
    after = before | dict(zip(names, new.T, strict=True))
    # These rules' formulas are also Python expressions.
    for name, formula in rules.get("derived", {}).items():
        after[name] = eval(re.sub(r"old\((\w+)\)", r"old['\1']", formula), {"old": before}, after)
    broken = np.any(
        [~eval(rule, {}, after) & eval(rule, {}, before) for rule in rules["constraints"]], axis=0
    )
    return pd.DataFrame({name: np.where(broken, current[name], after[name]) for name in original})
