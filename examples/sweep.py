"""Submits a job for each learning rate, and reports how each ended."""

import sys

import gpuyard

TRIAL = """
import sys
rate, x = float(sys.argv[1]), 10.0
for _ in range(20):
    x -= rate * 2 * x
print(f"loss {x * x:.3g}")
"""

if __name__ == "__main__":
    with gpuyard.connect() as client:
        trials = {
            rate: client.run([sys.executable, "-c", TRIAL, rate], gpus=1, name=f"rate {rate}")
            for rate in ("0.01", "0.1", "0.4")
        }
        for rate, trial in trials.items():
            print(f"rate {rate}: {trial.wait().state}, {trial.logs().strip()}")
