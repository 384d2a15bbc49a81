"""The real master and the real worker daemons, with a simulated clock, network and keepers.

Connections are like TCP's: in order, until they are cut. Across connections anything may overtake
anything, a message may come twice, and a daemon may crash at any send, order or commit.
"""

import heapq
import itertools
import json
import random
import sys
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace
from unittest.mock import patch

import msgspec

from gpuyard.master import term
from gpuyard.master.core.state import Effects
from gpuyard.master.keyring import Keyring
from gpuyard.master.storage.database import StoreError
from gpuyard.master.storage.store import Store
from gpuyard.model.settings import Settings
from gpuyard.model.states import Role
from gpuyard.wire import requests as rq
from gpuyard.wire.address import Address
from gpuyard.wire.codec import encode
from gpuyard.wire.home import Contact
from gpuyard.wire.link import Cause, LinkDown, Packet
from gpuyard.wire.listener import Peer, Sent
from gpuyard.wire.loop import Timer
from gpuyard.worker import agent, runner
from gpuyard.worker.keepers import News

SETTINGS = {
    "spark.worker.timeout": "6s",
    "gpuyard.master.lease": "12s",
    "gpuyard.master.returnGrace": "10s",
    "gpuyard.queue.prod.guarantee": 4,
    "spark.worker.cleanup.enabled": False,
    "gpuyard.worker.fallbackAccount": "root",
}
ADDRESS = Address("127.0.0.1", 1)


class Crash(BaseException):
    pass


class Life:
    """One run of a daemon, and its event loop. What it has scheduled dies with it."""

    def __init__(self, world, host=None, on_crash=None):
        self.world, self.host, self.on_crash = world, host, on_crash
        self.alive, self.connections = True, []

    def later(self, delay_s, callback):
        timer = Timer(callback)
        self.world.at(delay_s, lambda: timer.callback and timer.callback(), self)
        return timer

    def soon(self, callback):
        self.later(0, callback)

    def end(self):
        self.alive = False
        for connection in self.connections:
            connection.cut()


class Connection:
    """Also the `Link` of whoever dialled it."""

    def __init__(self, world, life, token, decode):
        self.world, self.life, self.decode, self.peer = world, life, decode, ADDRESS
        self.key, self.route = token.holder.public_text, b"%d" % next(world.serials)
        self.master, self.open, self.closed = world.master, True, False
        self._free_at = {True: 0, False: 0}
        life.connections.append(self)
        if self.master.alive and not self._partitioned():
            self.master.connections.append(self)
            world.routes[self.route] = self
        else:
            self.open = False
            life.later(0.3, lambda: self._down(Cause.NO_ANSWER))

    def _partitioned(self):
        return self.life.host and self.life.host.cut_off_until > self.world.now

    def serve(self, loop, on_packet, on_down):
        self.on_packet, self.on_down = on_packet, on_down

    def _carry(self, up, deliver, life):
        """A partition holds messages back, as TCP would, and they all come once it heals."""
        world, host = self.world, self.life.host
        first = up and not self._free_at[up]
        if slow := world.chance(world.lateness * (8 if first else 1)):
            world.at(0.1, lambda: first and self.cut())  # and its successor overtakes it
        at = max(world.now, host.cut_off_until if host else 0) + world.rng.uniform(
            0, 3 if slow else 0.01
        )
        for _ in range(1 + world.chance(world.repeats)):
            at = self._free_at[up] = max(at, self._free_at[up]) + 1e-6
            world.at(at - world.now, deliver, life)

    def send(self, message, ref=0):
        self.world.may_crash()
        if self.open and not self.closed:
            frame, peer = memoryview(encode(message, ref)), Peer(self.route, self.key)
            self._carry(True, lambda: self.open and self.world.hear(peer, frame), self.master)

    def reply(self, frame):
        def deliver():
            if self.open and not self.closed:
                self.on_packet(Packet(*self.decode(frame), []))

        self._carry(False, deliver, self.life)

    def cut(self):
        """What is on its way is lost, or, as likely, arrives first."""
        wait_s = max(self._free_at.values()) - self.world.now if self.world.chance(0.5) else 0

        self.world.at(max(0, wait_s), lambda: setattr(self, "open", False))
        self.life.later(self.world.rng.uniform(0, 0.2), lambda: self._down(Cause.CLOSED))

    def _down(self, cause):
        if not self.closed:
            self.closed = True
            self.on_down(LinkDown(cause))

    def close(self, linger_s=0):
        self.closed = True
        self.cut()


class Keeper:
    """A keeper, its container's processes, and the daemon's connection to it."""

    def __init__(self, host):
        self.host, self.world, self.name = host, host.world, f"k{next(host.world.serials)}"
        self.daemon, self.adopted, self.on_news = host.life, False, None
        self.order, self.running, self.exists = None, False, True

    def tell(self, op, **fields):
        self.world.may_crash()
        if op == "start":
            self._start(fields)
        elif op == "stop" and self.running:
            self._end_in(self.world.rng.uniform(0, fields["grace_s"]), "KILLED", 143)
        elif op == "renew" and self.running:
            self.order["lease_until"] = fields["until"]
        self.world.may_crash()

    def _start(self, order):
        self.order, self.running, self.outcome, self.ending = order, True, None, False
        open(f"{order['folder']}/stdout", "w").close()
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
            if self.exists:
                with open(f"{self.order['folder']}/exit.json", "w") as file:
                    json.dump(self._state(), file)
                self._say(self._state())
                self.exists = self.daemon.alive

    def _state(self):
        return {"op": "state", "started": True, "pid": 1, "outcome": self.outcome}

    def _say(self, news):
        self.daemon.later(0.001, lambda: self.on_news(news and msgspec.convert(news, News)))

    def die(self, with_its_processes):
        self.exists = False
        self._say(None)
        if with_its_processes:
            self._end("LOST", None)


class Host:
    def __init__(self, world, name):
        self.world, self.name, self.keepers, self.boots = world, name, [], 0
        self.cut_off_until, self.offset = 0.0, world.rng.uniform(0, 1e6)
        self.rate = world.rng.uniform(0.999, 1.001)
        self.agent = None
        self.start()

    def now(self):
        self.offset += 1e-7
        return self.offset + self.world.now * self.rate

    def start(self):
        def begin():
            options = agent.Options(self.name, 8000, 8192, self.world.folder, "h", {}, 4)
            self.agent = agent.Agent.__new__(agent.Agent)
            self.agent.__init__(self.life, self.world.worker_contact, options, self.world.settings)

        self.life = Life(self.world, self, self.crash)
        self.life.soon(begin)

    def crash(self, away_s=None):
        if self.life.alive:
            self.life.end()
            if self.agent:
                self.agent.folder.close()
            self.agent = None
            for keeper in self.keepers:
                keeper.exists &= keeper.running
            self.world.at(self.world.downtime() if away_s is None else away_s, self.start)

    def reboot(self):
        self.crash()
        self.boots, self.offset = self.boots + 1, -self.world.now * self.rate
        for keeper in self.keepers:
            keeper.die(with_its_processes=True)

    # What the daemon knows as its `Keepers`.
    log = "nowhere"

    def take(self):
        self.keepers = [each for each in self.keepers if each.exists or each.running]
        self.keepers.append(keeper := Keeper(self))
        return keeper

    def adopt(self, name):
        for keeper in self.keepers:
            if keeper.name == name and keeper.exists:
                keeper.daemon, keeper.adopted = self.life, True
                keeper._say(keeper._state())
                return keeper
        return None

    def others(self, known):
        return []

    def give_back(self, keeper):
        keeper.exists = False

    def discard(self, name):
        pass

    def tidy(self):
        pass


class World:
    def __init__(self, seed, folder):
        self.rng, self.folder, self.now = random.Random(seed), folder, 0.0
        self.serials, self.routes, self._queue = itertools.count(), {}, []
        self.lateness = self.repeats = self.crashes = self.wall_offset = 0.0
        self.longest_downtime_s, self.current, self.events = 1.0, None, 0
        self.settings = Settings(SETTINGS)
        self.store = Store(folder / "master")
        self.store.db.rows("PRAGMA synchronous=OFF")
        self._save, self.store.save = self.store.save, self._unreliable_save
        keyring = Keyring(self.store.secret())
        self.tokens = {
            role: keyring.local_token(role, None if role is Role.WORKER else role.value, 0)
            for role in (Role.ADMIN, Role.USER, Role.WORKER)
        }
        self._save(Effects(), keyring.take_changes())
        self.worker_contact = Contact((ADDRESS,), self.tokens[Role.WORKER])
        random.seed(seed)

    def started(self, keeper):
        pass

    def ended(self, keeper):
        pass

    def check(self):
        pass

    def chance(self, probability):
        return probability > 0 and self.rng.random() < probability

    def downtime(self, long=0.2):
        return self.rng.uniform(0, self.longest_downtime_s if self.chance(long) else 0.5)

    def may_crash(self):
        if self.current and self.current.on_crash and self.chance(self.crashes):
            raise Crash

    def at(self, delay_s, callback, life=None):
        heapq.heappush(self._queue, (self.now + delay_s, next(self.serials), callback, life))

    def run(self, seconds):
        until = self.now + seconds
        while self._queue and self._queue[0][0] <= until:
            self.now, _, callback, life = heapq.heappop(self._queue)
            if life is None or life.alive:
                self.current, self.events = life, self.events + 1
                try:
                    callback()
                except Crash:
                    life.on_crash()
                self.check()
        self.now, self.current = until, None

    def start_master(self):
        def tick():
            self.term.tick()
            self.term.settle()
            life.later(0.5, tick)

        life = self.master = Life(self, on_crash=self.crash_master)
        info = rq.ClusterInfo("", Role.ADMIN, None, True, False)
        keyring, self._settling = Keyring(self.store.secret()), False
        self.term = term.Term(
            self.store, keyring, self, self.settings, lambda: self.settings, lambda: info
        )
        life.soon(tick)

    def crash_master(self):
        if self.master.alive:
            self.master.end()
            self.at(self.downtime(), self.start_master)

    def _unreliable_save(self, effects, tokens):
        if effects.apps or effects.workers:
            self.may_crash()
            if self.chance(self.crashes):
                raise StoreError("the disk is full")
        self._save(effects, tokens)

    def hear(self, peer, frame):
        def settle():
            self._settling = False
            self.term.settle()

        self.term.receive(peer, [frame])
        if not self._settling:  # messages that come meanwhile make one batch
            self._settling = True
            self.master.later(self.rng.uniform(0, 0.005), settle)

    def send(self, route, message, ref=0):
        """As the master's `Listener`."""
        self.may_crash()
        connection = self.routes.get(route)
        if not (connection and connection.open):
            return Sent.GONE
        connection.reply(encode(message, ref))
        return Sent.YES

    @contextmanager
    def patched(self):
        def host():
            return self.current.host

        def tagged(tag):
            return {k for k in host().keepers if k.running and k.order["tag"] == tag}

        def bug(message, *arguments, exc_info=False):
            if exc_info:
                raise sys.exception()

        clock = SimpleNamespace(
            monotonic=lambda: self.now, time=lambda: 1e9 + self.now + self.wall_offset
        )
        quiet = SimpleNamespace(info=bug, warning=bug, error=bug, isEnabledFor=lambda _: False)
        hunting = SimpleNamespace(
            tagged=tagged,
            signal_all=lambda found, _: [keeper._end("LOST", None) for keeper in found],
            UNKILLABLE_AFTER_S=5,
        )
        on_a_host = {
            "now": lambda: host().now(),
            "boot_id": lambda: f"boot {host().boots}",
            "log": quiet,
        }
        with ExitStack() as stack:
            stack.enter_context(patch.multiple(term, time=clock, log=quiet))
            stack.enter_context(patch.multiple(runner, time=clock, processes=hunting, **on_a_host))
            stack.enter_context(
                patch.multiple(
                    agent,
                    Link=lambda _, token, decode, wary: Connection(
                        self, self.current, token, decode
                    ),
                    Keepers=lambda *_: host(),
                    host_id=lambda: host().name,
                    free_port=lambda: 20000,
                    **on_a_host,
                )
            )
            stack.callback(self.store.close)
            yield self
