#!/usr/bin/env python3
"""Lists simulated GPUs, for trying things out. GPUYARD_SIMULATED_GPUS sets how many (default 8)."""

import json
import os
import sys

if __name__ == "__main__":
    count = os.environ.get("GPUYARD_SIMULATED_GPUS", "8").strip()
    if not count.isdecimal():
        sys.exit(f"GPUYARD_SIMULATED_GPUS is {count!r}, which is not a number")
    names = [str(number) for number in range(int(count))]
    facts = [{"address": name, "model": "Simulated GPU", "simulated": True} for name in names]
    print(json.dumps({"name": "gpu", "addresses": names, "devices": facts}))
