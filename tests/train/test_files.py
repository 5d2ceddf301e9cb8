"""What the command writes takes a file's place whole, or not at all."""

import os
import stat
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from gnnlayers.train._files import replacing


def write(path, text="new"):
    with replacing(Path(path), "w") as file:
        file.write(text)


def test_a_link_stays_a_link_and_a_file_keeps_its_permissions():
    Path("private").write_text("old")
    Path("private").chmod(0o600)
    Path("link").symlink_to("private")
    write("link")
    assert Path("link").is_symlink()
    assert Path("private").read_text() == "new"
    assert stat.S_IMODE(Path("private").stat().st_mode) == 0o600


def test_a_pipe_is_written_to():
    os.mkfifo("pipe")
    with ThreadPoolExecutor() as pool:
        read = pool.submit(Path("pipe").read_text)
        write("pipe")
        assert read.result() == "new"


def test_a_failure_leaves_the_old_file_and_no_draft():
    Path("out").write_text("old")
    with pytest.raises(TypeError):
        write("out", text=None)
    assert [(path.name, path.read_text()) for path in Path().iterdir()] == [("out", "old")]


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs /dev/full")
def test_a_full_disk_is_named():
    with pytest.raises(OSError, match="could not write /dev/full: No space"):
        write("/dev/full")


@pytest.mark.parametrize("damage", ["cut short", "one bit"])
def test_a_damaged_checkpoint_is_refused(command, two_rings, damage):
    command.fit("sage_edge_list", "--data.name=rings")
    whole = bytearray(command.last.read_bytes())
    if damage == "cut short":
        del whole[len(whole) // 2 :]
    else:
        whole[whole.index(b"=odd")] ^= 1
    command.last.write_bytes(whole)
    for job in "predict", "test", "fit":
        assert "is damaged" in command.error(job, "--ckpt_path", command.last)
