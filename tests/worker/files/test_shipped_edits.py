"""A container's edits of shipped files are its own, yet large files are not copied for each."""

import fcntl
import hashlib
import os
import sys
import threading
import zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from gpuyard.model.spec import Shipped
from gpuyard.worker.files import cache, staging
from tests.support.harness import until

LARGE = staging.SMALL_BYTES + 1


def test_no_element_or_attempt_sees_an_earlier_edit(yard):
    yard.write("small", "s")
    yard.write("large", "l" * LARGE)
    with zipfile.ZipFile("both.zip", "w") as zipped:
        zipped.write("small")
        zipped.write("large")
    edit = """if True:
        import os
        for name in ("small", "large", "both.zip/small", "both.zip/large"):
            print(os.path.getsize(name))
            if "GPUYARD_INDEX" in os.environ and "large" in name:
                os.chmod(name, 0o644)
            assert os.stat(name).st_mode & 0o200
            with open(name, "a") as file:
                file.write("edit")
        raise SystemExit(os.environ.get("FAIL"))
    """
    for how in ({"array": "0-1%1"}, {"retries": 1, "env": {"FAIL": "again"}}):
        files = {"files": ["small", "large"], "archives": ["both.zip"]}
        job = yard.client.run([sys.executable, "-c", edit], **files, **how)
        job.wait()
        assert job.logs().split() == ["1", str(LARGE)] * 4, job.logs("stderr")


def test_elements_that_run_at_once_share_only_what_is_large(yard):
    files = [yard.write("small", ""), yard.write("large", "l" * LARGE)]
    script = f"echo $GPUYARD_INDEX >> small; {yard.gated()[-1]}"
    job = yard.client.run(["sh", "-c", script], files=files, array="0-2")
    until(lambda: job.logs().count("up") == 3)
    folders = [Path(c.folder) for c in sorted(job.status().containers, key=lambda c: c.index)]
    assert [(folder / "small").read_text() for folder in folders] == ["0\n", "1\n", "2\n"]
    large = [(folder / "large").stat() for folder in folders]
    shared = len({each.st_ino for each in large}) == 1 and not large[0].st_mode & 0o222
    assert shared or staging.clone(bytes(files[0]), bytes(yard.folder / "reflink"))


class Offline(cache.Cache):
    """Its files come from memory, and not from a master."""

    def __init__(self, folder):
        super().__init__(folder / "cache", None, 1024)
        self.top, self.contents, self.fetching, self.go = folder, {}, [], threading.Event()
        self.go.set()
        (folder / "1").mkdir()

    def _chunks(self, file, app, cancelled):
        self.fetching.append(file)
        assert self.go.wait(60)
        yield self.contents[file.digest]

    def give(self, data, container, cancelled=None, alone=False, **facts):
        file = Shipped(b"it", hashlib.sha256(data).hexdigest(), len(data), **facts)
        self.contents[file.digest] = data
        (work := self.top / "1" / str(container)).mkdir()
        self.provide(file, work.parent, work, cancelled or threading.Event(), alone)
        return work / "it"


@pytest.fixture
def offline(tmp_path, monkeypatch):
    monkeypatch.setattr(staging, "clone", lambda *_: False)
    return Offline(tmp_path)


def test_only_so_many_files_of_an_environment_are_copied(offline, tmp_path, monkeypatch):
    monkeypatch.setattr(staging, "COPIED_FILES", 10)
    with zipfile.ZipFile(tmp_path / "env.zip", "w") as zipped:
        for name in (*(f"lib/{n}.py" for n in range(50)), "settings"):
            zipped.writestr(name, name * 9)
    env = offline.give((tmp_path / "env.zip").read_bytes(), 1, unpack=True)
    own = [path for path in env.rglob("*") if path.is_file() and path.stat().st_nlink == 1]
    assert len(own) == 10 and env / "settings" in own


@pytest.mark.parametrize("change", ["overwrite", "chmod", "lose the manifest"])
def test_a_staged_copy_that_may_have_changed_is_made_again(offline, change):
    first, second = (offline.give(bytes(LARGE), container) for container in (1, 2))
    assert first.samefile(second)
    if change == "overwrite":
        first.chmod(0o644)
        with open(first, "r+b") as file:
            file.write(b"x")
        first.chmod(0o444)
    elif change == "chmod":
        first.chmod(0o755)
    else:
        next(offline.top.glob("1/files/*.manifest")).unlink()
    third = offline.give(bytes(LARGE), 3)
    assert not third.samefile(first) and third.read_bytes() == bytes(LARGE)


def test_a_container_that_is_alone_shares_nothing_with_those_that_are_not(offline):
    driver, executor = offline.give(bytes(LARGE), 1, alone=True), offline.give(bytes(LARGE), 2)
    assert driver.stat().st_mode & 0o200 and not driver.samefile(executor)


def test_with_reflinks_nothing_is_linked(tmp_path, monkeypatch):
    def ioctl(target, request, source):
        assert request == staging.FICLONE
        os.sendfile(target.fileno(), source, 0, LARGE)

    monkeypatch.setattr(fcntl, "ioctl", ioctl)
    found = Offline(tmp_path).give(bytes(LARGE), 1).stat()
    assert (found.st_nlink, found.st_size, found.st_mode & 0o777) == (1, LARGE, 0o644)


def test_few_fetches_run_at_once_and_one_that_waits_can_be_cancelled(offline):
    offline.go.clear()
    (cancelled := threading.Event()).set()
    with ThreadPoolExecutor(20) as pool:
        given = [pool.submit(offline.give, b"%d" % n, n) for n in range(20)]
        until(lambda: len(offline.fetching) >= cache.MAX_FETCHES)
        with pytest.raises(cache.Cancelled):
            offline.give(b"last", 20, cancelled)
        assert len(offline.fetching) == cache.MAX_FETCHES
        offline.go.set()
    assert [int(each.result().read_text()) for each in given] == list(range(20))
