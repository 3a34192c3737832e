"""The jobs of all_commands.py. Given a size, each prepares its inputs and yields what is to be timed."""

import json
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np

import redan
from benchmarks.peers import libraries
from benchmarks.peers.attacks import TreeMilp, fmn_edits
from benchmarks.support import input_files
from benchmarks.support.common import PEER_SCRIPTS
from benchmarks.support.input_files import data, frame, model
from benchmarks.support.servers import SERVE, running
from redan.core.threads import thread_count
from redan.data import read_table, table_from

CORES = thread_count(None)
PLAIN = [sys.executable, PEER_SCRIPTS / "libraries.py"]
# A function, or the words of a process.
Work = Callable[[], Any] | list[Any]


@dataclass(frozen=True)
class Way:
    """One way through a job. A peer that does only part of it has its time multiplied by `scale`."""

    through: str
    work: Work
    peer_name: str = ""
    peer: Work | None = None
    scale: float = 1


def command(*words: Any, peer: list[Any] | None = None) -> Way:
    return Way("command", [Path(sys.executable).with_name("redan"), *words], "its library, pandas", peer)


python = partial(Way, "Python")


def train(source: str, kind: str, rows: int) -> Iterator[Way]:
    from redan.training import fit

    path, (X, y) = data(source, rows), frame(source, rows)
    yield command(
        "train", path, "--model", kind, "--out", "out.redan", peer=[*PLAIN, "train", kind, path, "out"]
    )
    peer = partial(libraries.train, kind, X.to_numpy(), y)
    yield python(lambda: fit.train(table_from(X, y), kind, jobs=CORES), "its library", peer)


def predict(source: str, name: str, rows: int) -> Iterator[Way]:
    files = model(name), data(source, rows)
    yield command("predict", *files, "--out", "out.csv", peer=[*PLAIN, "predict", *files, "out.csv"])


def predict_converted(suffix: str, rows: int) -> Iterator[Way]:
    files = model("histogram.skops"), input_files.converted(rows, suffix)
    yield command("predict", *files, "--out", "out.csv", peer=[*PLAIN, "predict", *files, "out.csv"])


def predict_own(source: str, kind: str, rows: int) -> Iterator[Way]:
    """A model of `redan train`, beside its library's, fitted on the same rows."""
    path, X, (seen, y) = model(f"{source}.redan"), frame(source, rows)[0], frame(source)
    ours, theirs = redan.load(path), libraries.train(kind, seen.to_numpy(), y)
    yield command("predict", path, data(source, rows), "--out", "out.csv")
    yield python(lambda: ours.predict_proba(X), "its library", lambda: theirs.predict_proba(X.to_numpy()))


def rules(rows: int) -> Iterator[Way]:
    from redan.rules.draft import draft

    path = data("flows", rows)
    yield command("rules", path)
    yield python(lambda: draft(read_table(path), None))


def audit(source: str, name: str, rows: int, **options: Any) -> Iterator[Way]:
    """The command writes its report. Python takes the same files, and writes nothing."""
    files = model(name), data(source, rows)
    yield command(
        "audit", *files, *(f"--{key}={value}" for key, value in options.items()), "--out", "out-run"
    )
    peer = PEERS[name](files[0], *frame(source, rows)) if name in PEERS else ()
    yield python(lambda: redan.audit(*files, **options), *peer)


def audit_tokens(rows: int) -> Iterator[Way]:
    from sklearn.feature_extraction.text import TfidfVectorizer
    from sklearn.linear_model import LogisticRegression
    from sklearn.pipeline import make_pipeline

    pipeline = make_pipeline(TfidfVectorizer(), LogisticRegression()).fit(*input_files.documents())
    yield python(partial(redan.audit, pipeline, *input_files.documents(rows)))


def gate(rows: int) -> Iterator[Way]:
    return audit("apps", "lightgbm.txt", rows, threshold=0.5, baseline=input_files.run("lightgbm.txt", rows))


def _milp(path: Path, X: Any, y: Any) -> tuple[Any, ...]:
    import skops.io

    trees = skops.io.load(path, trusted=skops.io.get_untrusted_types(file=path))
    flagged = np.unique(X.to_numpy(float)[(y == 1) & (trees.predict(X) == 1)], axis=0)
    milp, fixed = TreeMilp(trees, X.shape[1]), np.zeros(X.shape[1], bool)
    sample = np.random.default_rng(0).permutation(flagged)[:5]
    return "MILP, from 5 rows", lambda: [milp(row, fixed, 5) for row in sample], len(flagged) / len(sample)


def _fmn(path: Path, X: Any, y: Any) -> tuple[Any, ...]:
    import torch

    if find_spec("secmlt") is None:
        return ()
    network = torch.export.load(path).module()
    arrays = [parameter.detach().numpy() for parameter in network.parameters()]
    twin = SimpleNamespace(
        coefs_=[weights.T for weights in arrays[::2]],
        intercepts_=arrays[1::2],
        predict=lambda rows: network(torch.tensor(rows).float()).detach().numpy()[:, 0] > 0,
    )
    rows = X.to_numpy(float)[y == 1]
    flagged = np.unique(rows[twin.predict(rows)], axis=0)
    sample = np.random.default_rng(0).permutation(flagged)[:16]
    fixed = np.zeros(X.shape[1], bool)
    return "FMN-L0, from 16 rows", lambda: fmn_edits(twin, sample, fixed), len(flagged) / len(sample)


PEERS = {"extra-trees.skops": _milp, "torch.pt2": _fmn}


def harden(source: str, rows: int) -> Iterator[Way]:
    """Without the second fit on all rows, and at a false-positive rate that the smaller size can show."""
    path = data(source, rows)
    yield command("harden", path, "--fpr", 0.05, "--test-out", "out.csv", "--out", "out.redan")
    yield python(lambda: redan.harden(path, fpr=0.05, refit=False))


def report(rows: int) -> Iterator[Way]:
    folder = input_files.run("lightgbm.txt", rows)
    yield command("report", folder)
    yield python(lambda: redan.Result.load(folder).save("out-run"))


def compare(rows: int) -> Iterator[Way]:
    folders = [input_files.run(name, rows) for name in ("lightgbm.txt", "extra-trees.skops")]
    yield command("compare", *folders, "--out", "out-comparison")
    yield python(lambda: redan.compare(*folders).save("out-comparison"))


def bitflip(rows: int) -> Iterator[Way]:
    files = model("lightgbm.txt"), data("apps", rows)
    yield command("bitflip", *files, "--out", "out-flips")
    yield python(lambda: redan.bitflip(*files))


def protect(rows: int) -> Iterator[Way]:
    from redan.faults.protect import protect

    path, table = model("catboost.cbm"), data("flows", rows)
    yield command("protect", path, table, "--out", "out.redan")
    yield python(lambda: protect(path, read_table(table)))


def scan_train(flows: int) -> Iterator[Way]:
    from redan.scan import training

    log = input_files.log(flows)
    yield command("scan", "train", log, "--out", "out.redan")
    yield python(lambda: training.fit(training.from_logs(log), jobs=CORES))


def scan_audit(ports: int) -> Iterator[Way]:
    """The planners alone, from one source: scanners.py times the learning ones."""
    from redan.scan.evaluation.audit import ScanSettings, audit

    path = model("scan.redan")
    yield command(
        "scan", "audit", path, "--ports", ports, "--sources", 1, "--episodes", 0, "--out", "out-scan"
    )
    yield python(lambda: audit(redan.load(path), ScanSettings(ports, [1], episodes=0)))


def watch(flows: int) -> Iterator[Way]:
    from benchmarks.watch import per_flow_loop
    from redan.scan import training
    from redan.scan.watch import Watcher

    path, log = model("scan.redan"), input_files.log(flows)
    yield command("watch", path, log)
    loop = per_flow_loop(training.simulate(2), len(redan.load(path).classifier.form.roots))
    sample = input_files.office(flows)[:100]
    peer = "pandas loop, from 100 flows", lambda: loop(sample), flows / len(sample)
    yield python(lambda: list(Watcher(path).read(log)), *peer)


def watch_model(rows: int) -> Iterator[Way]:
    files = model("iot.redan"), data("iot", rows)
    yield command("watch", *files)
    yield python(lambda: redan.watch(*files))


def watch_digest(flows: int) -> Iterator[Way]:
    """With the manual's settings: home networks, a digest and Elastic Common Schema."""
    files = model("scan.redan"), input_files.log(flows)
    settings = Path(__file__).parents[2] / "docs/examples/watch.toml"
    yield command("watch", *files, "--settings", settings)
    yield python(lambda: redan.watch(*files, settings=settings))


@contextmanager
def _served() -> Iterator[Any]:
    with running([*SERVE, model("xgboost.json"), "--rate", 0], Path("serve.log"), quiet=True) as (_, client):
        yield client


def serve(batch: int, rows: int) -> Iterator[Way]:
    """One client, and one request at a time. The guard is on, and the peers have none."""
    import xgboost

    X, path = frame("apps", rows)[0], model("xgboost.json")
    names, cells = X.columns.to_numpy(), X.to_numpy()
    batches = [cells[start : start + batch] for start in range(0, rows, batch)]
    bodies = [json.dumps({"rows": [dict.fromkeys(names[row > 0], 1) for row in part]}) for part in batches]
    library = xgboost.XGBClassifier()
    library.load_model(path)

    def guarded() -> None:
        guard = redan.guard(library, zeros="value")
        for part in batches:
            guard.predict(part, "client")

    def post(client: Any, route: str, bodies: list[str] = bodies) -> None:
        for body in bodies:
            client.post(route, content=body, headers={"content-type": "application/json"}).raise_for_status()

    yield python(guarded, "its library", lambda: [library.predict(part) for part in batches])
    with (
        _served() as ours,
        running([sys.executable, PEER_SCRIPTS / "fastapi_server.py", path], Path("plain.log")) as (_, theirs),
    ):
        works = partial(post, ours, "/v1/predict"), partial(post, theirs, "/async")
        for work in works:
            work(['{"rows": [{}]}'])
        yield Way("HTTP", works[0], "plain FastAPI", works[1])


def audit_url(rows: int) -> Iterator[Way]:
    """Each way has a new service, since the guard remembers. The rate is set so that it never binds."""
    path = data("apps", rows)
    with _served() as client:
        yield command("audit", client.base_url, path, "--rate", 1e6, "--out", "out-run")
    with _served() as client:
        yield Way("HTTP", lambda: redan.audit(str(client.base_url), path, rate=1e6))


# Each job's smaller size, its unit, and its ways.
JOBS: dict[str, tuple[int, str, Callable[[int], Iterator[Way]]]] = {
    "train LightGBM, DefenseDroid": (500, "rows", partial(train, "apps", "lightgbm")),
    "train a forest, CICIDS2017": (800, "rows", partial(train, "flows", "forest")),
    "predict LightGBM, DefenseDroid": (1_000, "rows", partial(predict, "apps", "lightgbm.txt")),
    "predict CatBoost, CICIDS2017": (20_000, "rows", partial(predict, "flows", "catboost.cbm")),
    "predict Redan's LightGBM, DefenseDroid": (1_000, "rows", partial(predict_own, "apps", "lightgbm")),
    "predict Redan's forest, CICIDS2017": (20_000, "rows", partial(predict_own, "flows", "forest")),
    "predict from ARFF": (5_000, "rows", partial(predict_converted, "arff")),
    "predict from Excel": (1_000, "rows", partial(predict_converted, "xlsx")),
    "rules, CICIDS2017": (20_000, "rows", rules),
    "audit LightGBM, DefenseDroid": (1_000, "rows", partial(audit, "apps", "lightgbm.txt")),
    "audit ExtraTrees, DefenseDroid": (100, "rows", partial(audit, "apps", "extra-trees.skops")),
    "audit a torch network, DefenseDroid": (100, "rows", partial(audit, "apps", "torch.pt2")),
    "audit CatBoost, CICIDS2017": (100, "rows", partial(audit, "flows", "catboost.cbm")),
    "audit HistGradientBoosting, CICIDS2017": (100, "rows", partial(audit, "flows", "histogram.skops")),
    "audit quantiles before trees, CICIDS2017": (100, "rows", partial(audit, "flows", "quantiles.skops")),
    "audit TF-IDF, DefenseDroid": (300, "rows", audit_tokens),
    "gate LightGBM, DefenseDroid": (1_000, "rows", gate),
    "audit Redan's LightGBM, IoT-23": (2_000, "rows", partial(audit, "iot", "iot.redan")),
    "audit by labels, DefenseDroid": (100, "rows", partial(audit, "apps", "apps.redan", access="labels")),
    "harden, DefenseDroid": (300, "rows", partial(harden, "apps")),
    "harden, CICIDS2017": (300, "rows", partial(harden, "flows")),
    "report": (1_000, "rows", report),
    "compare": (1_000, "rows", compare),
    "bitflip LightGBM, DefenseDroid": (200, "rows", bitflip),
    "protect CatBoost, CICIDS2017": (800, "rows", protect),
    "scan train, simulated": (10_000, "flows", scan_train),
    "scan audit, simulated": (100, "ports", scan_audit),
    "watch, simulated": (30_000, "flows", watch),
    "watch with a digest, simulated": (30_000, "flows", watch_digest),
    "watch a flow model, IoT-23": (30_000, "flows", watch_model),
    "serve XGBoost, a row a request": (100, "rows", partial(serve, 1)),
    "serve XGBoost, 100 rows a request": (1_000, "rows", partial(serve, 100)),
    "audit a URL, DefenseDroid": (20, "rows", audit_url),
}
