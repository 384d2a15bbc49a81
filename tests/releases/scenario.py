"""Runs a cluster with work of every kind, and stops it while some waits, some runs and some ended.

`pin.py` runs this under the release that is being pinned. Work that is to be found running waits
for as long as the file `HOLD` exists, and so it runs to its end when a test starts it again.
"""

import gpuyard
from tests.support.harness import until

HOLD = "/srv/gpuyard/hold"
WAIT = f"while [ -e {HOLD} ]; do sleep 0.1; done"
SAY = 'echo "$WORD from attempt $GPUYARD_ATTEMPT"'
LONG = "10000d"
"""A time limit that the pinned data will not outlive."""
QUEUES = {"gpuyard.queue.research.maxPriority": 10}

DRIVER = f"""
    import os, sys, time
    import gpuyard

    conf = {{"spark.executor.instances": 1, "spark.executor.cores": 1}}
    with gpuyard.Context(conf | {{"spark.executor.resource.gpu.amount": 1}}) as ctx:
        print("sum", sum(ctx.map(abs, [-1, -2, -3])))
        while "hold" in sys.argv and os.path.exists({HOLD!r}):
            time.sleep(0.1)
"""
APPLICATION_MASTER = f"""
    import os, sys
    import gpuyard

    held = "hold" in sys.argv and os.path.exists({HOLD!r})
    with gpuyard.ApplicationMaster(tracking_url="http://head/progress") as am:
        am.report(0.5)
        am.ask(3 if held else 1, name="trainer", gpus=0.5, prefer=["w1"])
        scripts = ["echo trained", {WAIT!r}]
        for kind, container in am.events():
            if kind == "granted" and scripts:  # a third grant stays unused
                container.start(["sh", "-c", scripts.pop(0)], clean_env=True)
"""


class Scenario:
    def __init__(self, yard):
        self.yard = yard
        yard.port = 7077
        yard.start_master(QUEUES)
        admin = yard.client
        self.tokens = {name: admin.create_token(name) for name in ("ana", "revoked")}
        self.tokens["admin"] = admin.create_token("bo", admin=True)
        self.tokens["worker"] = admin.create_token(worker=True)
        admin.revoke_token("revoked")
        for name in ("ana", "worker"):
            with open(yard.write("token", self.tokens[name])) as token:
                yard.cli("login", yard.url, stdin=token, env={"GPUYARD_HOME": yard.folder / "ana"})
        self.ana = gpuyard.connect(yard.url, token_file=yard.write("token", self.tokens["ana"]))
        yard.write("driver.py", DRIVER)
        yard.write("am.py", APPLICATION_MASTER)
        yard.write("words.txt", "shipped words\n")
        yard.write("folder/inner.txt", "shipped folder\n")

    def run(self, name, script, **options):
        options = {"cwd": None if "files" in options else "/", "key": name} | options
        command, env = ["sh", "-c", script], {"WORD": name}
        return self.ana.run(command, name=name, env=env, clean_env=True, **options)

    def submit(self, name, script, *args, **conf):
        conf = {"spark.app.name": name, "gpuyard.app.cleanEnv": True, **conf}
        return self.ana.submit(script, args, conf=conf, key=name)

    def service(self, name, **options):
        command = ["sh", "-c", "echo first version; exec sleep infinity"]
        service = self.ana.start_service(name, command, cwd="/", clean_env=True, **options)
        service.wait(60)
        return service

    def attach(self, name, *args):
        """Starts a client-mode application, which holds a GPU of its own if it is to last."""
        flags = ["--name", name, "--conf", "gpuyard.app.cleanEnv=true"]
        flags += ["--conf", "spark.driver.resource.gpu.amount=1"] * bool(args)
        env = {"GPUYARD_TOKEN": self.tokens["ana"]}
        return self.yard.start("submit", *flags, "driver.py", *args, env=env)

    def end_some_work(self):
        failed = self.run("ended failure", f"{SAY} >&2; exit 3", retries=1)
        killed = self.run("ended kill", f"{SAY}; {WAIT}", grace=5, signal="INT")
        until(killed.logs)
        killed.kill()
        self.service("ended-service").stop()
        for app in [
            failed,
            killed,
            self.run("ended job", f"{SAY}; cat words.txt", gpus=2, files=["words.txt"]),
            self.run("ended array", f"{SAY}; exit $((GPUYARD_INDEX % 2))", array="0-1"),
            self.run("ended time limit", WAIT, time=1),
            self.run("ended dependency", SAY, after=[failed.id]),
            self.submit("ended driver", "driver.py"),
            self.submit("ended application master", "am.py"),
        ]:
            app.wait(60)
        assert self.attach("ended client").ends() == 0

    def start_some_work(self):
        script = f"{SAY}; {WAIT}"
        options = {"queue": "research", "priority": 3, "preemptible": True, "memory": "1g"}
        apps = [
            self.run("running job", script, gpus=0.25),
            self.run("running retries", script, gpus=1, retries=2, time=LONG, **options),
            self.submit("running driver", "driver.py", "hold", **{"spark.driver.supervise": True}),
        ]
        array = f"{SAY}; [ $GPUYARD_INDEX = 0 ] || {WAIT}"
        array = self.run("running array", array, array="0-4%2", retries=1)
        attempts = {"spark.yarn.maxAppAttempts": 2}
        master = self.submit("running application master", "am.py", "hold", **attempts)
        self.attach("running client", "hold").says("sum 6")
        service = self.service("running-service", replicas=2, gpus=0.25)
        service.update(["sh", "-c", "echo second version; exec sleep infinity"], min_ready=LONG)

        def states(app):
            return [container.state for container in app.status().containers]

        until(lambda: all(app.logs() for app in apps))
        until(lambda: states(array) == ["EXITED", "RUNNING", "RUNNING"])
        until(lambda: sorted(states(master)) == ["ALLOCATED", "EXITED", "RUNNING", "RUNNING"])
        until(lambda: service.status().ready == 3)

    def use_more_workers(self):
        self.yard.start_worker("w2", gpus=1)
        self.run("ended nodes", SAY, nodes=2).wait(60)
        gang = self.run("running nodes", f"{SAY}; {WAIT}", nodes=2, retries=1)
        until(lambda: gang.logs().count("\n") == 2)
        self.yard.start_worker("w3", gpus=1)
        self.yard.client.drain("w3", "a fan is broken", deadline=LONG)

    def queue_some_work(self):
        """It waits for a worker with the label `rack=new`, or for other work that does."""
        later = {"on": {"rack": "new"}, "wait_for_workers": True}
        script, files = f"{SAY}; cat words.txt folder/inner.txt", ["words.txt", "folder"]
        first = self.run("waiting job", script, gpus=1, files=files, time=LONG, **later)
        self.run("waiting dependency", SAY, after=[first.id])
        self.run("waiting array", "echo $GPUYARD_INDEX", array="1,5-9:2%1", **later)
        self.run("waiting nodes", SAY, nodes=2, after=[first.id])
        conf = {"gpuyard.app.waitForWorkers": True, "spark.driver.resource.gpu.amount": 12}
        self.submit("waiting driver", "driver.py", **conf)
        self.ana.new_application()

    def stop_the_master(self):
        """One job ends after that, so that only its worker's folder knows how."""
        script = f"{SAY}; while [ ! -e {HOLD}.over ]; do sleep 0.1; done; exit 7"
        unheard = self.run("running unheard end", script, on={"rack": "old"})
        until(lambda: unheard.status().containers and unheard.view.containers[0].pid)
        self.yard.master.terminate()
        assert self.yard.master.ends() == 0
        open(f"{HOLD}.over", "w").close()
        saved = f"workers/*/*/apps/{unheard.id}/1/exit.json"
        until(lambda: list(self.yard.home.glob(saved)))


def play(yard):
    """Returns the tokens that were made, by name. The workers and the running jobs are left up."""
    open(HOLD, "w").close()
    scenario = Scenario(yard)
    yard.start_worker("w1", "--label", "rack=old", "--cores", 32, gpus=8)
    scenario.end_some_work()
    scenario.start_some_work()
    scenario.use_more_workers()
    scenario.queue_some_work()
    scenario.stop_the_master()
    return scenario.tokens
