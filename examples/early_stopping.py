"""A search for a learning rate that stops poor trials early, and gives their GPUs to the next.

gpuyard submit --master 'local-cluster[1,8,8192]' --simulate-gpus 3 examples/early_stopping.py
"""

import statistics
import sys
import time

import gpuyard

RATES = [0.2, 0.1, 0.001, 0.3, 0.003, 0.01, 1.05, 0.45]
AT_ONCE, EPOCHS, JUDGED_AT = 3, 30, 3


def trial(rate):
    """Stands in for training: gradient descent on x², printing each epoch's loss."""
    x = 1.0
    for _ in range(EPOCHS):
        time.sleep(0.1)
        x -= rate * 2 * x
        print(x * x)


def search():
    todo, rates, early, final = list(RATES), {}, {}, {}
    with gpuyard.ApplicationMaster() as am:
        am.ask(AT_ONCE, name="trial", gpus=1)
        while am.waiting or am.containers:
            for kind, container in am.poll(timeout=0.2):
                if kind == "granted":
                    rates[container] = rate = todo.pop(0)
                    container.start([sys.executable, "early_stopping.py", rate], files=[__file__])
                elif kind == "completed":
                    if container.exit_code == 0:
                        final[rates[container]] = float(container.logs().split()[-1])
                    am.ask(int(len(todo) > am.waiting), name="trial", gpus=1)
                    am.report(progress=1 - (len(todo) + len(am.containers)) / len(RATES))

            # The median rule: a trial that is behind most of those before it is stopped.
            for container in am.containers.values():
                rate, losses = rates[container], container.logs().split()
                if rate not in early and len(losses) > JUDGED_AT:
                    early[rate] = float(losses[JUDGED_AT])
                    if early[rate] > statistics.median(early.values()):
                        print(f"stopping {rate}, with loss {early[rate]:.3g}")
                        container.stop()

        best = min(final, key=final.get)
        print(f"best rate: {best}")
        am.finish("FINISHED", f"the best rate is {best}, with loss {final[best]:.3g}")


trial(float(sys.argv[1])) if sys.argv[1:] else search()
