"""Which workers get a group's next containers, and how large those are."""

from collections.abc import Callable

from msgspec.structs import replace

from gpuyard.master.core import demand
from gpuyard.master.core.ledger import Node
from gpuyard.master.core.state import Cluster, Group
from gpuyard.model.devices import GPU
from gpuyard.model.states import Allocation

_SPARK_ORDER: dict[str, Callable[[Node], int]] = {
    "CORES_FREE": lambda node: node.free_millicores,
    "MEMORY_FREE": lambda node: node.free_memory_mib,
    "WORKER_ID": lambda node: 0,
}


def plan(cluster: Cluster, group: Group, candidates: list[Node]) -> list[tuple[Node, Allocation]]:
    """Spark's algorithm, which gpuyard's own placement runs with another order of workers.

    Cores are handed out in steps: one per worker in each round when spreading, or all that fit on
    a worker before the next. A step is a new container, unless the group grows, where it enlarges
    the one that this pass has put on that worker.
    """
    nodes, spread = _ordered(cluster, group, candidates)
    step = group.spec.ask.millicores
    wanted, budget = demand.missing(group), demand.millicores_left(group)
    planned: list[tuple[Node, Allocation]] = []
    growing: dict[Node, int] = {}

    def take_step(node: Node) -> bool:
        nonlocal budget
        if budget < step or node.free_millicores < step:
            return False
        if node in growing:
            at = growing[node]
            so_far = planned[at][1]
            planned[at] = node, replace(so_far, millicores=so_far.millicores + step)
        elif len(planned) < wanted and node.obstacle(group.shape) is None:
            at = len(planned)
            planned.append((node, node.allocate(group.shape)))
            if group.spec.grows:
                growing[node] = at
        else:
            return False
        budget -= step
        node.hold(f"plan-{at}", planned[at][1])
        return True

    if spread:
        while nodes:
            nodes = [node for node in nodes if take_step(node)]
    else:
        for node in nodes:
            while take_step(node):
                pass
    for at, (node, _) in enumerate(planned):
        node.release(f"plan-{at}")
    return planned


def _ordered(cluster: Cluster, group: Group, nodes: list[Node]) -> tuple[list[Node], bool]:
    """The workers, best first, and whether to spread over them."""
    config = cluster.config
    if group.is_cluster_driver and config.spread_drivers is not None:
        nodes = sorted(nodes, key=lambda node: node.name)
        if config.spread_drivers:
            cluster.driver_turn += 1
            return [nodes[cluster.driver_turn % len(nodes)]], False
        return nodes, False
    if config.spark:
        policy = config.spark.policy
        value = _SPARK_ORDER[policy.removesuffix("_DESC").removesuffix("_ASC")]
        nodes = sorted(nodes, key=lambda n: (value(n), n.name), reverse=policy.endswith("_DESC"))
        return nodes, config.spark.spread
    # The tightest fit keeps whole workers free, and CPU-only work away from free GPUs.
    nodes = sorted(nodes, key=lambda n: (n.free_shares(GPU), -n.free_millicores, n.name))
    return nodes, group.spec.grows
