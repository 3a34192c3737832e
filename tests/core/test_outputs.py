"""An output replaces only Redan's earlier output of the same kind, and a failed write leaves nothing."""

import errno
import gzip
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from redan import InputError
from redan.core import container, signing
from redan.core import output_kinds as kinds
from redan.core.outputs import Output, atomic_write, check_outputs, write_output

PREDICTIONS = b"row,score,flagged\n0,0.9,1\n"
FOREIGN = "exists, and is not"


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def model_file(kind="model"):
    return container.pack(container.Contents(kind, {}, {}))


@pytest.fixture(params=["linux", "other"])
def folder(request, tmp_path, monkeypatch):
    """A folder on a system with extended attributes and linkable unnamed files, and on one without."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    if request.param == "other":
        for name in ("setxattr", "getxattr"):
            monkeypatch.delattr(os, name, raising=False)
        monkeypatch.setattr(os, "O_TMPFILE", 0, raising=False)
    (tmp_path / "work").mkdir()
    return tmp_path / "work"


SAMPLES = {
    "model": (kinds.MODEL, model_file()),
    "protected model": (kinds.MODEL, signing.seal(model_file(), None)),
    "scan detector": (kinds.SCAN_DETECTOR, model_file("scan-detector")),
    "predictions": (kinds.PREDICTIONS, PREDICTIONS),
    "table": (kinds.TABLE, b"a,label\n1,0\n"),
    "alerts": (kinds.ALERTS, b'{"source": "10.0.0.1"}\n'),
}


@pytest.mark.parametrize("earlier", SAMPLES)
def test_only_the_same_kind_replaces_an_output(folder, earlier):
    own, content = SAMPLES[earlier]
    write_output(Output(folder / "out", own), content)
    for other in {kind for kind, _ in SAMPLES.values()} - {own} | {kinds.EXPORT}:
        with pytest.raises(InputError, match=FOREIGN):
            check_outputs(Output(folder / "out", other))
    write_output(Output(folder / "out", own), content + b"\n")
    assert contents(folder) == {"out": content + b"\n"}


@pytest.mark.parametrize("name", SAMPLES)
@pytest.mark.parametrize("notes", [b"row,score,flagged,my verdict\n", b"a,label\n1,0\n", b"\x1f\x8b"])
def test_a_users_file_is_never_replaced(folder, name, notes):
    (folder / "notes").write_bytes(notes)
    (folder / "link").symlink_to("notes")
    for target in ("notes", "link"):
        with pytest.raises(InputError, match=FOREIGN):
            write_output(Output(folder / target, SAMPLES[name][0]), b"new")
    assert (folder / "notes").read_bytes() == notes


@pytest.mark.parametrize("kind", [kinds.TABLE, kinds.ALERTS])
def test_an_edit_makes_a_file_the_users(folder, kind):
    write_output(Output(folder / "out", kind), b"1\n")
    with (folder / "out").open("ab") as file:
        file.write(b"2\n")
    with pytest.raises(InputError, match=FOREIGN):
        check_outputs(Output(folder / "out", kind))


def test_an_empty_file_and_compressed_predictions_are_replaced(tmp_path):
    (tmp_path / "empty").touch()
    (tmp_path / "p.csv.gz").write_bytes(gzip.compress(PREDICTIONS))
    for name in ("empty", "p.csv.gz"):
        write_output(Output(tmp_path / name, kinds.PREDICTIONS), b"new")
    assert set(contents(tmp_path).values()) == {b"new"}


def test_a_file_that_appears_during_the_work_is_kept(tmp_path):
    with (
        pytest.raises(InputError, match=FOREIGN),
        atomic_write(Output(tmp_path / "a", kinds.TABLE)) as (file,),
    ):
        file.write(b"new")
        (tmp_path / "a").write_bytes(b"notes")
    assert contents(tmp_path) == {"a": b"notes"}


def test_held_out_rows_without_a_receipt_are_replaced_only_by_the_same_bytes(folder):
    (folder / "model").write_bytes(model_file())
    (folder / "test.csv").write_bytes(b"rows")
    held_out = Output(folder / "test.csv", kinds.held_out_table(folder / "model"))
    with pytest.raises(InputError, match=FOREIGN):
        write_output(held_out, b"other rows")
    write_output(held_out, b"rows")
    write_output(held_out, b"other rows")
    assert (folder / "test.csv").read_bytes() == b"other rows"


def test_a_users_table_beside_a_new_model_is_refused_at_once(folder):
    write_output(Output(folder / "model", kinds.MODEL), model_file())
    (folder / "test.csv").write_bytes(b"rows")
    with pytest.raises(InputError, match=FOREIGN):
        check_outputs(Output(folder / "test.csv", kinds.held_out_table(folder / "model")))


@pytest.fixture
def audit_folder(tmp_path):
    shutil.copytree(Path(__file__).parents[1] / "report/format1/full", tmp_path / "run")
    return tmp_path / "run"


def test_a_result_folder_takes_only_its_own_kind(audit_folder):
    check_outputs(*kinds.result_outputs(audit_folder, "audit"))
    for other in ("bitflip", "comparison", "scan-audit"):
        with pytest.raises(InputError, match=f"not part of an earlier {other} result"):
            check_outputs(*kinds.result_outputs(audit_folder, other))


@pytest.mark.parametrize("name", ["rows.jsonl", "report.html", "result.json"])
def test_a_users_file_in_a_result_folder_is_kept(audit_folder, name):
    (audit_folder / name).write_text('{"a": 1, "label": 0}\n')
    with pytest.raises(InputError, match=FOREIGN):
        check_outputs(*kinds.result_outputs(audit_folder, "audit"))


@pytest.mark.parametrize("failure", [KeyboardInterrupt(), OSError(errno.ENOSPC, "No space left on device")])
def test_a_failed_write_leaves_every_file_as_it_was(tmp_path, failure):
    (tmp_path / "a").write_bytes(PREDICTIONS)
    outputs = [Output(tmp_path / name, kinds.PREDICTIONS) for name in "ab"]
    with pytest.raises((KeyboardInterrupt, InputError)), atomic_write(*outputs) as files:
        files[0].write(b"new")
        raise failure
    assert contents(tmp_path) == {"a": PREDICTIONS}


def test_another_files_failure_is_not_blamed_on_the_output(tmp_path):
    with pytest.raises(FileNotFoundError), atomic_write(Output(tmp_path / "a", kinds.TABLE)):
        (tmp_path / "input").read_bytes()


KILLED = """
import os, pathlib, sys
from redan.core.output_kinds import TABLE
from redan.core.outputs import Output, atomic_write
if sys.argv[1] == "other":
    os.O_TMPFILE = 0
with atomic_write(Output(pathlib.Path("a"), TABLE)) as (file,):
    file.write(bytes(100_000))
    os.kill(os.getpid(), int(sys.argv[2]))
"""


@pytest.mark.parametrize("system", ["linux", "other"])
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_a_killed_writer_leaves_nothing(tmp_path, system, number):
    killed = subprocess.run([sys.executable, "-c", KILLED, system, str(int(number))], cwd=tmp_path)
    assert killed.returncode == -number
    assert contents(tmp_path) == {}


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux can name an unnamed file")
def test_a_new_file_is_linked_and_not_copied(tmp_path):
    with atomic_write(Output(tmp_path / "a", kinds.TABLE)) as (file,):
        inode = os.fstat(file.fileno()).st_ino
    assert (tmp_path / "a").stat().st_ino == inode


def test_a_private_file_stays_private(tmp_path):
    (tmp_path / "a").touch(0o600)
    write_output(Output(tmp_path / "a", kinds.TABLE), b"new")
    assert (tmp_path / "a").stat().st_mode & 0o777 == 0o600


@pytest.mark.parametrize(
    ("target", "cause"),
    [("link", "also uses"), ("hard", "also uses"), (".", "not a plain file"), ("a/b", "not a folder")],
)
def test_an_output_may_not_be_an_input_or_a_folder(tmp_path, target, cause):
    (tmp_path / "a").touch()
    (tmp_path / "link").symlink_to("a")
    (tmp_path / "hard").hardlink_to(tmp_path / "a")
    with pytest.raises(InputError, match=cause):
        check_outputs(Output(tmp_path / target, kinds.TABLE), inputs=[tmp_path / "a"])


def test_two_outputs_may_not_share_a_name(tmp_path):
    with pytest.raises(InputError, match="also uses"):
        check_outputs(Output(tmp_path / "a", kinds.MODEL), Output(tmp_path / "a", kinds.TABLE))


def test_the_file_behind_a_stream_is_not_replaced(tmp_path):
    with (tmp_path / "log").open("a") as log, pytest.raises(InputError, match="stream"):
        check_outputs(Output(Path(f"/dev/fd/{log.fileno()}"), kinds.TABLE))


def test_a_loop_of_links_is_bad_input(tmp_path):
    (loop := tmp_path / "loop").symlink_to("loop")
    check_outputs(Output(tmp_path / "a", kinds.TABLE), inputs=[loop])
    with pytest.raises(InputError, match="Cannot write"):
        write_output(Output(loop / "a", kinds.TABLE), b"")
