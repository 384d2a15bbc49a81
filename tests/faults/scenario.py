"""One seed's run: work arrives and things break, then all heals and must settle.

    python -m tests.faults.scenario 10000      # that many seeds
    python -m tests.faults.scenario 4711 4712  # from one up to another: replays seed 4711

In a gentle run daemons crash and are upgraded, connections break, disks hang or refuse writes for a
moment, machines are cloned and renamed, and the date is wrong. Every job must then end with its own
exit code, having run once, and no reader of its log may be left waiting for a time-out. A harsh run
adds long absences and outages, reboots, killed keepers and deleted work folders.
"""

import multiprocessing
import os
import sys
import tempfile
from collections import Counter, defaultdict
from pathlib import Path

from msgspec.structs import replace

from gpuyard.driver.submission.job_spec import job_spec
from gpuyard.model import features
from gpuyard.model.states import Role
from gpuyard.model.units import WHOLE
from gpuyard.wire.codec import Decoder
from gpuyard.wire.messages import relayed, replies, requests
from gpuyard.wire.messages.limits import LONG_POLL_S
from gpuyard.wire.messages.refusal import Refusal
from tests.faults.host import Host
from tests.faults.world import Connection, Life, World

_decode = Decoder(replies.Reply)

GENTLE = ["master", "worker", "connection", "partition", "clock", "kill"]
GENTLE += ["clone", "rename", "hung disk", "refused writes", "upgrade"]
HARSH = [*GENTLE, "reboot", "keeper", "lost records"]
TIME_LIMIT_S = 5000  # longer than any run


class Scenario(World):
    def __init__(self, seed, folder):
        super().__init__(seed, folder)
        self.harsh = seed % 2 == 1
        self.live, self.runs, self.true_codes = [], defaultdict(list), {}
        self.acknowledged, self.killed, self.asked = {}, set(), 0
        self.trace, self.faults = [], Counter()

    def started(self, keeper):
        env = keeper.order["env"]
        keeper.container, keeper.attempt = env["GPUYARD_CONTAINER_ID"], env["GPUYARD_ATTEMPT"]
        keeper.work, rank = (
            (int(env["GPUYARD_APP_ID"]), env.get("GPUYARD_INDEX")),
            env["GPUYARD_RANK"],
        )
        self.trace.append((round(self.now, 6), keeper.container, keeper.host.name))
        for other in self.live:
            twin = other.attempt != keeper.attempt or other.order["env"]["GPUYARD_RANK"] == rank
            assert not (other.work == keeper.work and twin), f"two copies of {keeper.work} at once"
        self.runs[*keeper.work, rank].append(keeper.container)
        once = keeper.order["lease_until"] is None
        assert not (once and self.runs[*keeper.work, rank][1:]), f"{keeper.work} ran twice unasked"
        assert self.store.container(*map(int, keeper.container.split("-"))), (
            "launched, but not on disk"
        )
        needs_new = env.get("NEEDS_NEW_WORKER")
        assert not (needs_new and keeper.host.runs_old), "an old worker dropped what a job needs"
        self.live.append(keeper)

    def ended(self, keeper):
        self.live.remove(keeper)
        self.true_codes[keeper.container] = keeper.outcome
        if not self.harsh:
            self.at(self.rng.uniform(0, 0.01), lambda: self.read_log(keeper.container))

    def read_log(self, container):
        """Just as the container ends, which is when a wake-up is most easily missed."""

        def answered(data):
            if not data.ended:
                assert self.now < asked_at + LONG_POLL_S, "a read waited for its time-out"
                self.read_log(container)

        asked_at = self.now
        at_the_end = len(container), 0  # A simulated container prints only its id.
        self.ask(relayed.ReadLog(container, at_the_end, LONG_POLL_S), answered)

    def check(self):
        if len(self.trace) != getattr(self, "_checked", 0):  # only a start can make an overlap
            self._checked, shares = len(self.trace), Counter()
            for keeper in self.live:
                for hold in keeper.record.allocation.holds:
                    shares[keeper.host.name, hold.address] += hold.share
            assert max(shares.values(), default=0) <= WHOLE, "a GPU has two owners"

    def ask(self, request, on_answer):
        """As a client does: again on each new connection, until it is answered."""

        def answered(packet):
            link.close()
            if isinstance(packet.message, Refusal):
                assert packet.message.kind == "unavailable", packet.message.text
                again()
            else:
                self.asked -= 1
                on_answer(packet.message)

        def again(*_):
            self.asked -= 1
            self.at(1, lambda: self.ask(request, on_answer))

        self.asked += 1
        link = Connection(self, Life(self), self.tokens[Role.USER], _decode)
        link.serve(None, answered, again)
        link.send(request, 1)

    def submit(self):
        rng = self.rng
        options = rng.choice([{}, {}, {}, {"nodes": 2}, {"array": "0-3%2"}])
        options |= {
            "gpus": rng.choice([0, "1/2", 1, 2, 4]),
            "grace": 1,
            "clean_env": True,
            "cwd": "/",
        }
        options |= rng.choice([{}, {}, {"retries": 1}, {"preemptible": True}, {"queue": "prod"}])
        options |= rng.choice([{}, {"time": TIME_LIMIT_S}])
        if needs_new := rng.random() < 0.15:
            options["env"] = {"NEEDS_NEW_WORKER": 1}
        if not self.harsh:
            options.pop("preemptible", None)
        code = rng.choice([0, 0, 3]) * ("retries" not in options and "nodes" not in options)
        command = [rng.choice([0, 0.01, 1, 5, 40 if self.harsh else 9]), code]
        spec = job_spec(command, options | {"wait_for_workers": True}, None)
        if needs_new:
            (job,) = spec.groups
            job = replace(job, ask=replace(job.ask, features=frozenset({features.INHERIT})))
            spec = replace(spec, groups=(job,))

        def acknowledged(reply):
            assert self.store.app(reply.app.id), "acknowledged, but not on disk"
            assert reply.app.id not in self.acknowledged, "an id was given twice"
            self.acknowledged[reply.app.id] = code

        self.ask(requests.Submit(f"key {next(self.serials)}", spec), acknowledged)

    def break_something(self):
        rng, host = self.rng, self.rng.choice(self.hosts)
        self.faults[fault := rng.choice(HARSH if self.harsh else GENTLE)] += 1
        match fault:
            case "master":
                self.crash_master()
            case "worker":
                host.crash()
            case "connection" if host.life.connections:
                host.life.connections[-1].cut()
            case "partition":
                host.cut_off_until = max(host.cut_off_until, self.now + self.downtime(0.7))
            case "clock":
                self.wall_offset += rng.uniform(-1e5, 1e5)
                if self.chance(0.5):
                    self.crash_master()
            case "clone" if host.daemon and len(self.hosts) < 5:
                self.clone(host)
            case "rename":
                host.host_name = f"renamed{next(self.serials)}"
                host.crash()
            case "hung disk":
                host.disk_hung_until = self.now + rng.uniform(0, 60 if self.harsh else 1)
            case "refused writes":
                self.writes_refused_until = self.now + rng.uniform(0, 40 if self.harsh else 3)
            case "upgrade":
                self.upgrade(host)
            case "lost records" if not host.old:
                host.lose_folder()
            case "kill" if self.acknowledged:
                self.killed.add(app := rng.choice(list(self.acknowledged)))
                self.ask(requests.Kill(app), lambda _: None)
            case "reboot":
                host.reboot()
            case "keeper" if self.live:
                rng.choice(self.live).die(with_its_processes=False)

    def upgrade(self, host):
        if host.old:
            host.old = False
            host.crash()

    def clone(self, host):
        """A copy without a mark is recognised only while the original is there to answer."""
        node = self.leader.cluster.workers.get(host.daemon._order_builder.name)
        is_there = self.master.alive and host.daemon._welcomed and node and node.state == "ALIVE"
        calm = not self.harsh and max(host.cut_off_until, self.writes_refused_until) < self.now
        marked = not (is_there and calm and not self.leader.cluster.read_only and self.chance(0.5))
        self.hosts.append(host.clone(f"clone{len(self.hosts)}", marked))
        if not marked:
            crashes, self.crashes = self.crashes, 0
            self.run(1)
            self.crashes = crashes

    def play(self):
        self.start_master()
        self.hosts = [Host(self, name, old=self.chance(0.3)) for name in "abc"]
        self.longest_downtime_s = 30 if self.harsh else 0.5
        self.repeats, self.lateness = 0.05, 0.03 * self.harsh
        self.crashes = 0.002
        for _ in range(20):
            self.submit()
            self.run(self.rng.expovariate(2))
            self.break_something()
            self.run(self.rng.expovariate(0.5) if self.harsh else 1.5)
        self.lateness = self.crashes = 0
        for host in self.hosts:
            self.upgrade(host)
        for _ in range(400):
            self.run(3)
            if self.settled():
                return self.audit()
        raise AssertionError(f"it never settles: {self.leader.cluster.apps.keys()}, {self.live}")

    def settled(self):
        if not (self.master.alive and all(host.daemon for host in self.hosts)):
            return False
        cluster = self.leader.cluster
        busy = (
            cluster.apps
            or self.live
            or self.asked
            or any(h.daemon.folder.records() for h in self.hosts)
        )
        return not busy and not any(node.holdings for node in cluster.workers.values())

    def audit(self):
        records = self.store.apps(True, 0, 1000)
        assert [record.id for record in records] == sorted(self.acknowledged), (
            "work lost or doubled"
        )
        for record in records:
            containers = self.store.containers(record.id, 0, 1000, None)
            for container in (each for each in containers if each.state == "EXITED"):
                truth = {"state": "EXITED", "exit_code": container.outcome.exit_code}
                assert self.true_codes.get(container.id) == truth, f"{container.id}: a false end"
            ends = [record.verdict, *(each.verdict for each in containers if each.verdict)]
            assert not any("time limit" in (end.reason or "") for end in ends), "ended by the date"
            if record.state == "FINISHED":
                assert any(each.state == "EXITED" for each in containers), "a false success"
            if not (self.harsh or record.id in self.killed):
                assert record.verdict.exit_code == self.acknowledged[record.id], record.verdict
        assert self.harsh or all(len(runs) == 1 for runs in self.runs.values()), "a rerun"


def play(seed):
    in_memory = "/dev/shm" if os.access("/dev/shm", os.W_OK) else None
    with (
        tempfile.TemporaryDirectory(dir=in_memory) as folder,
        Scenario(seed, Path(folder)).patched() as world,
    ):
        try:
            world.play()
        finally:
            for host in world.hosts:
                host.crash()
    return world


def _outcome(seed):
    try:
        world = play(seed)
    except Exception as error:
        print(f"seed {seed}: {error!r}"[:300], flush=True)
        return Counter(failed=1)
    return Counter(events=world.events, containers=len(world.trace), faults=world.faults.total())


if __name__ == "__main__":
    seeds = range(*map(int, sys.argv[1:3]))
    if len(seeds) == 1:
        print(*play(seeds[0]).trace, sep="\n")
    else:
        with multiprocessing.Pool() as pool:
            totals = sum(pool.imap_unordered(_outcome, seeds, 10), Counter())
        print(f"{len(seeds):,} seeds, {totals['failed']} failed:", dict(totals))
        sys.exit(bool(totals["failed"]))
