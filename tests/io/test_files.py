import errno
import os
import stat
import subprocess
import sys

import pytest

from nbt import NbtError
from nbt.io.files import lock_output, open_json, read_ids, read_text, write_atomically


@pytest.fixture
def output_path(tmp_path):
    path = tmp_path / "results.txt"
    path.write_text("old")
    return path


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32", "cp1252"])
@pytest.mark.parametrize("text", ["", "é", "café", "It\u2019s 5 €", "coding: utf-8 naïve"])
def test_read_text_decodes_short_files(tmp_path, text, encoding):
    (tmp_path / "x.txt").write_bytes(f"{text}\r\n".encode(encoding))
    assert read_text(tmp_path / "x.txt") == f"{text}\n"


@pytest.mark.parametrize(("text", "encoding"), [("Кошка спит на диване", "cp1251"), ("猫が寝ている", "shift_jis")])
def test_read_text_rejects_other_code_pages(tmp_path, text, encoding):
    (tmp_path / "x.txt").write_bytes(text.encode(encoding))
    with pytest.raises(NbtError, match="save it as UTF-8"):
        read_text(tmp_path / "x.txt")


def test_read_text_rejects_3_gb_file(output_path):
    os.truncate(output_path, 3_000_000_000)  # sparse
    with pytest.raises(NbtError, match=r"limit of 2\.5 GB"):
        read_text(output_path)
    output_path.unlink()


def test_open_json_rejects_deep_nesting(output_path):
    output_path.write_text("[" * 200_000 + "]" * 200_000)
    with pytest.raises(NbtError, match="nested too deeply"), open_json(output_path, "a list"):
        pass


@pytest.mark.parametrize(
    ("text", "encoding", "expected"),
    [
        ("IMG 0001.jpg\nmy dog.jpg\n", "utf-8", {"IMG 0001.jpg", "my dog.jpg"}),
        ("café.jpg\r\n42\r\n", "utf-16", {"café.jpg", "42"}),
        ('1 2, 3;4\n\na.jpg, b.jpg\n"dog, wet.jpg"', "utf-8", {*"1234", "a.jpg", "b.jpg", "dog, wet.jpg"}),
    ],
)
def test_read_ids_keeps_spaces_in_names(tmp_path, text, encoding, expected):
    (tmp_path / "ids.txt").write_bytes(text.encode(encoding))
    assert read_ids(tmp_path / "ids.txt") == expected


def test_write_atomically_syncs_file_before_rename_and_directory_after(output_path, monkeypatch):
    events = []

    def record_sync(descriptor):
        events.append((stat.S_ISDIR(os.fstat(descriptor).st_mode), output_path.read_text()))

    monkeypatch.setattr(os, "fsync", record_sync)
    with write_atomically(output_path) as temporary_path:
        temporary_path.write_text("new")
    assert events == [(False, "old"), (True, "new")]


def test_write_atomically_keeps_old_file_if_sync_fails(output_path, monkeypatch):
    def raise_disk_full(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "fsync", raise_disk_full)
    with pytest.raises(OSError, match="No space"), write_atomically(output_path) as temporary_path:
        temporary_path.write_text("new")
    assert {path.name: path.read_text() for path in output_path.parent.iterdir()} == {"results.txt": "old"}


def test_write_atomically_keeps_symlink_and_permissions(output_path):
    link = output_path.with_name("latest.txt")
    link.symlink_to(output_path)
    output_path.chmod(0o640)
    with write_atomically(link) as temporary_path:
        temporary_path.write_text("new")
    assert link.is_symlink()
    assert (output_path.read_text(), stat.S_IMODE(output_path.stat().st_mode)) == ("new", 0o640)


def test_write_atomically_does_not_replace_pipe(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with lock_output(tmp_path / "pipe"), write_atomically(tmp_path / "pipe") as path:
        assert path == tmp_path / "pipe"
    assert path.is_fifo()


def test_lock_output_rejects_second_writer_without_flock(output_path, monkeypatch):
    def raise_no_locks(*arguments):
        raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr("fcntl.flock", raise_no_locks)
    link = output_path.with_name("latest.txt")
    link.symlink_to(output_path)
    with lock_output(output_path), pytest.raises(NbtError, match="another process is writing"), lock_output(link):
        pass
    assert set(output_path.parent.iterdir()) == {output_path, link}


def test_lock_output_recovers_from_killed_writer(output_path):
    script = """
import os, pathlib, sys
from nbt.io.files import lock_output, write_atomically
path = pathlib.Path(sys.argv[1])
with lock_output(path), write_atomically(path) as temporary_path:
    temporary_path.write_text("partial")
    os._exit(0)
"""
    subprocess.run([sys.executable, "-c", script, output_path], check=True)
    assert len(list(output_path.parent.iterdir())) == 3
    with lock_output(output_path):
        assert output_path.read_text() == "old"
    assert list(output_path.parent.iterdir()) == [output_path]
