import io
import os
import tarfile
import zipfile

import pytest

from gpuyard.model.errors import GpuyardError
from gpuyard.worker.files import archives, logs
from gpuyard.worker.files.work_folder import WorkFolder


def make_tar(path, *members):
    with tarfile.open(path, "w:gz") as tar:
        for name, kind, content in members:
            info = tarfile.TarInfo(name)
            info.type, info.mode = kind, 0o4755
            if kind == tarfile.REGTYPE:
                info.size = len(content)
                tar.addfile(info, io.BytesIO(content))
            else:
                info.linkname = content
                tar.addfile(info)
    return path


FILE, SYMLINK, HARDLINK = tarfile.REGTYPE, tarfile.SYMTYPE, tarfile.LNKTYPE


def test_a_packed_environment_keeps_its_links_and_run_bits(tmp_path):
    members = [
        ("./bin/python", SYMLINK, "/usr/bin/python3"),
        ("./bin/tool", FILE, b"#!"),
        ("./bin/same", HARDLINK, "./bin/tool"),
    ]
    archives.unpack(make_tar(tmp_path / "a", *members), tmp_path / "out", 1)
    assert os.readlink(tmp_path / "out/bin/python") == "/usr/bin/python3"
    assert (tmp_path / "out/bin/same").stat().st_mode & 0o7777 == 0o755


@pytest.mark.parametrize(
    "members",
    [
        [("../victim", FILE, b"x")],
        [("VICTIM", FILE, b"x")],
        [("up", SYMLINK, ".."), ("up/victim", FILE, b"x")],
        [("up", SYMLINK, ".."), ("up/new", SYMLINK, "anything")],
        [("alias", SYMLINK, "VICTIM"), ("alias", FILE, b"x")],
        [("alias", HARDLINK, "VICTIM"), ("alias", FILE, b"x")],
        [("alias", HARDLINK, "../victim"), ("alias", FILE, b"x")],
        [("disk", tarfile.BLKTYPE, "")],
        [("bomb", FILE, bytes(2 << 20))],
    ],
    ids=lambda members: members[0][0],
)
def test_a_tar_cannot_write_outside_its_folder(tmp_path, members):
    victim = tmp_path / "victim"
    victim.write_text("intact")
    members = [[str(victim) if part == "VICTIM" else part for part in each] for each in members]
    with pytest.raises(GpuyardError):
        archives.unpack(make_tar(tmp_path / "a", *members), tmp_path / "out", 1)
    assert victim.read_text() == "intact"
    assert sorted(os.listdir(tmp_path)) == ["a", "out", "victim"]


@pytest.mark.parametrize("name", ["../victim", "..\\victim", "/victim"])
def test_nor_can_a_zip(tmp_path, name):
    with zipfile.ZipFile(tmp_path / "a", "w") as zipped:
        zipped.writestr(name, "x")
    with pytest.raises(GpuyardError, match="outside"):
        archives.unpack(tmp_path / "a", tmp_path / "out", 1)


def test_an_archive_that_is_cut_short_says_so(tmp_path):
    path = make_tar(tmp_path / "a", ("big", FILE, os.urandom(100_000)))
    path.write_bytes(path.read_bytes()[:50_000])
    with pytest.raises(GpuyardError, match="not a whole zip or tar"):
        archives.unpack(path, tmp_path / "out", 1)


def read_all(folder):
    text, offset, done = b"", 0, False
    while not done:
        data, offset, done = logs.read(str(folder), "stdout", offset, 64)
        text += data
    return text


@pytest.mark.parametrize("lines", [0, 1, 70, 5000])
def test_a_log_keeps_its_start_and_its_end_within_the_limit(tmp_path, lines):
    writer = logs.LogWriter(str(tmp_path), "stdout", limit_bytes=800)
    written = [b"line %04d\n" % n for n in range(lines)]
    for line in written:
        writer.write(line)
    writer.close()
    assert sum(path.stat().st_size for path in tmp_path.iterdir()) <= 800
    if lines <= 70:
        assert read_all(tmp_path) == b"".join(written)
    else:
        marker = b"\n[gpuyard: 49200 bytes dropped here: log limit or full disk]\n"
        assert read_all(tmp_path) == b"".join([*written[:10], marker, *written[-70:]])


def test_a_folders_age_counts_from_its_end_and_a_half_made_one_is_set_aside(tmp_path):
    folder = WorkFolder(tmp_path, "w", "cluster")
    (work := folder.container("1-1") / "work").mkdir(parents=True)
    folder.set_aside(work)
    os.utime(work.parent, (0, 0))
    folder.forget("1-1")
    assert not work.exists() and work.parent.stat().st_mtime > 0
