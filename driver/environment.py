"""The part of the submitter's environment that travels with a job."""

import os
import re
import sys
from collections.abc import Mapping

from gpuyard.model.devices import VISIBILITY_VARIABLES

_STAYS_BEHIND = re.compile(
    "|".join(
        [
            # this host and login
            r"HOSTNAME|TMPDIR|TMP|TEMP|PWD|OLDPWD|SHLVL|_|DISPLAY|WAYLAND_DISPLAY|XAUTHORITY",
            r"XDG_RUNTIME_DIR|XDG_SESSION_.*|DBUS_.*|SSH_.*|KRB5CCNAME|TMUX.*|STY",
            # another scheduler's job, or a rank in one
            r"SLURM_.*|SLURMD_.*|PBS_.*|OMPI_COMM_.*|PMIX?_.*|PET_.*|TORCHELASTIC_.*",
            r"(LOCAL_|GROUP_|NODE_|ROLE_)?(RANK|WORLD_SIZE)|MASTER_ADDR|MASTER_PORT",
            # devices
            *VISIBILITY_VARIABLES,
            r"NVIDIA_VISIBLE_DEVICES|GPU_DEVICE_ORDINAL|HABANA_VISIBLE_.*|TPU_VISIBLE_.*",
            # our own credentials and identity
            r"GPUYARD_(HOME|MASTER|TOKEN|APP_ID|CONTAINER_ID|WORKER|HOST|ATTEMPT|RANK|INDEX|PORT)",
            r"GPUYARD_(NODES|FILES|DEVICES|DRIVER_OF|DRIVER_TOKEN)",
        ]
    )
)

LIKE_WORKERS = sys.platform == "linux"
"""Paths and variables from another operating system would mean nothing on a worker."""


def for_job(extra: Mapping[str, object], clean: bool) -> dict[bytes, bytes]:
    inherited = os.environ if LIKE_WORKERS and not clean else {}
    env = {name: value for name, value in inherited.items() if not _STAYS_BEHIND.fullmatch(name)}
    env |= {name: str(value) for name, value in extra.items()}
    return {os.fsencode(name): os.fsencode(value) for name, value in env.items() if name}
