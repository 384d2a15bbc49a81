"""On SQLite and on PostgreSQL. `Sim.check` compares the store with memory after every event."""

import hashlib
import random
from contextlib import suppress

import pytest

from gpuyard.master.auth.submit_rate import SubmitRate
from gpuyard.master.core.events import apps
from gpuyard.master.core.state import Effects
from gpuyard.master.storage import backup, retention
from gpuyard.master.storage.files import Files
from gpuyard.master.storage.store import Store
from gpuyard.model.errors import GpuyardError, NotLeading
from gpuyard.model.settings import Settings
from gpuyard.model.spec import GroupSpec, Program, Shipped
from gpuyard.wire.messages.limits import CHUNK_BYTES
from gpuyard.wire.messages.requests import PutFile
from tests.master.core.test_any_order import step
from tests.support.harness import until
from tests.support.sim import Sim, ask


@pytest.fixture(params=["sqlite", "postgresql"])
def where(request, tmp_path):
    return (
        request.getfixturevalue("postgres").database()
        if request.param != "sqlite"
        else str(tmp_path / "a")
    )


@pytest.fixture
def sim(where):
    sim = Sim(where, {"gpuyard.queue.lab.guarantee": 4, "gpuyard.queue.prod.guarantee": 2})
    for name in "abc":
        sim.join(name, gpus=4)
    yield sim
    sim.store.close()


def upload(files, data):
    digest = hashlib.sha256(data).hexdigest()
    for at in range(0, max(1, len(data)), CHUNK_BYTES):
        status = files.put("ana", PutFile(digest, len(data), at, data[at : at + CHUNK_BYTES]))
    assert status.complete
    return Shipped(b"f", digest, len(data))


def contents(store):
    rows = {
        table: store.db.rows(f"SELECT * FROM {table} ORDER BY {key}")
        for table, key in backup._KEYS.items()
    }
    return rows, sorted(entry[:3] for entry in store.db.blobs.listing())


def test_any_history_is_kept_and_copied_whole(sim, where, tmp_path):
    rng = random.Random(1)
    for _ in range(80):
        with suppress(GpuyardError):
            step(sim, rng)
        sim.settle()
    files = Files(sim.store.db.blobs, 10)
    shipped = [upload(files, rng.randbytes(size)) for size in (0, CHUNK_BYTES, CHUNK_BYTES + 1)]
    before = contents(sim.store)
    sim.store.close()
    assert backup.copy(where, str(tmp_path / "b")) == (len(before[0]["apps"]), False)
    sim.store = Store(tmp_path / "b")
    assert sim.store.take_copy_mark() and not sim.store.take_copy_mark()
    before[0]["reserved"] += sim.store.db.rows("SELECT * FROM reserved WHERE owner = ''")
    assert contents(sim.store) == before
    tables = sim.store.db.rows("SELECT name FROM sqlite_master WHERE type = 'table'")
    assert {name for (name,) in tables} == {*backup._KEYS, "commits"}
    sim.restart_master()
    assert sim.run(wait_for_workers=True) > backup.SKIPPED_IDS
    sim.cluster.wall = 1e9
    list(retention.sweep(sim.cluster, sim.store, Files(sim.store.db.blobs, 10), Settings(), 1e9))
    assert sim.store.app(1) and any(record.state.ended for record in sim.store.apps(True, 0, 99))
    assert len(sim.store.db.blobs.read("ana", shipped[2].digest, CHUNK_BYTES)) == 1


def test_queries(sim):
    array = sim.run(array="0-3", gpu=1)
    sim.advance(10)
    for container in sim.live(array):
        sim.exit(container.id, container.index % 2)
    store, now = sim.store, sim.cluster.wall
    assert store.elements_that_ended(array, "FAILED", 0, 10) == [1, 3]
    assert store.usage(now - 5, now + 5) == [("ana", "default", 4 * 5 * 18_018_000)]
    assert (store.submitted("ana", "0"), store.submitted("ana", "\0"), store.app(1 << 48)) == (
        1,
        None,
        None,
    )
    assert [entry.action for entry in store.audit(5)] == ["submit"]
    assert [record.id for record in store.latest_ended(5)] == [array]


def test_old_history_and_unused_files_go_and_ids_never_repeat(sim):
    files = Files(sim.store.db.blobs, 10)
    kept, _ = upload(files, b"in use"), upload(files, b"forgotten")
    live = sim.submit(GroupSpec("job", ask(), Program((b"x",), files=(kept,))))
    for _ in range(4):
        sim.finish(sim.run(gpu=1))
        sim.advance(1)

    def sweep(**settings):
        list(retention.sweep(sim.cluster, sim.store, files, Settings(settings), sim.cluster.wall))
        return [record.id for record in sim.store.apps(True, 0, 99)]

    assert sweep() == [live, 2, 3, 4, 5]
    assert sweep(**{"spark.deploy.retainedApplications": 3}) == [live, 3, 4, 5]
    assert len(list(files.blobs.listing())) == 2
    sim.cluster.wall = 1e10
    assert sweep() == [live, 5]
    assert [entry[1] for entry in files.blobs.listing()] == [kept.digest]
    assert sim.store.container(2, 1) is None and len(sim.store.audit(99)) == 1
    assert apps.reserve_id(sim.cluster, "ana") == 6
    sim.settle()
    sim.restart_master()
    assert sim.run() == 7


def test_a_master_that_was_deposed_writes_nothing_whatever_it_believes(postgres):
    store = Store(url := postgres.database())
    until(lambda: store.db.lead("gpuyard://a:1"))
    (other := Store(url)).db.write([("UPDATE leader SET term = ?", [("another",)])])
    with pytest.raises(NotLeading, match="taken over"):
        store.save(Effects(reserved_ids={1: "ana"}))
    assert other.last_id() == 0
    store.close()
    other.close()


def test_the_submit_rate():
    rate = SubmitRate(per_minute=120)
    for _ in range(120):
        rate.charge("ana", 0)
    with pytest.raises(GpuyardError, match="120 submissions a minute"):
        rate.charge("ana", 0.1)
    rate.charge("bo", 0.1)
    rate.charge("ana", 0.5)
