"""Which groups want more containers. They wait by shape, so one misfit rules out all alike."""

import sys

from msgspec.structs import replace

from gpuyard.master.core.state import Cluster, Group
from gpuyard.master.core.timers import Alarm
from gpuyard.model.spec import DRIVER, Policy

UNLIMITED = sys.maxsize


def millicores_left(group: Group) -> int:
    limit = group.spec.max_millicores
    return UNLIMITED if limit is None else limit - group.millicores


def missing(group: Group) -> int:
    """How many more containers the group may have."""
    if group.app.record.verdict or millicores_left(group) < group.spec.ask.millicores:
        return 0
    target = group.progress.target
    return UNLIMITED if target is None else max(0, target - len(group.active))


def held_back(cluster: Cluster, group: Group) -> str | None:
    """Why a group that lacks containers is not offered any, whatever is free."""
    if (until := cluster.timers.get(Alarm.BACKOFF_OVER, group.key)) is not None:
        return f"starts again in {until - cluster.now:.0f} s; {group.progress.last_failure}"
    driver = group.app.groups.get(DRIVER)
    if group.spec.policy is Policy.REPLACE and driver and not driver.active:
        return "waits for the driver"
    return None


def reconsider(cluster: Cluster, group: Group) -> None:
    """Call after anything that may change what a group wants."""
    wants = missing(group) and not held_back(cluster, group)
    if group in cluster.waiting.get(group.shape, ()):
        if wants and group.shape.unfit == group.progress.unfit:
            return
        del cluster.waiting[group.shape][group]
        if not cluster.waiting[group.shape]:
            del cluster.waiting[group.shape]
    if group.shape.unfit != group.progress.unfit:
        group.shape = replace(group.shape, unfit=group.progress.unfit)
    if wants:
        cluster.waiting.setdefault(group.shape, {})[group] = None
        cluster.worth_scheduling = True
