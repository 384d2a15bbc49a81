"""A simulated machine: a real worker daemon and work folder, over simulated keepers."""

import json
import shutil
from contextlib import suppress

import msgspec

from gpuyard.wire.background import Background
from gpuyard.wire.machine import Machine
from gpuyard.worker import daemon
from gpuyard.worker.containers.keeper_pool import KeeperMessage
from gpuyard.worker.files.logs import EndBuffer
from gpuyard.worker.files.work_folder import Record
from gpuyard.worker.keeper.container import RECORD_WITHIN_S
from tests.faults.world import Life


class Keeper:
    """A keeper, its container's processes, and the daemon's connection to it."""

    closed = False

    def __init__(self, host):
        self.host, self.world, self.name = host, host.world, f"k{next(host.world.serials)}"
        self.daemon, self.adopted, self.on_message = host.life, False, None
        self.order, self.running, self.exists, self.has_socket = None, False, True, True

    def send(self, op, **fields):
        self.world.may_crash()
        if op == "start":
            self._start(fields)
        elif op == "stop" and self.running:
            self._end_in(self.world.rng.uniform(0, fields["grace_s"]), "KILLED", 143)
        elif op == "renew" and self.running:
            self.order["lease_until"] = fields["until"]
        self.world.may_crash()

    def signal(self, number):
        assert number.name == "SIGCONT", "a keeper that works was killed"

    def close(self):
        self.exists = False

    def _start(self, order):
        self.order, self.running, self.outcome = order, True, None
        self._folder, self.record = order["folder"], msgspec.convert(order["record"], Record)
        with open(f"{self._folder}/stdout", "w") as file:
            file.write(self.record.id)
        self.world.started(self)
        seconds, code = map(float, order["argv"])
        self._end_in(seconds, "EXITED", int(code))
        self._say(self._state())
        self._check_lease(order)

    def _check_lease(self, order):
        if self.order is order and self.running and order["lease_until"] is not None:
            if (left_s := order["lease_until"] - self.host.now()) > 0:
                self.world.at(left_s + 0.001, lambda: self._check_lease(order))
            else:
                self._end_in(order["grace_s"], "LOST", 137)

    def _end_in(self, seconds, state, code):
        order = self.order
        self.world.at(seconds, lambda: self.order is order and self._end(state, code))

    def _end(self, state, code):
        if self.running:
            self.running, self.outcome = False, {"state": state, "exit_code": code}
            self.world.ended(self)
            self._say({"op": "log end", "body": self._log_end()})
            hung_s = self.host.disk_hangs_s
            self.world.at(hung_s, self._save)
            self.world.at(
                min(hung_s, RECORD_WITHIN_S), lambda: self.exists and self._say(self._state())
            )

    def _save(self):
        if self.exists:
            with suppress(FileNotFoundError), open(f"{self._folder}/exit.json", "w") as file:
                json.dump(self._state(), file)
            self._say(self._state())
            self.saved, self.exists = True, self.daemon.alive

    def _log_end(self):
        end = EndBuffer()
        end.add(0, self.record.id.encode(), 1.0)
        return msgspec.Raw(json.dumps(end.snapshot(final=True)).encode())

    def _state(self):
        return {"op": "state", "started": True, "pid": 1, "outcome": self.outcome}

    def _say(self, news):
        self.daemon.later(
            0.001, lambda: self.on_message(news and msgspec.convert(news, KeeperMessage))
        )

    def die(self, with_its_processes):
        self.exists = False
        self._say(None)
        if with_its_processes:
            self._end("LOST", None)


class SlowDisk(Background):
    """Work takes a moment, so that orders overtake it; and none is done while the disk hangs."""

    def execute(self, step):
        host = self._loop.host
        self._loop.later(host.disk_hangs_s + host.world.rng.uniform(0, 0.003), step)


class Host:
    def __init__(self, world, name, old=False):
        """An `old` one states no features and no daemon id, as release 0.1.0 does."""
        self.world, self.name, self.keepers, self.boots = world, name, [], 0
        self.host_name, self.machine = name, Machine("image", frozenset({name}))
        self.base, self.old = world.folder / name, old
        self.cut_off_until, self.offset = 0.0, world.rng.uniform(0, 1e6)
        self.disk_hung_until = 0.0
        self.rate = world.rng.uniform(0.999, 1.001)
        self.daemon = None
        self.start()

    def now(self):
        self.offset += 1e-7
        return self.offset + self.world.now * self.rate

    @property
    def disk_hangs_s(self):
        return max(0, self.disk_hung_until - self.world.now)

    def start(self):
        def begin():
            self.runs_old = self.old
            self._kept_at_start = [keeper for keeper in self.keepers if keeper.exists]
            options = daemon.Options(None, 8000, 8192, self.base, "h", {}, 4)
            self.daemon = daemon.WorkerDaemon.__new__(daemon.WorkerDaemon)
            self.daemon.__init__(self.life, self.world.worker_contact, options, self.world.settings)

        self.life = Life(self.world, self, self.crash)
        self.life.soon(begin)

    def crash(self, away_s=None):
        if self.life.alive:
            self.life.end()
            if self.daemon:
                self.daemon.folder.close()
            self.daemon = None
            for keeper in self.keepers:
                keeper.exists &= bool(keeper.order) and not hasattr(keeper, "saved")
            self.world.at(self.world.downtime() if away_s is None else away_s, self.start)

    def reboot(self):
        self.crash()
        self.boots, self.offset = self.boots + 1, -self.world.now * self.rate
        for keeper in self.keepers:
            keeper.die(with_its_processes=True)

    def lose_folder(self):
        self.crash()
        shutil.rmtree(self.base, ignore_errors=True)
        for keeper in self.keepers:
            keeper.has_socket = False

    def clone(self, name, marked):
        """Release 0.1.0 left no mark in a folder by which its copy could tell that it is one."""
        copy = Host(self.world, name)
        copy.host_name = self.host_name
        shutil.copytree(self.base, copy.base)
        for mark in () if marked else copy.base.glob("*/*/origin.json"):
            mark.unlink()
        return copy

    # What the daemon knows as its `KeeperPool`.
    log = "nowhere"

    def take(self, lane, then, within_s):
        self.keepers = [each for each in self.keepers if each.exists or each.running]
        self.keepers.append(keeper := Keeper(self))
        then(lambda: keeper)

    def adopt(self, name):
        for keeper in self.keepers:
            if keeper.name == name and keeper.exists and keeper.has_socket:
                keeper.daemon, keeper.adopted = self.life, True
                keeper._say(keeper._state())
                return keeper
        return None

    def strays(self):
        return {k.order["tag"]: {1} for k in self._kept_at_start if k.running and not k.has_socket}

    def unlisted_records(self, known):
        return []

    def give_back(self, keeper):
        keeper.exists = False

    def discard(self, name):
        pass

    def tidy(self):
        pass
