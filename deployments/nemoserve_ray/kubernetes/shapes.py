"""Work out the kind of pod that a model needs. Models whose pods would be alike share a worker group."""

import math
import re
from typing import NamedTuple

from nemoserve.config import Device, ModelArgs
from nemoserve.engine.devices import resolve_device
from nemoserve_ray.model.placement import USUAL_DEVICES_PER_NODE, devices_per_worker

_GENERATED_RESOURCE_PREFIX = "nemoserve:"
BASE_SCRATCH_GIB = 20  # For adapters, vLLM's compile cache, and the shards that a conversion has yet to upload.
_WEIGHTS_PER_WORKER_GIB = {"cuda": 70, "cpu": 12, "neuron": 16}


class PodShape(NamedTuple):
    """What each pod of one worker group has. The fields' names are stored in a RayService's annotation."""

    device: Device
    devices: int  # How many GPUs, Neuron cores or CPUs the pod has.
    workers: int  # How many of one replica's vLLM workers run in the pod.
    accelerator_type: str | None = None
    # Whether models take fractions of its devices. Those need pods of their own, because Ray spreads fractions over
    # all the pods that they may use, and would leave no whole device free.
    shared: bool = False
    node_resource: str | None = None  # The model's `node_resource`, if the user gave one.
    scratch_gib: int = 0  # The room on its own disk for models from a bucket. It is 0 where the cache is a volume.

    @property
    def group_name(self) -> str:
        """The name of the worker group, such as `cuda-8` or `cpu-4-for-2`."""
        if not self.workers:
            return "ingress"
        parts = [self.accelerator_type or self.device, str(self.devices)]
        if self.device == "cpu":
            parts.append(f"for-{self.workers}")
        if self.shared:
            parts.append("shared")
        if self.node_resource:
            parts.append(self.node_resource)
        if self.scratch_gib:
            parts.append(f"disk{self.scratch_gib}")
        return re.sub(r"[^a-z0-9]+", "-", "-".join(parts).lower()).strip("-")

    @property
    def ray_resource(self) -> str:
        """The custom Ray resource that only this group's pods offer, and only this group's models ask for."""
        return self.node_resource or _GENERATED_RESOURCE_PREFIX + self.group_name


INGRESS_POD = PodShape("cpu", devices=4, workers=0)


def pod_shape(args: ModelArgs, *, take_turns: bool = False) -> PodShape:
    """The pod that a model needs. Models that `take_turns`, as those of a batch do, never share a device."""
    device = resolve_device(args)
    devices_used = devices_used_per_pod(args)
    whole_devices = math.ceil(devices_used)
    # A config that has been through `nemoserve manifest` before has a `node_resource` that is not the user's.
    resource_is_generated = (args.node_resource or "").startswith(_GENERATED_RESOURCE_PREFIX)
    return PodShape(
        device=device,
        devices=whole_devices,
        workers=workers_per_pod(args),
        accelerator_type=None if device == "cpu" else args.accelerator_type,
        shared=devices_used < whole_devices and not take_turns,
        node_resource=None if resource_is_generated else args.node_resource,
        scratch_gib=_scratch_gib(args) if has_cache_in_a_bucket(args) else 0,
    )


def has_cache_in_a_bucket(args: ModelArgs) -> bool:
    return "://" in (args.cache_dir or "")


def _scratch_gib(args: ModelArgs) -> int:
    """Each pod fetches the whole model. Its size is not known here, but it has to fit in the workers."""
    growth = 2 if args.quantization else 1  # The weights are stored in 16 bits.
    versions = 2 if args.follow else 1  # The next is fetched while the present one is served.
    return BASE_SCRATCH_GIB + versions * growth * args.workers * _WEIGHTS_PER_WORKER_GIB[resolve_device(args)]


def devices_used_per_pod(args: ModelArgs) -> float:
    """How many devices one replica uses in each of its pods. It may be a fraction."""
    return workers_per_pod(args) * devices_per_worker(args, resolve_device(args))


def workers_per_pod(args: ModelArgs) -> int:
    """A pod holds the workers of one pipeline stage, or the largest equal part of them that fits on a node."""
    workers_per_stage = args.tensor_parallel_size
    if args.device == "neuron":
        return workers_per_stage
    devices_per_node = args.devices_per_node or USUAL_DEVICES_PER_NODE
    return max(size for size in range(1, devices_per_node + 1) if workers_per_stage % size == 0)
