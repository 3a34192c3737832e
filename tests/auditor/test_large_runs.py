"""Chunks, families, resuming and the cluster. None of them may change a row."""

import os
import pickle
import signal
import subprocess
import sys
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import polars as pl
import pytest
from sklearn.linear_model import LogisticRegression
from support.small_audits import line
from support.small_chunks import small_chunks

import redan
from redan.auditor import cluster, journal, result, runner, summary
from redan.cli.predict import predict
from redan.data import read_table
from redan.models import inputs
from redan.models.detector import Options
from redan.models.load import as_detector
from redan.search.flips.search import FlipSearch
from redan.training import predictions
from redan.training.fit import train

posix = pytest.mark.skipif(os.name != "posix", reason="needs signals and locks")
NAMES = [f"c{at}" for at in range(12)]
FILES = ("rows.jsonl", "report.html", "result.json")


@pytest.fixture(scope="module")
def world(tmp_path_factory):
    """A data file with three families, a saved model, and the folder of their uninterrupted audit."""
    folder, rng = tmp_path_factory.mktemp("world"), np.random.default_rng(0)
    # The rows are distinct, so that each flagged one is searched.
    X = rng.permutation(2**12)[:3000, None] >> np.arange(12) & 1
    y = X @ np.linspace(3, -1, 12) + rng.normal(size=len(X)) > 6
    label = np.where(y, rng.choice(["Mirai", "Okiru", "Torii"], len(X), p=[0.6, 0.3, 0.1]), "benign")
    pl.DataFrame(X, NAMES, orient="row").with_columns(label=label).write_csv(folder / "data.csv")
    (folder / "model.redan").write_bytes(train(read_table(folder / "data.csv"), "linear").model.pack())
    redan.audit(folder / "model.redan", folder / "data.csv", budget=2, jobs=1, out=folder / "whole")
    return folder


def audit(world, **options):
    options = {"model": world / "model.redan", "X": world / "data.csv", "budget": 2} | options
    return redan.audit(**options)


def saved(folder):
    return {name: Path(folder, name).read_bytes() for name in FILES}


def assert_finished(folder, world):
    assert sorted(os.listdir(folder)) == sorted(FILES)
    assert saved(folder)["rows.jsonl"] == saved(world / "whole")["rows.jsonl"]
    assert redan.Result.load(folder).summary == redan.Result.load(world / "whole").summary


@pytest.fixture
def searched(monkeypatch):
    """The size of each batch that reaches the search, outside the trials of freezing and of free padding."""
    sizes, search = [], FlipSearch.__call__

    def counting(self, X):
        sizes.extend([X.shape[0]] * bool(self.problem.threat.price.all()))
        return search(self, X)

    monkeypatch.setattr(FlipSearch, "__call__", counting)
    return sizes


@pytest.mark.parametrize("options", [{}, {"fpr": 0.03, "limit": 500}, {"access": "labels", "limit": 20}])
def test_no_figure_depends_on_chunks_or_threads(options, world, monkeypatch):
    whole = audit(world, jobs=1, **options)
    small_chunks(monkeypatch, 5000)
    monkeypatch.setattr(runner, "CHUNK", 211)
    chunked = audit(world, jobs=3, **options)
    assert chunked.record == whole.record and chunked.rows.equals(whole.rows)


def test_the_summary_agrees_with_the_rows(world, monkeypatch):
    small_chunks(monkeypatch, 5000)
    monkeypatch.setattr(runner, "CHUNK", 211)
    monkeypatch.setattr(inputs, "SCORED_ROWS", 700)
    monkeypatch.setattr(summary, "MOST_FAMILIES", 2)
    found = audit(world)
    labels = pl.read_csv(world / "data.csv")["label"].replace("Torii", "(others)")
    rows = found.rows.with_columns(name=labels.gather(found.rows["row"]))
    counts = {status: (pl.col("status") == status).sum() for status in ("missed", "evaded", "proven", "open")}
    median = pl.col("upper").fill_null(np.inf).filter(pl.col("status") != "missed").median()
    expected = rows.group_by("name").agg(malicious=pl.len(), **counts, median=median.replace(np.inf, None))
    assert found.summary["families"] == expected.sort("malicious", descending=True).to_dicts()
    assert found.summary["median_upper"] == rows.select(median).item() > 0
    evaded = rows.filter(status="evaded").sort("upper", maintain_order=True)["row"]
    spread = evaded.gather(np.linspace(0, len(evaded) - 1, 11).astype(int)).to_list()
    assert [example["row"] for example in found.summary["examples"]] == spread
    assert [point["proven"] for point in found.curve] == [(rows["lower"] > b).mean() for b in (0, 1, 2)]


def test_a_count_that_is_zero_or_one_until_the_last_row_gets_no_proof_as_a_bit(world, tmp_path, monkeypatch):
    small_chunks(monkeypatch, 5000)
    (tmp_path / "counts.csv").write_text((world / "data.csv").read_text() + "0," * 11 + "9,benign\n")
    with pytest.raises(redan.InputError, match=r"numeric columns \('c11'\)"):
        audit(world, X=tmp_path / "counts.csv")


def test_a_form_that_is_wrong_in_the_last_chunk_alone_proves_nothing(world, monkeypatch):
    monkeypatch.setattr(runner, "CHUNK", 7)
    X = np.c_[np.ones((30, 11)), np.arange(30) == 29]
    true = as_detector(LogisticRegression().fit(np.r_[X, X * 0], np.arange(60) < 30))
    odd = replace(true, score=lambda X: true.score(X) + 0.001 * X[:, 11])
    rules = {"default": "both", "features": [{"names": ["f11"], "allow": "none"}]}
    assert "disagrees" in redan.audit(odd, X, np.ones(30), rules=rules, budget=1).record["model"]["no_form"]


def test_predictions_do_not_depend_on_chunks(world, tmp_path, monkeypatch, capsys):
    def run():
        predict(world / "model.redan", [world / "data.csv"], tmp_path / "out.csv")
        return pl.read_csv(tmp_path / "out.csv"), capsys.readouterr().out

    whole, said = run()
    small_chunks(monkeypatch, 5000)
    monkeypatch.setattr(inputs, "SCORED_ROWS", 704)
    monkeypatch.setattr(predictions, "RANKED", 400)
    chunked, again = run()
    assert again == said and "AUC" in said and np.allclose(chunked.to_numpy(), whole.to_numpy(), rtol=1e-12)


def test_a_large_result_loads_lazily_and_outlives_its_folder(world, tmp_path, monkeypatch):
    first = audit(world, out=tmp_path)
    monkeypatch.setattr(result, "READ_BYTES", 20_000)
    loaded = redan.Result.load(tmp_path)
    audit(world, out=tmp_path, limit=5)
    assert max(map(len, loaded.chunks())) < 300 and loaded.rows.equals(first.rows)
    assert pickle.loads(pickle.dumps(loaded)).rows.equals(first.rows)


def interrupt(world, **options):
    def progress(stage, done, total):
        if stage.startswith("Searching") and done > 300:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        audit(world, progress=progress, jobs=1, **options)


@pytest.mark.parametrize(
    "change", ["nothing", "data", "model", "rules", "budget", "seed", "effort", "version"]
)
def test_only_the_same_inputs_resume(change, world, tmp_path, monkeypatch, searched):
    monkeypatch.setattr(runner, "CHUNK", 200)
    data = pl.read_csv(world / "data.csv")
    X, y = np.c_[data.drop("label").to_numpy(), np.zeros(len(data))], (data["label"] != "benign").to_numpy()
    model = LogisticRegression().fit(X, y)
    options = {"model": model, "X": X, "y": y, "out": tmp_path}
    interrupt(world, **options)
    before = sum(searched)
    if change == "model":
        # Its scores on the data stay as they were.
        model.coef_[0, -1] = -50
    elif change == "data":
        X[np.flatnonzero(y)[[0, -1]]] = X[np.flatnonzero(y)[[-1, 0]]]
    elif change == "version":
        monkeypatch.setattr("redan.auditor.provenance._own_version", lambda: "99")
    elif change != "nothing":
        options[change] = "add-only" if change == "rules" else 3
    found = audit(world, **options)
    assert sum(searched) == found.summary["detected"] + (0 if change == "nothing" else before)
    assert found.rows.equals(audit(world, **options | {"out": None}).rows)


def test_a_looser_bound_on_a_derived_column_keeps_no_proof(world, tmp_path):
    def options(most):
        features = [
            {"names": "f0", "allow": "increase", "price": 1},
            {"names": "f1", "allow": "none", "max": most},
        ]
        rules = {"derived": {"f1": "f0"}, "features": features}
        model, X = line([0, -1], 10), np.full((400, 2), 2.0)
        return {"model": model, "X": X, "y": np.ones(400), "rules": rules, "budget": 20, "out": tmp_path}

    assert audit(world, **options(6)).summary["proven"] == 400
    interrupt(world, **options(6))
    assert audit(world, **options(100)).summary["evaded"] == 400


class Rule:
    """Its pickle holds none of this."""

    passes = 99

    def __call__(self, X):
        return 1.0 * (X.sum(axis=1) < self.passes)


def test_a_pickle_whose_code_changed_keeps_no_proof(world, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "house", SimpleNamespace(Rule=Rule))
    monkeypatch.setattr(Rule, "__module__", "house")
    (tmp_path / "rule.pkl").write_bytes(pickle.dumps(Rule()))
    options = {"model": tmp_path / "rule.pkl", "X": np.zeros((400, 2)), "y": np.ones(400), "threshold": 0.5}
    options |= {"trust_pickle": True, "out": tmp_path / "run"}
    monkeypatch.setattr("redan.auditor.baseline.refuse_constant", lambda *_: None)
    interrupt(world, **options)
    monkeypatch.setattr(Rule, "passes", 1)
    assert audit(world, **options).summary["evaded"] == 400


def test_a_guarded_model_reads_its_identifier_column_in_any_chunks(world, tmp_path, monkeypatch):
    pl.read_csv(world / "data.csv").with_columns(dst_port=443).write_csv(tmp_path / "ports.csv")
    rules = {"default": "none", "features": [{"names": "c0", "allow": "both", "binary": True}]}
    options = {
        "model": line([3, 0.001], names=("c0", "dst_port")),
        "X": tmp_path / "ports.csv",
        "rules": rules,
    }
    whole = audit(world, guard=True, limit=5, queries=3, **options)
    small_chunks(monkeypatch, 20_000)
    assert audit(world, guard=True, limit=5, queries=3, **options).record == whole.record


def test_a_worker_that_cannot_open_the_model_says_so():
    recipe = cluster.WorkerRecipe(version("redan"), b"no model", None, Options(), None, None, None)
    with pytest.raises(redan.InputError, match=r"A worker cannot open .* weights inside"):
        recipe.build()


def test_a_damaged_journal_is_followed_only_up_to_the_damage(world, tmp_path, monkeypatch, searched):
    monkeypatch.setattr(runner, "CHUNK", 200)
    interrupt(world, out=tmp_path)
    (path,), before = (tmp_path / journal.FOLDER).iterdir(), sum(searched)
    data = bytearray(path.read_bytes())
    data[-100] ^= 1
    path.write_bytes(data)
    detected = audit(world, out=tmp_path).summary["detected"]
    assert detected < sum(searched) < detected + before
    assert_finished(tmp_path, world)


# The command, in chunks of 200 rows. It waits for a line of input once 300 are searched.
PAUSING = """
import resource, signal
from redan.auditor import runner
from redan.cli import main
signal.siginterrupt(signal.SIGINT, True)  # Polars makes system calls restart, so this pause would never end.
runner.CHUNK, finish, done = 200, runner.SearchTask.finish, 0
def pausing(task, first, findings):
    global done
    finish(task, first, findings)
    if done <= 300 < (done := done + len(findings.lower)):
        print(done, flush=True)
        if room := int(input()):
            resource.setrlimit(resource.RLIMIT_FSIZE, (room, room))
runner.SearchTask.finish = pausing
main()
"""


@posix
@pytest.mark.parametrize("mishap", ["SIGINT", "SIGKILL", "full in the search", "full at the end"])
def test_a_stopped_run_keeps_the_earlier_result_and_resumes(mishap, world, tmp_path, monkeypatch, searched):
    audit(world, out=tmp_path, limit=5)
    earlier = saved(tmp_path)
    words = [
        "audit",
        world / "model.redan",
        world / "data.csv",
        "--budget",
        "2",
        "--jobs",
        "1",
        "--out",
        tmp_path,
    ]
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    start = "import signal; signal.signal(signal.SIGINT, signal.default_int_handler)"
    with subprocess.Popen([sys.executable, "-c", start + PAUSING, *words], text=True, **pipes) as child:
        done = int(child.stdout.readline())
        with pytest.raises(redan.InputError, match="Another audit is writing"):
            audit(world, out=tmp_path)
        (path,) = (tmp_path / journal.FOLDER).iterdir()
        if mishap.startswith("SIG"):
            child.send_signal(getattr(signal, mishap))
            child.wait(30)
        room = (
            path.stat().st_size + 50 if "search" in mishap else len(saved(world / "whole")["rows.jsonl"]) - 1
        )
        said = child.communicate(f"{room}\n", 30)[1]
    status, words = {"SIGINT": (130, "same command"), "SIGKILL": (-9, "")}.get(mishap, (2, "free space"))
    assert child.returncode == status and words in said and "Traceback" not in said
    assert saved(tmp_path) == earlier

    monkeypatch.setattr(runner, "CHUNK", 200)
    searched.clear()
    detected = audit(world, out=tmp_path, jobs=2).summary["detected"]
    assert sum(searched) == (0 if "end" in mishap else detected - done)
    assert_finished(tmp_path, world)


def test_a_refused_audit_leaves_no_folder(world, tmp_path):
    with pytest.raises(redan.InputError, match="absent"):
        audit(world, X=tmp_path / "absent.csv", out=tmp_path / "new" / "run")
    assert not list(tmp_path.iterdir())


@posix
def test_a_cluster_gives_the_same_rows_though_a_worker_is_killed(world, tmp_path, monkeypatch):
    distributed = pytest.importorskip("distributed")
    monkeypatch.setattr(runner, "CHUNK", 200)
    monkeypatch.setattr(FlipSearch, "batch", 50)
    monkeypatch.setattr(cluster, "WORKER_SECONDS", 1)
    local = {
        "host": "127.0.0.1",
        "dashboard_address": None,
        "scheduler_kwargs": {"dashboard_address": "127.0.0.1:0"},
    }
    with distributed.LocalCluster(n_workers=0, processes=False, protocol="tcp", **local) as own:
        address = own.scheduler_address
        with pytest.raises(redan.InputError, match="has no workers"):
            audit(world, scheduler=address)
        flags = [
            "--nthreads",
            "1",
            "--no-nanny",
            "--no-dashboard",
            "--host",
            "127.0.0.1",
            "--dashboard-address",
            "127.0.0.1:0",
        ]
        command = [sys.executable, "-m", "distributed.cli.dask_worker", address, *flags]
        workers = [subprocess.Popen(command, stderr=subprocess.DEVNULL, cwd=tmp_path) for _ in range(2)]
        try:
            own.wait_for_workers(2, timeout=120)
            in_flight = []

            def progress(stage, done, total):
                in_flight.append(len(own.scheduler.tasks))
                if done > 300:
                    workers[0].kill()

            audit(world, scheduler=address, out=tmp_path / "run", progress=progress)
            assert workers[0].poll() == -9 and 2 < max(in_flight) <= 4 * cluster.IN_FLIGHT
            assert_finished(tmp_path / "run", world)

            weights = np.linspace(3, -1, 12)
            blind = {"model": lambda X: X @ weights, "threshold": 6, "limit": 30}
            assert audit(world, scheduler=address, **blind).rows.equals(audit(world, **blind).rows)
        finally:
            for worker in workers:
                worker.kill()
                worker.wait()
    monkeypatch.setattr(cluster, "CONNECT_SECONDS", 1)
    with pytest.raises(redan.InputError, match="Cannot reach"):
        audit(world, scheduler=address)
    with pytest.raises(redan.InputError, match="full search only"):
        audit(world, scheduler=address, access="labels")
