"""Audits of pipelines that start with a vectorizer, against brute force through their own `predict`."""

import itertools
from collections import Counter

import numpy as np
import pandas as pd
import polars as pl
import pytest
from sklearn.base import clone
from sklearn.compose import make_column_transformer
from sklearn.ensemble import RandomForestClassifier
from sklearn.feature_extraction import FeatureHasher
from sklearn.feature_extraction.text import CountVectorizer, HashingVectorizer, TfidfVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.neural_network import MLPClassifier
from sklearn.pipeline import make_pipeline
from support.exhaustive import assert_agrees, cheapest, random_rules
from support.scikit_checks import fitted
from xgboost import XGBClassifier

import redan
from redan.core.errors import InputError

pytestmark = pytest.mark.filterwarnings("ignore")

WORDS = np.array(["sms", "boot", "camera", "net", "wifi", "admin", "nfc", "gps"])
SUBSETS = np.array(list(itertools.product((False, True), repeat=len(WORDS))))
BUDGET = 2
NAMED = {"default": "none", "features": [{"names": WORDS.tolist(), "allow": "both"}]}
# With 16 buckets, some of the words share one.
VECTORIZERS = {
    "counts": CountVectorizer(),
    "binary": CountVectorizer(binary=True, tokenizer=str.split, token_pattern=None),
    "tf-idf": TfidfVectorizer(),
    "tf-idf l1": TfidfVectorizer(norm="l1", sublinear_tf=True),
    "hashing": HashingVectorizer(n_features=16),
    "hashing binary": HashingVectorizer(n_features=16, binary=True, norm=None),
    "hasher": FeatureHasher(16, input_type="string"),
}
MODELS = {
    "xgboost": XGBClassifier(n_estimators=8, max_depth=3, n_jobs=1),
    "linear": LogisticRegression(C=20),
    "mlp": MLPClassifier((6, 4), solver="lbfgs", max_iter=40, random_state=1),
}
RNG = np.random.default_rng(0)
BITS = RNG.random((200, len(WORDS))) < 0.45
LABELS = (BITS @ [3, 2, -2, 1, 1, 2, -1, 1] + RNG.normal(0, 0.6, len(BITS)) > 2.5).astype(int)


def documents(bits, join=" ".join):
    return [join(WORDS[row].tolist()) for row in bits]


def trained(vectorizer, model, X):
    return fitted(clone(make_pipeline(vectorizer, MODELS[model])), X, LABELS)


def assert_matches_brute_force(result, flagged_subsets):
    assert result.record["model"]["no_form"] is None
    assert result.record["outside_check"]["disagreement"] is None
    for found in result.rows.iter_rows(named=True):
        best = (SUBSETS[~flagged_subsets] != BITS[found["row"]]).sum(axis=1).min()
        assert found["lower"] <= best
        assert found["status"] in (
            "open",
            "missed" if best == 0 else "evaded" if best <= BUDGET else "proven",
        )
    assert (result.rows["status"] == "open").mean() <= 0.05


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize("vectorizer", VECTORIZERS)
def test_a_list_of_documents(vectorizer, model):
    join = list if vectorizer == "hasher" else " ".join
    pipeline = trained(VECTORIZERS[vectorizer], model, documents(BITS, join))
    result = redan.audit(
        pipeline, documents(BITS[:50], join), LABELS[:50], rules=NAMED, budget=BUDGET, jobs=1
    )
    assert_matches_brute_force(result, pipeline.predict(documents(SUBSETS, join)) == 1)


@pytest.mark.parametrize("seed", range(21))
def test_trees_behind_a_norm_under_random_rules(seed):
    """The trees read few of the words, and the others move only the norm. Some have equal weights."""
    rng = np.random.default_rng(seed)
    words = np.array([f"w{k}" for k in range(11)])
    bits = rng.random((150, len(words))) < 0.4
    bits[:, 6:] = np.column_stack([np.roll(bits[:, 6], shift) for shift in range(5)])
    labels = (bits[:, :3] @ [2, 1, -1] + 0.6 * bits.sum(axis=1) + rng.normal(0, 0.3, len(bits)) > 3.4).astype(
        int
    )
    vectorizer = [
        TfidfVectorizer(),
        HashingVectorizer(n_features=2**10),
        HashingVectorizer(n_features=4 + seed),
        TfidfVectorizer(norm="l1"),
        TfidfVectorizer(dtype=np.float32),
        HashingVectorizer(n_features=16, dtype=np.float32),
        HashingVectorizer(n_features=2 + seed // 2, norm=None),
    ][seed % 7]
    trees = XGBClassifier(n_estimators=4 + seed // 2, max_depth=3, n_jobs=1)
    if seed % 4 == 3:
        trees = RandomForestClassifier(3, max_depth=3, random_state=seed)

    def texts(rows):
        return [" ".join(words[row == 1]) for row in rows]

    pipeline = fitted(make_pipeline(vectorizer, trees), texts(bits), labels)
    prices = [(1.0,), (0.0, 0.5, 1.0, 1.0, 1.0, 2.0), (1.0, 1.5)][seed // 7]
    rules = random_rules(rng, len(words), prices, words.tolist()) | {"default": "none"}
    rules["combine"] = ["sum", "sum", "l2", "sum", "max"][seed % 5]
    result = redan.audit(pipeline, texts(bits[:40]), np.ones(40, int), rules=rules, budget=2, jobs=1)
    truth = cheapest(lambda rows: pipeline.predict(texts(rows)), bits[:40], rules)
    # In float32, a cell may lie within rounding of a threshold.
    assert_agrees(result, truth, exact=vectorizer.dtype == np.float64)


def test_trees_behind_a_norm_of_many_tokens_get_proofs():
    rare = [f"rare{k}" for k in range(300)]
    texts = [f"{text} {rare[row]} {rare[row + 100]}" for row, text in enumerate(documents(BITS))]
    for vectorizer in (TfidfVectorizer(), HashingVectorizer(n_features=2**12)):
        pipeline = trained(vectorizer, "xgboost", texts)
        # The trees read "gps", which neither these rows nor the rules have.
        rows = [text for text in texts if "gps" not in text][:40]
        rules = {
            "default": "decrease",
            "features": [{"names": [*WORDS[:-1].tolist(), *rare], "allow": "both"}],
        }
        result = redan.audit(pipeline, rows, np.ones(40, int), rules=rules, budget=1, jobs=1)
        for row, status in result.rows.filter(pl.col("status") != "missed")["row", "status"].rows():
            edited = [" ".join(set(rows[row].split()) ^ {word}) for word in (*WORDS[:-1], *rare)]
            assert status == ("proven" if pipeline.predict(edited).all() else "evaded")
        assert "proven" in result.rows["status"]


@pytest.mark.parametrize(
    "rules", [None, {"default": "none", "features": [{"match": "*", "allow": "increase"}]}, NAMED]
)
def test_a_hashed_token_that_the_data_lacks_is_not_overlooked(rules):
    pipeline = trained(VECTORIZERS["hashing"], "linear", documents(BITS))
    rows = np.flatnonzero(~BITS[:, 2])[:40]
    result = redan.audit(pipeline, documents(BITS[rows]), LABELS[rows], rules=rules, budget=BUDGET, jobs=1)
    passing = SUBSETS[pipeline.predict(documents(SUBSETS)) == 0]
    best = (passing != BITS[rows[result.rows["row"]], None]).sum(axis=2).min(axis=1)
    assert "evaded" in result.rows["status"]
    if rules is NAMED:
        assert (result.rows["status"] == "proven").to_list() == (best > BUDGET).tolist()
        assert (result.rows["lower"].to_numpy() <= best).all()
        assert "camera" in str(result.rows["edits"].to_list())
    else:
        assert result.rows["lower"].max() == 0
        assert "hashes any token" in result.record["model"]["no_form"]


def test_removals_alone_are_proven_without_naming_hashed_tokens():
    pipeline = trained(VECTORIZERS["hashing"], "linear", documents(BITS))
    result = redan.audit(pipeline, documents(BITS), LABELS, rules={"default": "decrease"}, budget=1, jobs=1)
    assert "proven" in result.rows["status"]


@pytest.mark.parametrize("suffix", ["parquet", "jsonl"])
def test_a_files_list_that_repeats_a_token_is_refused_if_the_model_counts(tmp_path, suffix):
    path, lists = tmp_path / f"apps.{suffix}", documents(BITS, list)
    lists[-1] += ["sms", "sms"]
    frame = pl.DataFrame({"features": lists, "label": LABELS})
    (frame.write_parquet if suffix == "parquet" else frame.write_ndjson)(path)
    with pytest.raises(InputError, match="repeats a token"):
        redan.predict(trained(VECTORIZERS["counts"], "linear", documents(BITS)), path)
    binary = trained(VECTORIZERS["binary"], "linear", documents(BITS))
    expected = binary.predict_proba(list(map(" ".join, lists)))[:, 1]
    np.testing.assert_allclose(redan.predict(binary, path).rows["score"], expected)


@pytest.mark.parametrize("container", ["pandas", "polars", "array", "csv", "parquet lists", "feature lists"])
def test_other_containers(container, tmp_path):
    pipeline = trained(TfidfVectorizer(token_pattern="[^,]+"), "linear", documents(BITS, ",".join))
    texts, y = documents(BITS, ",".join), LABELS
    X = {"pandas": pd.Series(texts), "polars": pl.Series(texts), "array": np.array(texts)}.get(container)
    if container == "csv":
        X, y = tmp_path / "apps.csv", None
        pl.DataFrame({"id": range(len(texts)), "permissions": texts, "label": LABELS}).write_csv(X)
    elif container == "parquet lists":
        X, y = tmp_path / "apps.parquet", None
        pl.DataFrame({"features": documents(BITS, list), "label": LABELS}).write_parquet(X)
    elif container == "feature lists":
        X = pd.DataFrame(BITS.astype(int), columns=WORDS)
    result = redan.audit(pipeline, X, y, budget=BUDGET, jobs=1)
    assert_matches_brute_force(result, pipeline.predict(documents(SUBSETS, ",".join)) == 1)


@pytest.mark.parametrize("model", ["xgboost", "linear"])
def test_a_column_of_documents_beside_others(model):
    def frame(bits):
        return pd.DataFrame({"asks": documents(bits & (WORDS != "sms")), "sms": bits[:, 0].astype(int)})

    first = make_column_transformer((CountVectorizer(), "asks"), remainder="passthrough")
    pipeline = trained(first, model, frame(BITS))
    result = redan.audit(pipeline, frame(BITS), LABELS, budget=BUDGET, jobs=1)
    assert_matches_brute_force(result, pipeline.predict(frame(SUBSETS)) == 1)


def test_a_repeated_token_is_counted():
    texts = [f"{text} sms sms" if row % 2 else text for row, text in enumerate(documents(BITS))]
    pipeline = trained(TfidfVectorizer(sublinear_tf=True), "linear", texts)
    entry = {"names": WORDS.tolist(), "allow": "both", "price": 1, "integer": True, "min": 0, "binary": False}
    result = redan.audit(pipeline, texts[:30], LABELS[:30], rules={"features": [entry]}, budget=1, jobs=1)
    for found in result.rows.filter(pl.col("status") != "missed").iter_rows(named=True):
        own = Counter(texts[found["row"]].split())
        edited = [own + Counter([word]) for word in WORDS] + [own - Counter([word]) for word in own]
        evades = (pipeline.predict([" ".join(each.elements()) for each in edited]) == 0).any()
        assert found["status"] == ("evaded" if evades else "proven")


@pytest.mark.parametrize(
    "vectorizer", [CountVectorizer(ngram_range=(1, 2)), HashingVectorizer(n_features=16, analyzer="char")]
)
def test_n_grams_are_refused(vectorizer):
    with pytest.raises(InputError, match="n-grams"):
        redan.audit(trained(vectorizer, "linear", documents(BITS)), documents(BITS), LABELS, budget=1, jobs=1)


def test_a_list_column_whose_name_would_join_each_token_is_refused(tmp_path):
    path = tmp_path / "apps.parquet"
    pl.DataFrame({"asks": documents(BITS, list), "label": LABELS}).write_parquet(path)
    with pytest.raises(InputError, match="features"):
        redan.audit(trained(CountVectorizer(), "linear", documents(BITS)), path, budget=1, jobs=1)
