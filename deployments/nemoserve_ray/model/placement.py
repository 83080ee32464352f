"""The placement group of one replica, and whether a cluster has room for it."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from nemoserve.config import Device, ModelArgs

Resources = dict[str, float]

RESOURCE_NAMES = {"cuda": "GPU", "cpu": "CPU", "neuron": "neuron_cores"}
USUAL_DEVICES_PER_NODE = 8
TRACE = 0.001  # Ray's way to ask for a kind of node without using it up.
_ROUNDING = 1e-6

# For the ingress and the Converters. Elsewhere they would keep a device's node from scaling down, and be lost with it.
ON_THE_HEAD = {"num_cpus": 0, "resources": {"node:__internal_head__": TRACE}}


@dataclass(frozen=True)
class Placement:
    bundles: list[Resources]
    strategy: str
    replica_resources: Resources  # What the replica's own process takes from the first bundle.
    stage_bundles: bool = False

    @property
    def needed(self) -> Resources:
        return total(self.bundles)

    @property
    def actor_options(self) -> dict[str, Any]:
        """For the replica's own process."""
        resources = dict(self.replica_resources)
        return {"num_cpus": resources.pop("CPU", 0), "num_gpus": resources.pop("GPU", 0), "resources": resources}

    def fits(self, nodes: Sequence[Resources], copies: int = 1) -> bool:
        """Whether these nodes hold that many groups. The bundles are all alike, so first fit is exact."""
        pieces = [self.needed] if self.strategy == "STRICT_PACK" else self.bundles
        room = sum(
            min(int(node.get(name, 0) / amount + _ROUNDING) for name, amount in pieces[0].items()) for node in nodes
        )
        return room >= len(pieces) * copies

    def shortage(self, nodes: Sequence[Resources]) -> str:
        together = self.needed if self.strategy == "STRICT_PACK" else self.bundles[0]
        layout = "on one node" if together == self.needed else f"with {describe(together)} on each node that it uses"
        available = total(nodes)
        most = {name: max((node.get(name, 0) for node in nodes), default=0) for name in self.needed}
        return (
            f"a replica needs {describe(self.needed)} {layout}; available: "
            f"{describe({name: available.get(name, 0) for name in self.needed})}, at most {describe(most)} on one node"
        )


def devices_a_worker(args: ModelArgs, device: Device) -> float:
    return {"cuda": args.gpu_fraction, "cpu": args.cpus_per_worker, "neuron": 1}[device]


def plan_placement(args: ModelArgs, device: Device, nodes: Sequence[Resources] = ()) -> Placement:
    """`nodes` are the cluster's live nodes with all that they have, if it is known."""
    resource = RESOURCE_NAMES[device]
    each = devices_a_worker(args, device)
    kind = _kind_of_node(args, device)
    tp, pp = args.tensor_parallel_size, args.pipeline_parallel_size

    def bundle(workers: int) -> Resources:
        return {resource: each * workers, **kind}

    if args.workers == 1 or device == "neuron":  # The workers are the replica's own subprocesses.
        return Placement([bundle(tp)], "STRICT_PACK", {resource: each * tp})
    largest = max((node.get(resource, 0) for node in nodes if kind.keys() <= node.keys()), default=0)
    stage_fits = tp <= (args.devices_per_node or largest // each or USUAL_DEVICES_PER_NODE)
    if stage_fits and tp > 1 and pp > 1:
        return Placement([bundle(tp) for _ in range(pp)], "PACK", {}, stage_bundles=True)
    return Placement([bundle(1) for _ in range(tp * pp)], "STRICT_PACK" if stage_fits and pp == 1 else "PACK", {})


def _kind_of_node(args: ModelArgs, device: Device) -> Resources:
    """What each bundle asks for besides its devices, so that it goes only to the nodes that are meant for it."""
    kind = {}
    if args.accelerator_type and device != "cpu":
        kind[f"accelerator_type:{args.accelerator_type}"] = TRACE
    if args.node_resource:
        kind[args.node_resource] = TRACE
    return kind


def total(parts: Iterable[Resources]) -> Resources:
    amounts: Counter[str] = Counter()
    for part in parts:
        amounts.update(part)
    return {name: round(amount, 4) for name, amount in amounts.items()}


def describe(resources: Resources) -> str:
    return " and ".join(f"{amount:g} {name}" for name, amount in resources.items())
