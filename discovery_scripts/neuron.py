#!/usr/bin/env python3
"""Lists AWS Neuron cores with neuron-ls, as the resource `neuron`. Each address is one core."""

from __future__ import annotations

import json
import subprocess
import sys
from typing import Any


def cores() -> list[dict[str, Any]]:
    found: list[dict[str, Any]] = []
    for chip in json.loads(subprocess.check_output(["neuron-ls", "-j"])):
        count, numa_node = chip["nc_count"], int(chip.get("numa_node", -1))
        for core in chip.get("neuroncore_ids") or range(len(found), len(found) + count):
            found.append(
                {
                    "address": str(core),
                    "uuid": f"neuron-{chip['bdf']}-{core}",  # Made up, and unique on this host.
                    "pci": chip["bdf"],
                    "memory_mib": chip["memory_size"] // count >> 20,
                    "numa_node": numa_node if numa_node >= 0 else None,
                    "vendor": "neuron",
                    "contiguous": True,
                }
            )
    return found


if __name__ == "__main__":
    try:
        listed = cores()
    except (OSError, ValueError, KeyError, subprocess.CalledProcessError) as error:
        sys.exit(f"cannot list cores with neuron-ls: {error}")
    names = [core["address"] for core in listed]
    print(json.dumps({"name": "neuron", "addresses": names, "devices": listed}))
