import os, sys
import gpuyard

held = "hold" in sys.argv and os.path.exists('/srv/gpuyard/hold')
with gpuyard.ApplicationMaster(tracking_url="http://head/progress") as am:
    am.report(0.5)
    am.ask(3 if held else 1, name="trainer", gpus=0.5, prefer=["w1"])
    scripts = ["echo trained", 'while [ -e /srv/gpuyard/hold ]; do sleep 0.1; done']
    for kind, container in am.events():
        if kind == "granted" and scripts:  # a third grant stays unused
            container.start(["sh", "-c", scripts.pop(0)], clean_env=True)
