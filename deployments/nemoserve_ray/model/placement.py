"""The placement group of one replica, and whether a cluster has room for it.

A placement group is a list of bundles that Ray reserves all at once. Each bundle is a set of resources on one node.
"""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from nemoserve.config import Device, ModelArgs
from nemoserve.json_types import JsonObject

Resources = dict[str, float]  # An amount for each of Ray's resources, such as "GPU".

RESOURCE_NAMES = {"cuda": "GPU", "cpu": "CPU", "neuron": "neuron_cores"}
USUAL_DEVICES_PER_NODE = 8
TOKEN_AMOUNT = 0.001  # Asking for this much of a resource chooses a kind of node without using it up.
_ROUNDING = 1e-6

# For the ingress and the Converters. Elsewhere they would keep a device's node from scaling down, and be lost with it.
ON_THE_HEAD = {"num_cpus": 0, "resources": {"node:__internal_head__": TOKEN_AMOUNT}}


@dataclass(frozen=True)
class Placement:
    """What one replica reserves."""

    bundles: list[Resources]
    strategy: str  # STRICT_PACK puts all the bundles on one node, and PACK on as few as it can.
    replica_resources: Resources  # What the replica's own process takes from the first bundle.
    stage_bundles: bool = False  # Whether each bundle is a whole pipeline stage, and not one worker.

    @property
    def needed(self) -> Resources:
        return total_resources(self.bundles)

    @property
    def actor_options(self) -> JsonObject:
        """Ray's options for the replica's own process."""
        resources = dict(self.replica_resources)
        return {"num_cpus": resources.pop("CPU", 0), "num_gpus": resources.pop("GPU", 0), "resources": resources}

    def fits(self, nodes: Sequence[Resources], copies: int = 1) -> bool:
        """Whether these nodes have room for that many replicas. The bundles are all alike, so counting is exact."""
        parts = self._indivisible_parts()
        room = sum(_times_that_it_fits(parts[0], node) for node in nodes)
        return room >= len(parts) * copies

    def shortage(self, nodes: Sequence[Resources]) -> str:
        """Say what a replica needs, beside what these nodes have."""
        part = self._indivisible_parts()[0]
        layout = "on one node" if part == self.needed else f"with {describe_resources(part)} on each node that it uses"
        in_all = total_resources(nodes)
        available = {name: in_all.get(name, 0) for name in self.needed}
        most_on_a_node = {name: max((node.get(name, 0) for node in nodes), default=0) for name in self.needed}
        return (
            f"a replica needs {describe_resources(self.needed)} {layout}; available: "
            f"{describe_resources(available)}, at most {describe_resources(most_on_a_node)} on one node"
        )

    def _indivisible_parts(self) -> list[Resources]:
        """Each of these must fit on a single node."""
        return [self.needed] if self.strategy == "STRICT_PACK" else self.bundles


def _times_that_it_fits(part: Resources, node: Resources) -> int:
    return min(int(node.get(name, 0) / amount + _ROUNDING) for name, amount in part.items())


def devices_per_worker(args: ModelArgs, device: Device) -> float:
    return {"cuda": args.gpu_fraction, "cpu": args.cpus_per_worker, "neuron": 1}[device]


def plan_placement(args: ModelArgs, device: Device, nodes: Sequence[Resources] = ()) -> Placement:
    """Keep each pipeline stage on one node, wherever a node is large enough for it.

    `nodes` are the cluster's live nodes with all their resources, if they are known.
    """
    resource = RESOURCE_NAMES[device]
    per_worker = devices_per_worker(args, device)
    node_kind = _kind_of_node(args, device)
    tp, pp = args.tensor_parallel_size, args.pipeline_parallel_size

    def bundle(workers: int) -> Resources:
        return {resource: per_worker * workers, **node_kind}

    if args.workers == 1 or device == "neuron":  # The workers are the replica's own subprocesses.
        return Placement([bundle(tp)], "STRICT_PACK", {resource: per_worker * tp})

    suitable_nodes = [node for node in nodes if node_kind.keys() <= node.keys()]
    largest_node = max((node.get(resource, 0) for node in suitable_nodes), default=0)
    workers_per_node = args.devices_per_node or largest_node // per_worker or USUAL_DEVICES_PER_NODE
    stage_fits_a_node = tp <= workers_per_node
    if stage_fits_a_node and tp > 1 and pp > 1:
        return Placement([bundle(tp) for _ in range(pp)], "PACK", {}, stage_bundles=True)
    strategy = "STRICT_PACK" if stage_fits_a_node and pp == 1 else "PACK"
    return Placement([bundle(1) for _ in range(tp * pp)], strategy, {})


def _kind_of_node(args: ModelArgs, device: Device) -> Resources:
    """What each bundle asks for besides its devices, so that it goes only to the nodes that are meant for it."""
    kind = {}
    if args.accelerator_type and device != "cpu":
        kind[f"accelerator_type:{args.accelerator_type}"] = TOKEN_AMOUNT
    if args.node_resource:
        kind[args.node_resource] = TOKEN_AMOUNT
    return kind


def total_resources(parts: Iterable[Resources]) -> Resources:
    amounts: Counter[str] = Counter()
    for part in parts:
        amounts.update(part)
    return {name: round(amount, 4) for name, amount in amounts.items()}


def describe_resources(resources: Resources) -> str:
    return " and ".join(f"{amount:g} {name}" for name, amount in resources.items())
