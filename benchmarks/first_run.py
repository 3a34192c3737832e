"""What compiling adds to the first audit of each form: python -m benchmarks first-run [WORD...] [--keep DIR]

Each is a whole `redan audit` command on a few hundred rows, run with an empty cache and then again.
"""

import argparse
import compileall
import os
import tempfile
from contextlib import chdir
from pathlib import Path

import redan
from benchmarks.all_commands import took
from benchmarks.support.command_jobs import command
from benchmarks.support.common import data_folder, print_row
from benchmarks.support.input_files import data, model

# Each audit's model, the source of its rows, and their number.
AUDITS = {
    "0/1 linear": ("apps-linear.redan", "apps", 100),
    "0/1 LightGBM": ("lightgbm.txt", "apps", 1_000),
    "0/1 network": ("apps-mlp.redan", "apps", 100),
    "Zeek linear": ("iot-linear.redan", "iot", 200),
    "Zeek LightGBM": ("iot.redan", "iot", 2_000),
    "Zeek network": ("iot-mlp.redan", "iot", 200),
    "CICIDS2017 CatBoost": ("catboost.cbm", "flows", 100),
    "CICIDS2017 network": ("flows-mlp.redan", "flows", 100),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("words", nargs="*", help="run only the audits whose name holds one of these")
    parser.add_argument("--keep", type=Path, metavar="DIR", help="keep the inputs here, for the next run")
    given = parser.parse_args()
    os.environ["REDAN_DATA"] = str(data_folder().resolve())
    # pip does this for a wheel, but not for a checkout.
    compileall.compile_dir(Path(redan.__file__).parent, quiet=1)
    if given.keep:
        given.keep.mkdir(parents=True, exist_ok=True)
    print_row(["audit", "first, s (CPU)", "second", "first over second"], header=True)
    with tempfile.TemporaryDirectory() as scratch, chdir(given.keep or scratch):
        for name, (file, source, rows) in AUDITS.items():
            if not any(word.lower() in name.lower() for word in given.words or [""]):
                continue
            work = command("audit", model(file), data(source, rows), "--out", "out-run").work
            with tempfile.TemporaryDirectory() as cache:
                first, second = (took(work, NUMBA_CACHE_DIR=cache) for _ in range(2))
            times = [f"{run.wall:.1f} ({run.cpu:.1f})" for run in (first, second)]
            print_row([name, *times, f"{first.wall / second.wall:.1f} ({first.cpu / second.cpu:.1f})"])
