"""What is settled before a group waits: its defaults, its shape, and whether it could ever run."""

from msgspec.structs import replace

from gpuyard.master.core.ledger import Node
from gpuyard.master.core.records import Shape
from gpuyard.master.core.state import Cluster
from gpuyard.model import keys
from gpuyard.model.devices import GPU, natural
from gpuyard.model.errors import BadInput, GpuyardError
from gpuyard.model.spec import Ask, Attachment, GroupSpec, Policy, describe_amount
from gpuyard.model.states import Allocation, Hold, WorkerState
from gpuyard.model.units import WHOLE


def with_defaults(cluster: Cluster, group: GroupSpec) -> GroupSpec:
    config, ask = cluster.config, group.ask
    gpus = dict(ask.resources).get(GPU, 0)
    if "cores" in group.unstated:
        ask = replace(ask, millicores=config.millicores_per_gpu * max(1, gpus // WHOLE))
    if "memory" in group.unstated:
        ask = replace(ask, memory_mib=config.memory_mib_per_gpu * gpus // WHOLE)
    if group.program and not ask.millicores:
        raise BadInput(f"group {group.name} runs a program, so it needs some part of a core")
    if not group.program and (group.count != 1 or group.policy is not Policy.DECIDE):
        raise BadInput(f"group {group.name} has no program, so it is one driver's reservation")
    if group.policy is not Policy.REPLACE and group.count != 1:
        raise BadInput(f"group {group.name} decides how the application ends, so its count is 1")
    if group.policy is Policy.REPLACE and group.max_millicores is None:
        group = replace(group, max_millicores=config.default_max_millicores)
    if group.max_millicores is not None and group.max_millicores < ask.millicores:
        raise BadInput(
            f"one {group.name} ({ask}) takes more cores than {keys.CORES_MAX.name} or "
            f"{keys.DEFAULT_CORES.name} allows the whole application"
        )
    return replace(group, ask=ask)


def holders(cluster: Cluster, shape: Shape, alive: bool = False) -> bool:
    """Whether some known worker could hold this shape, were it idle."""
    return any(
        node.emptied().obstacle(shape) is None
        for node in cluster.nodes.values()
        if not alive or node.state is not WorkerState.DEAD
    )


def refuse_impossible(cluster: Cluster, shapes: dict[str, Shape]) -> None:
    """An application needs one container of each of its groups at the same time."""
    if not cluster.nodes:
        return
    for name, shape in shapes.items():
        if not holders(cluster, shape):
            raise GpuyardError(_too_large(cluster, name, shape))
    if len(shapes) == 2 and not _fit_together(cluster, *shapes.values()):
        both = " and ".join(f"one {name} ({shape.ask})" for name, shape in shapes.items())
        raise GpuyardError(
            f"{both} do not fit in this cluster at the same time. {_WAY_FORWARD.capitalize()}"
        )


_WAY_FORWARD = "ask for less, or pass --wait-for-workers if a larger worker will join"


def _fit_together(cluster: Cluster, first: Shape, second: Shape) -> bool:
    for node in cluster.nodes.values():
        trial = node.emptied()
        if trial.obstacle(first) is None:
            trial.hold("", trial.allocate(first))
            others = (other.emptied() for other in cluster.nodes.values() if other is not node)
            if trial.obstacle(second) is None or any(not o.obstacle(second) for o in others):
                return True
    return False


def _too_large(cluster: Cluster, name: str, shape: Shape) -> str:
    ask = shape.ask
    nodes = cluster.nodes_on(shape.host_id) if shape.host_id else list(cluster.nodes.values())
    if not nodes:
        return (
            f"the {name} asks for {ask} on its own host, which has none to give: it runs no "
            "worker, and no device was found there. Use --deploy-mode cluster, or set "
            "spark.driver.resource.NAME.discoveryScript"
        )

    def size(node: Node) -> Ask:
        amounts = [(r, len(node.devices.get(r, ())) * WHOLE) for r, _ in ask.resources]
        return Ask(node.offer.millicores, node.offer.memory_mib, tuple(amounts))

    def likeness(node: Node) -> tuple[int, list[int], int, int]:
        has = size(node)
        wanted = [ask.millicores, ask.memory_mib, *dict(ask.resources).values()]
        there = [has.millicores, has.memory_mib, *dict(has.resources).values()]
        lacking = [have for have, want in zip(there, wanted, strict=True) if have < want]
        return -len(lacking), lacking, has.millicores, has.memory_mib

    largest = max(nodes, key=likeness)
    where = " on the driver's host" if shape.host_id else ""
    sliced = any(d.solo for r, n in ask.resources if n > WHOLE for d in largest.devices.get(r, ()))
    remark = " (a MIG slice cannot be combined with another GPU)" if sliced else ""
    if largest.offer.problem:
        remark += f" ({largest.offer.problem})"
    return (
        f"the {name} ({ask}) fits on no worker{where}: the largest, {largest.name}, has "
        f"{size(largest)}{remark}. {_WAY_FORWARD.capitalize()}"
    )


def locate_driver(
    cluster: Cluster, ask: Ask, attachment: Attachment
) -> tuple[Shape, Allocation | None, list[str]]:
    """Where a client-mode driver's devices come from: a shape to reserve, or else its own.

    They are reserved wherever a worker on its host offers them. Its own script narrows the
    choice, and takes it outside the workers only if it lists devices that none of them offers.
    """
    nodes = [n for n in cluster.nodes_on(attachment.host_id) if n.state is not WorkerState.DEAD]
    offered = {(r, d.address) for n in nodes for r, found in n.devices.items() for d in found}
    found = {(r, d.address) for r, listed in attachment.found.items() for d in listed}
    anywhere = Shape(ask, host_id=attachment.host_id)
    narrowed = replace(anywhere, among=frozenset(k for k in found if k[0] in attachment.chosen))
    if any(node.emptied().obstacle(narrowed) is None for node in nodes):
        return narrowed, None, []

    own = found - offered
    taken = {
        (hold.resource, hold.address)
        for other in cluster.unmanaged.get(attachment.host_id, {}).values()
        for hold in other.allocation.holds
    }
    holds = []
    for resource, amount in ask.resources:
        mine = sorted((a for r, a in own if r == resource), key=natural)
        if len(mine) < amount // WHOLE:
            if narrowed.among:
                return anywhere, None, [_SCRIPT_IGNORED]
            if mine and not nodes:
                raise GpuyardError(
                    f"the driver asks for {describe_amount(resource, amount)}, but its host has "
                    f"{len(mine)}. Ask for fewer, or use --deploy-mode cluster"
                )
            return anywhere, None, []
        free = [address for address in mine if (resource, address) not in taken]
        if len(free) < amount // WHOLE:
            raise GpuyardError(
                f"the driver asks for {describe_amount(resource, amount)}, but other drivers on "
                f"{attachment.host} leave {len(free)} of its {len(mine)}. Wait for them to end"
            )
        holds += [Hold(resource, address, WHOLE) for address in free[: amount // WHOLE]]
    return anywhere, Allocation(holds=tuple(holds)), []


_SCRIPT_IGNORED = (
    "the driver's own list of devices overlaps a worker's in part, so it was set aside: "
    "the devices are reserved from the worker"
)
