import errno
from pathlib import Path

import pytest

from redan import InputError
from redan.core.atomic import check_outputs, replacing


@pytest.mark.parametrize("failure", [KeyboardInterrupt(), OSError(errno.ENOSPC, "No space left on device")])
def test_a_failed_write_leaves_every_file_as_it_was(tmp_path, failure):
    (tmp_path / "a").write_text("old")
    with pytest.raises((KeyboardInterrupt, InputError)), replacing(tmp_path / "a", tmp_path / "b") as scratch:
        scratch[0].write_text("new")
        raise failure
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"a": "old"}


def test_a_private_file_stays_private(tmp_path):
    (tmp_path / "a").touch(0o600)
    with replacing(tmp_path / "a") as (scratch,):
        scratch.write_text("new")
    assert (tmp_path / "a").read_text() == "new" and (tmp_path / "a").stat().st_mode & 0o777 == 0o600


def test_an_output_may_not_be_an_input_or_a_folder(tmp_path):
    (tmp_path / "a").touch()
    (tmp_path / "link").symlink_to(tmp_path / "a")
    for target, cause in (("link", "also uses"), (".", "not a plain file"), ("a/b", "not a folder")):
        with pytest.raises(InputError, match=cause):
            check_outputs(tmp_path / target, inputs=(tmp_path / "a",))


def test_the_file_behind_a_stream_is_not_replaced(tmp_path):
    with (tmp_path / "log").open("a") as log, pytest.raises(InputError, match="stream"):
        check_outputs(Path(f"/dev/fd/{log.fileno()}"))


def test_a_loop_of_links_is_bad_input(tmp_path):
    (loop := tmp_path / "loop").symlink_to("loop")
    check_outputs(tmp_path / "a", inputs=(loop,))
    with pytest.raises(InputError, match="Cannot write"), replacing(loop / "a"):
        pass
