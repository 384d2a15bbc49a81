"""Writing an output whose index cannot be trusted, and resuming one."""

import hashlib
import itertools
from contextlib import closing

import pytest

from gpuyard.driver.outputs.download import Tally, write
from gpuyard.driver.outputs.target import Target
from gpuyard.model.errors import GpuyardError
from gpuyard.model.outputs import Item, PartId, Piece, merge
from gpuyard.wire.messages.outputs import Busy
from gpuyard.wire.messages.replies import FileData

PART = PartId(1, -1, 0)


class Master:
    """Stands in for a session. It is busy at first, and answers the newest request first."""

    def __init__(self):
        self.blocks, self.asked, self.served, self.refs = {}, [], [], itertools.count(1)

    def file(self, path, *chunks):
        hashes = [hashlib.sha256(chunk).digest() for chunk in chunks]
        self.blocks |= dict(zip(hashes, chunks, strict=True))
        pieces = tuple(Piece(block, 0, len(self.blocks[block])) for block in hashes)
        return Item(path, "file", 1, 0o4755, 5000, pieces)

    def post(self, request):
        self.asked.append((next(self.refs), request.block))
        return self.asked[-1][0]

    def take(self):
        ref, block = self.asked.pop()
        if ref == 1:
            return ref, Busy()
        self.served.append(self.blocks[block])
        return ref, FileData(self.blocks[block])

    def abandon(self):
        self.asked.clear()

    def send_to(self, folder, *items):
        folder.mkdir(exist_ok=True)
        with closing(Target(str(folder))) as target:
            write(self, {item.path: (PART, item) for item in items}, target, b"", tally := Tally())
        return tally


def test_no_name_and_no_link_leads_outside_the_target(tmp_path):
    (outside := tmp_path / "outside").mkdir()
    (outside / "victim").write_text("mine")
    master, to, there = Master(), tmp_path / "to", bytes(outside)
    partial = b".gpuyard-%s.part" % hashlib.sha256(b"f").hexdigest()[:16].encode()
    links = {b"d": there, b"f": there + b"/victim", partial: there + b"/victim"}
    master.send_to(to, *(Item(name, "link", 1, target=target) for name, target in links.items()))
    names = [b"../outside/a", there + b"/b", b"x/../../outside/c", b"", b"n\0", b"y" * 300]
    files = [master.file(name, b"evil", name) for name in [*names, b"d/victim", b"f"]]
    tally = master.send_to(to, *files)
    assert (tally.files, len(tally.problems)) == (2, len(names))
    assert [(path.name, path.read_text()) for path in outside.iterdir()] == [("victim", "mine")]
    assert (to / "f").read_bytes() == b"evilf" and not (to / "f").stat().st_mode & 0o7000


def test_an_interrupted_file_resumes_after_its_last_good_block(tmp_path):
    master = Master()
    item = master.file(b"model", b"one", b"two", b"three")
    master.blocks[item.pieces[2].block] = b"wrong"
    with pytest.raises(GpuyardError, match="damaged"):
        master.send_to(tmp_path, item)
    assert not (tmp_path / "model").exists()
    master.blocks[item.pieces[2].block], master.served = b"three", []
    master.send_to(tmp_path, item)
    assert master.served == [b"three"]
    assert {path.name: path.read_bytes() for path in tmp_path.iterdir()} == {
        "model": b"onetwothree"
    }


def test_a_file_of_one_rank_hides_a_folder_of_the_same_name_from_a_later_rank():
    first = [Item(b"x", "file", 1)]
    second = [Item(b"x", "folder", 1), Item(b"x/y", "file", 1), Item(b"z", "file", 1)]
    assert merge([(PART, first), (PartId(1, -1, 1), second)]).keys() == {b"x", b"z"}
