"""Runs a shell command in N containers, and replaces those that the cluster loses.

gpuyard submit --deploy-mode cluster examples/distributed_shell.py -n 4 --gpus 1 'nvidia-smi -L'
python examples/distributed_shell.py -n 4 hostname      # the same, run from this machine

With --conf gpuyard.app.keepContainers=true, the commands outlast a crash of this program.
"""

import argparse

import gpuyard

parser = argparse.ArgumentParser()
parser.add_argument("-n", type=int, default=2)
parser.add_argument("--gpus", default="0")
parser.add_argument("command")
args = parser.parse_args()

with gpuyard.ApplicationMaster() as am:
    # After a crash, the containers of the last attempt count too.
    codes = [each.exit_code for each in am.completed_before if each.cause == "exit"]
    am.ask(args.n - len(codes) - len(am.containers), gpus=args.gpus)

    for kind, container in am.events():
        if kind == "granted":
            container.start(["sh", "-c", args.command])
        elif kind == "completed" and container.cause in ("lost", "preempted", "expired", "stopped"):
            am.ask(1, gpus=args.gpus)
        elif kind == "completed":
            output = container.logs() + container.logs("stderr")
            print(f"{container.id} on {container.worker}: {output.rstrip()}")
            codes.append(container.exit_code)
            am.report(progress=len(codes) / args.n)

    if failed := sum(code != 0 for code in codes):
        am.finish("FAILED", f"{failed} of {args.n} commands failed")
