"""Decides where a client-mode driver's devices come from."""

from msgspec.structs import replace

from gpuyard.model.devices import natural
from gpuyard.model.errors import GpuyardError
from gpuyard.model.spec import Ask, Attachment, describe_amount
from gpuyard.model.states import Allocation, Hold, WorkerState
from gpuyard.model.units import WHOLE

from ..resources.fit import Shape
from ..state import Cluster


def locate_driver(
    cluster: Cluster, ask: Ask, attachment: Attachment
) -> tuple[Shape, Allocation | None, list[str]]:
    """Returns the shape to reserve, the driver's own devices if it uses those, and any warnings.

    The devices are reserved from a worker on the driver's host if one offers them. The driver's
    discovery script narrows the choice. Only devices that no worker offers are used as its own.
    """
    workers = [w for w in cluster.workers_on(attachment.host_id) if w.state is not WorkerState.DEAD]
    offered = {(r, d.address) for w in workers for r, found in w.devices.items() for d in found}
    found = {(r, d.address) for r, listed in attachment.found.items() for d in listed}
    on_host = Shape(ask, host_id=attachment.host_id)
    narrowed = replace(on_host, among=frozenset(k for k in found if k[0] in attachment.chosen))
    if any(worker.pick(worker.hardware.empty, narrowed) is not None for worker in workers):
        return narrowed, None, []

    own = found - offered
    drivers = cluster.unmanaged.get(attachment.host_id, {}).values()
    taken = {(hold.resource, hold.address) for each in drivers for hold in each.allocation.holds}
    holds = []
    for resource, amount in ask.resources:
        mine = sorted((a for r, a in own if r == resource), key=natural)
        if len(mine) < amount // WHOLE:
            if narrowed.among:
                return on_host, None, [_SCRIPT_IGNORED]
            if mine and not workers:
                raise GpuyardError(
                    f"the driver asks for {describe_amount(resource, amount)}, but its host has "
                    f"{len(mine)}. Ask for fewer, or use --deploy-mode cluster"
                )
            return on_host, None, []
        free = [address for address in mine if (resource, address) not in taken]
        if len(free) < amount // WHOLE:
            raise GpuyardError(
                f"the driver asks for {describe_amount(resource, amount)}, but other drivers on "
                f"{attachment.host} leave {len(free)} of its {len(mine)}. Wait for them to end"
            )
        holds += [Hold(resource, address, WHOLE) for address in free[: amount // WHOLE]]
    return on_host, Allocation(holds=tuple(holds)), []


_SCRIPT_IGNORED = (
    "the driver's list of devices is ignored, as a worker offers only some of them: "
    "the devices are reserved from the worker"
)
