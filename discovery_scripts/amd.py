#!/usr/bin/env python3
"""Lists AMD GPUs with amd-smi, or with rocm-smi on older installations."""

from __future__ import annotations

import json
import shutil
import subprocess
import sys
from typing import Any


def tool(*argv: str) -> Any:
    return json.loads(subprocess.run(argv, stdout=subprocess.PIPE, check=True).stdout)


def known(value: object) -> str | None:
    return None if value in (None, "", "N/A") else str(value)


def from_amd_smi() -> list[dict[str, Any]]:
    listing = tool("amd-smi", "list", "--json")
    found = []
    for gpu in listing["gpu_data"] if isinstance(listing, dict) else listing:
        uuid, partition = known(gpu.get("uuid")), known(gpu.get("partition_id"))
        if uuid and partition not in (None, "0"):  # A card's partitions can share one UUID.
            uuid = f"{uuid}.{partition}"
        found.append({"address": str(gpu["gpu"]), "uuid": uuid, "pci": known(gpu.get("bdf"))})
    return found


def from_rocm_smi() -> list[dict[str, Any]]:
    shown = ("--showproductname", "--showbus", "--showuniqueid", "--showmeminfo", "vram")
    found = []
    for name, fields in tool("rocm-smi", *shown, "--json").items():
        if name.startswith("card"):
            card = {key.lower(): known(value) for key, value in fields.items()}
            size = card.get("vram total memory (b)")
            found.append(
                {
                    "address": name[len("card") :],
                    "uuid": card.get("unique id"),
                    "model": card.get("card series"),
                    "pci": card.get("pci bus"),
                    "memory_mib": int(size) >> 20 if size else None,
                }
            )
    return found


if __name__ == "__main__":
    try:
        listed = from_amd_smi() if shutil.which("amd-smi") else from_rocm_smi()
    except (OSError, ValueError, KeyError, subprocess.CalledProcessError) as error:
        sys.exit(f"cannot list GPUs with amd-smi or rocm-smi: {error}")
    gpus = [{**gpu, "vendor": "amd"} for gpu in listed]
    print(json.dumps({"name": "gpu", "addresses": [g["address"] for g in gpus], "devices": gpus}))
