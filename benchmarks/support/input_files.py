"""The files that all_commands.py works on. Each is made when first asked for, outside any timing."""

import gzip
import random
import warnings
from collections.abc import Callable
from functools import cache
from itertools import cycle, islice
from pathlib import Path
from typing import Any

import redan
from benchmarks.peers import libraries
from benchmarks.support.common import data_folder

SOURCES = {
    "apps": "defensedroid/*.csv.gz",
    "flows": "cicids2017-improved/*.csv.gz",
    "iot": "iot23/34-1.conn.log.labeled.gz",
}
# Models are fitted on this many rows, which no other file holds.
SEEN = 1_900


def made(name: str, write: Callable[[Path], Any]) -> Path:
    path = Path(name)
    if not path.exists():
        with warnings.catch_warnings(action="ignore"):
            write(path)
    return path


@cache
def _lines(source: str) -> tuple[list[bytes], list[bytes]]:
    head, rows = [], []
    for file in sorted(data_folder().glob(SOURCES[source])):
        lines = gzip.decompress(file.read_bytes()).splitlines()
        head = [line for line in lines[:8] if line.startswith(b"#")] or lines[:1]
        rows += [line for line in lines[len(head) :] if not line.startswith(b"#")]
    random.Random(0).shuffle(rows)
    return head, rows


def data(source: str, count: int | None = None) -> Path:
    """The training rows, or else `count` others. Past the end of the source, they repeat."""

    def write(path: Path) -> None:
        head, rows = _lines(source)
        chosen = islice(cycle(rows[SEEN:]), count) if count else rows[:SEEN]
        path.write_bytes(b"\n".join([*head, *chosen, b""]))

    return made(f"{source}-{count or 'seen'}.{'log' if source == 'iot' else 'csv'}", write)


@cache
def frame(source: str, count: int | None = None) -> tuple[Any, Any]:
    return libraries.read(data(source, count))


def documents(count: int | None = None) -> tuple[list[str], Any]:
    """DefenseDroid's apps, each as the numbers of its features."""
    X, y = frame("apps", count)
    return [" ".join(f"f{column}" for column in row.nonzero()[0]) for row in X.to_numpy()], y


def converted(rows: int, suffix: str) -> Path:
    """CICIDS2017's features and labels, as an ARFF file or a workbook."""

    def write(path: Path) -> None:
        X, y = frame("flows", rows)
        table = X.clip(upper=1e30).fillna(0).assign(**{"class": y})
        if suffix == "xlsx":
            table.to_excel(path, index=False)
        else:
            head = "".join(f"@attribute '{name}' numeric\n" for name in table.columns)
            path.write_text(f"@relation flows\n{head}@data\n{table.to_csv(header=False, index=False)}")

    return made(f"flows-{rows}.{suffix}", write)


def log(flows: int) -> Path:
    """A simulated office's Zeek log, with twenty scans in it."""
    from tests.support.connection_logs import zeek_tsv

    return made(f"conn-{flows}.log", lambda path: path.write_bytes(zeek_tsv(office(flows))))


def office(flows: int) -> Any:
    from redan.scan import traffic
    from redan.scan.records import in_order

    hours = flows / 1e5
    return in_order(traffic.benign_records(hours, 600, seed=1), traffic.plain_scans(20, hours, seed=1))[
        :flows
    ]


def model(name: str) -> Path:
    return made(name, WRITERS[name])


def _lightgbm(path: Path) -> None:
    X, y = frame("apps")
    libraries.save(libraries.train("lightgbm", X.to_numpy(), y), path)


def _xgboost(path: Path) -> None:
    from xgboost import XGBClassifier

    XGBClassifier().fit(*frame("apps")).save_model(path)


def _extra_trees(path: Path) -> None:
    import skops.io
    from sklearn.ensemble import ExtraTreesClassifier

    skops.io.dump(ExtraTreesClassifier(30, max_depth=8, random_state=0).fit(*frame("apps")), path)


def _histogram(path: Path) -> None:
    import skops.io
    from sklearn.ensemble import HistGradientBoostingClassifier

    skops.io.dump(HistGradientBoostingClassifier(random_state=0).fit(*frame("flows")), path)


def _quantiles(path: Path) -> None:
    import skops.io
    from sklearn.ensemble import HistGradientBoostingClassifier
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import QuantileTransformer

    pipeline = make_pipeline(QuantileTransformer(), HistGradientBoostingClassifier(random_state=0))
    skops.io.dump(pipeline.fit(*frame("flows")), path)


def _catboost(path: Path) -> None:
    from catboost import CatBoostClassifier

    CatBoostClassifier(200, verbose=False, allow_writing_files=False).fit(*frame("flows")).save_model(path)


def _network(path: Path) -> None:
    import torch
    from torch import nn

    X, y = frame("apps")
    rows, labels = torch.tensor(X.to_numpy("float32")), torch.tensor(y[:, None]).float()
    torch.manual_seed(0)
    network = nn.Sequential(nn.Linear(X.shape[1], 48), nn.ReLU(), nn.Linear(48, 1))
    optimizer = torch.optim.Adam(network.parameters(), 0.01)
    for _ in range(40):
        optimizer.zero_grad()
        nn.functional.binary_cross_entropy_with_logits(network(rows), labels).backward()
        optimizer.step()
    shapes = ({0: torch.export.Dim("rows")},)
    torch.export.save(torch.export.export(network.eval(), (rows[:4],), dynamic_shapes=shapes), path)


def _trained(source: str, kind: str) -> Callable[[Path], None]:
    from redan.data import read_table
    from redan.training.fit import fit

    return lambda path: fit(read_table(data(source)), kind).save(path)


def _scan_detector(path: Path) -> None:
    from redan.scan import training

    training.fit(training.simulate(6)).save(path)


WRITERS = {
    "lightgbm.txt": _lightgbm,
    "xgboost.json": _xgboost,
    "extra-trees.skops": _extra_trees,
    "histogram.skops": _histogram,
    "quantiles.skops": _quantiles,
    "catboost.cbm": _catboost,
    "torch.pt2": _network,
    "apps.redan": _trained("apps", "lightgbm"),
    "flows.redan": _trained("flows", "forest"),
    "iot.redan": _trained("iot", "lightgbm"),
    "scan.redan": _scan_detector,
    **{f"{source}-{kind}.redan": _trained(source, kind) for source in SOURCES for kind in ("linear", "mlp")},
}


def run(name: str, rows: int) -> Path:
    """The folder of a finished audit."""
    return made(
        f"run-{Path(name).stem}-{rows}", lambda path: redan.audit(model(name), data("apps", rows), out=path)
    )
