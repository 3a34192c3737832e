"""Make this folder's files with release 0.2.0. All the data is synthetic.

With that release checked out in RELEASE:

    PYTHONPATH=RELEASE/src:RELEASE/tests python tests/pinned/generate.py inputs expected stored

`inputs` holds what the commands of runs.json read, `expected` what they print and write, and `stored` the
results that take too long to repeat. The scan lab needs what docs/scan-lab.md lists.
"""

import contextlib
import gzip
import io
import json
import shutil
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import polars as pl
import pytest
from support.adv_bot_flows import binetflow, flows
from support.connection_logs import zeek_tsv
from support.hardening_tables import small_fits
from support.scan_detectors import corpus, little_work, slow_scan

from redan.cli import main
from redan.training import synthetic

HERE = Path(__file__).resolve().parent
FLOW_RULES = """default = "none"

[[features]]
names = ["Dur", "Pkts"]
allow = "increase"
price = 0.5

[[features]]
names = ["Out", "In"]
allow = "increase"
price = 0.01

[derived]
Total = "Out + In"
"""


def redan(line):
    sys.argv = ["redan", *line.split()]
    with contextlib.redirect_stdout(io.StringIO()) as said, pytest.raises(SystemExit) as stop:
        main()
    assert stop.value.code == 0, line
    return said.getvalue()


def keep(source, target):
    """Copy a run's files. A page is kept compressed, and only one audit's. The demo's tables are large."""
    target.mkdir(parents=True, exist_ok=True)
    for path in source.glob("*"):
        if target.name == "demo" and path.name not in ("result.json", "terminal.txt"):
            continue
        if path.suffix != ".html":
            shutil.copy(path, target)
        elif target.name == "audit-linear":
            (target / "report.html.gz").write_bytes(gzip.compress(path.read_bytes(), mtime=0))


def inputs(patch):
    little_work(patch)
    apps = synthetic.synthetic_apps(400)
    apps.select(*apps.columns[:-2:5], "label").write_csv("apps.csv")
    Path("rules.toml").write_text('default = "increase"\n')
    Path("flows.toml").write_text(FLOW_RULES)
    flows(300).drop("Rate").with_columns(Total=pl.col("Out") + pl.col("In")).write_csv("flows.csv")
    for kind in ("linear", "forest", "mlp"):
        small_model(kind, "apps.csv", f"{kind}.redan", "test.csv", patch)
    small_model("forest", "flows.csv", "flows.redan", "flows-test.csv", patch)
    redan("scan train --out scan.redan")
    benign = corpus().records[corpus().records["label"] == 0][:150]
    records = np.concatenate([benign, slow_scan(count=40, delay=0.5, start=benign["ts"][0])])
    Path("conn.log").write_bytes(zeek_tsv(np.sort(records, order="ts")))
    for name, model in (("first", "linear"), ("second", "forest")):
        redan(f"audit {model}.redan test.csv --rules rules.toml --budget 2 --limit 12 --out {name}")
        Path(name, "report.html").unlink()
    shutil.copytree(".", HERE / "inputs", dirs_exist_ok=True)


def small_model(kind, data, out, test, patch):
    from redan.training import fit

    settings = {"forest": {"n_estimators": 8, "max_depth": 5}, "mlp": {"hidden_layer_sizes": [12, 6]}}
    whole = fit.fit
    with patch.context() as inner:
        inner.setattr(fit, "fit", lambda table, kind, **more: whole(table, kind, settings.get(kind), **more))
        redan(f"train {data} --model {kind} --test-out {test} --out {out}")


def expected(patch):
    shutil.copytree(HERE / "inputs", ".", dirs_exist_ok=True)
    for name, line in json.loads((HERE / "runs.json").read_text()).items():
        Path("out").mkdir()
        Path("out/terminal.txt").write_text(redan(line), encoding="utf-8")
        keep(Path("out"), HERE / "expected" / name)
        shutil.rmtree("out")


def stored(patch):
    from redan.defenses.methods import methods
    from redan.defenses.pools import networks, recipes
    from redan.scan import attackers, learning, training
    from redan.studies import bit_level
    from redan.studies.mtd import arena, ranking
    from redan.studies.port_scan import experiments

    shutil.copytree(HERE / "inputs", ".", dirs_exist_ok=True)
    small_fits(patch)
    little_work(patch)
    patch.setattr(attackers, "has_agents", lambda: False)
    binetflow(Path("data/1/a.binetflow"), 42, 0)
    binetflow(Path("data/3/b.binetflow"), 44, 1)
    synthetic.synthetic_apps(1500).write_csv("data/synthetic-drebin215.csv")
    brief = {"hmm": {"iterations": 2, "states": 3}, "lstm": {"updates": 3, "hidden": 2}}
    quick = replace(
        bit_level.QUICK, rows=300, flips=2, mlp_flips=2, settings=bit_level.QUICK.settings | brief
    )
    patch.setattr(bit_level, "QUICK", quick)
    patch.setattr(experiments, "QUICK", experiments.Size(1, 2, 2, 20, 1))
    patch.setattr(learning, "LAST", 2)
    patch.setattr(training, "simulate", lambda *_, **__: corpus())
    patch.setattr(arena, "EVALUATED", ("stratdef-variety-uniform", "veto"))
    patch.setattr(ranking, "RECIPES", {"veto": recipes.RECIPES["veto"]})
    patch.setattr(ranking, "methods", lambda: {"pieces": methods()["pieces"]})
    patch.setattr(networks, "STEPS", 60)
    harden = "harden apps.csv --rules rules.toml --budget 1 --fpr 0.1 --method xgboost --out m.redan"
    few_probes = "--ports 20 --sources 1 --episodes 0"
    lines = {
        "export-json": f"{harden} --export out/model.json",
        "export-ubj": f"{harden} --export out/model.ubj",
        "scan-hardening": f"scan harden --rounds 1 {few_probes} --out s.redan --report out",
        "scan-lab": "scan lab scan.redan --timing 5 --episodes 1 --out out",
        **{
            paper: f"reproduce {paper} --data data --quick --out out"
            for paper in ("adv-bot", "bit-level", "mtd")
        },
        "port-scan": "reproduce port-scan --quick --out out",
    }
    for name, line in lines.items():
        if not (HERE / "stored" / name).exists():
            redan(line)
            keep(Path("out"), HERE / "stored" / name)
            shutil.rmtree("out")


if __name__ == "__main__":
    for step in sys.argv[1:]:
        with (
            tempfile.TemporaryDirectory() as folder,
            contextlib.chdir(folder),
            pytest.MonkeyPatch.context() as patch,
        ):
            {"inputs": inputs, "expected": expected, "stored": stored}[step](patch)
