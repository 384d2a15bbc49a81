import os, sys, time
import gpuyard

conf = {"spark.executor.instances": 1, "spark.executor.cores": 1}
with gpuyard.Context(conf | {"spark.executor.resource.gpu.amount": 1}) as ctx:
    print("sum", sum(ctx.map(abs, [-1, -2, -3])))
    while "hold" in sys.argv and os.path.exists('/srv/gpuyard/hold'):
        time.sleep(0.1)
