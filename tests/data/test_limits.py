"""Input past a limit is refused at once, in a process whose memory and CPU time are capped."""

import gzip
import json
import os
import subprocess
import sys
import zipfile

import numpy as np
import polars as pl
import pytest

READER = """
import json, resource, sys
from pathlib import Path
resource.setrlimit(resource.RLIMIT_DATA, (2**30, 2**30))
resource.setrlimit(resource.RLIMIT_CPU, (40, 40))
from redan.core.errors import InputError
from redan.data import read_table
for path in Path(sys.argv[1]).iterdir():
    try:
        read_table(path)
    except InputError as error:
        print(json.dumps([path.name, str(error)]), flush=True)
"""
REFUSALS = {
    "rows.csv.gz": "for each packed byte",
    "large.csv.gz": "once decompressed",
    "line.csv": "bytes in one line",
    "huge.csv": "68,719,476,736 bytes",
    "columns.csv": "5,000,000 columns",
    "deep.jsonl": "levels of nesting",
    "deep.json": "levels of nesting",
    "keys.jsonl": "share few of their keys",
    "index.svm": "line 2, has '1000000000000:1', an index past the limit",
    "zeros.npz": "for each packed byte",
    "claim.npz": "damaged",
    "tall.npz": "once decompressed",
    "rows.parquet": "for each packed byte",
}


def write_hostile_files(folder):
    header = gzip.compress(b"a,b,label\n")
    (folder / "rows.csv.gz").write_bytes(header + gzip.compress(b"\n" * 2**24) * 100)
    row = b"0.%s,5,1\n" % (b"1" * 4000)
    (folder / "large.csv.gz").write_bytes(header + gzip.compress(row * 1000) * 3000)
    for name, size in [("line.csv", 2**28), ("huge.csv", 2**37)]:
        (folder / name).write_bytes(b"a" * 5000)
        os.truncate(folder / name, size)
    (folder / "columns.csv").write_text("a," * 6_000_000 + "label\n")
    (folder / "deep.jsonl").write_text('{"a":' * 200_000 + "1" + "}" * 200_000)
    (folder / "deep.json").write_text("[" * 200_000 + "]" * 200_000)
    (folder / "keys.jsonl").write_text("".join(f'{{"k{at}":2}}\n' for at in range(40_000)))
    (folder / "index.svm").write_text("1 1:1\n0 1000000000000:1\n")
    np.savez_compressed(folder / "zeros.npz", X=np.zeros((2**13, 2**13), np.uint8))
    with zipfile.ZipFile(folder / "claim.npz", "w") as archive, archive.open("X.npy", "w") as member:
        np.lib.format.write_array_header_1_0(
            member, {"descr": "<f8", "fortran_order": False, "shape": (10**9, 99)}
        )
    np.savez(folder / "tall.npz", format="coo", shape=[10**12, 2], data=[1], row=[0], col=[0])
    pl.select(a=pl.repeat(1, 40_000_000, dtype=pl.UInt8)).write_parquet(
        folder / "rows.parquet", row_group_size=2**23
    )


@pytest.fixture(scope="module")
def refusals(tmp_path_factory):
    folder = tmp_path_factory.mktemp("hostile")
    write_hostile_files(folder)
    # Where an allocation fails, Rust can deadlock as it allocates to print a backtrace.
    settings = {"POLARS_MAX_THREADS": "2", "OPENBLAS_NUM_THREADS": "1", "RUST_BACKTRACE": "0"}
    run = subprocess.run(
        [sys.executable, "-c", READER, folder], capture_output=True, env=os.environ | settings, timeout=240
    )
    for path in folder.iterdir():
        path.unlink()
    assert run.returncode == 0, run.stderr.decode()[-2000:]
    return dict(map(json.loads, run.stdout.splitlines()))


@pytest.mark.skipif(sys.platform != "linux", reason="the cap on memory needs Linux")
def test_refusals(refusals):
    for name, cause in REFUSALS.items():
        assert name in refusals[name]
        assert cause in refusals[name]
