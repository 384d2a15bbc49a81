#!/usr/bin/env python3
"""Lists Intel GPUs with xpu-smi. Each address is a whole card."""

import json
import subprocess
import sys

if __name__ == "__main__":
    try:
        listing = json.loads(subprocess.check_output(["xpu-smi", "discovery", "-j"]))
        gpus = [
            {
                "address": str(card["device_id"]),
                "uuid": card.get("uuid"),
                "model": card.get("device_name"),
                "pci": card.get("pci_bdf_address"),
                "vendor": "intel",
            }
            for card in listing["device_list"]
            if card.get("device_type", "GPU") == "GPU"
        ]
    except (OSError, ValueError, KeyError, subprocess.CalledProcessError) as error:
        sys.exit(f"cannot list GPUs with xpu-smi: {error}")
    print(json.dumps({"name": "gpu", "addresses": [g["address"] for g in gpus], "devices": gpus}))
