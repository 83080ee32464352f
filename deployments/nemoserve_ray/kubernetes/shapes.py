"""The kind of pod that a model needs. Models whose pods would be alike share a worker group."""

import math
import re
from typing import NamedTuple

from nemoserve.config import Device, ModelArgs
from nemoserve.engine.devices import resolve_device
from nemoserve_ray.model.placement import USUAL_DEVICES_PER_NODE, devices_a_worker

_OWN_RESOURCES = "nemoserve:"


class PodShape(NamedTuple):
    device: Device
    devices: int  # GPUs, Neuron cores or CPUs.
    workers: int
    accelerator_type: str | None = None
    # Ray spreads shares of a device over all the pods that they may use, and would leave no whole one free.
    shared: bool = False
    node_resource: str | None = None  # The user's own.

    @property
    def name(self) -> str:
        """Of the worker group."""
        if not self.workers:
            return "ingress"
        parts = [self.accelerator_type or self.device, str(self.devices)]
        if self.device == "cpu":
            parts.append(f"for-{self.workers}")
        if self.shared:
            parts.append("shared")
        if self.node_resource:
            parts.append(self.node_resource)
        return re.sub(r"[^a-z0-9]+", "-", "-".join(parts).lower()).strip("-")

    @property
    def resource(self) -> str:
        """Only this group's pods offer it to Ray, and only this group's models ask for it."""
        return self.node_resource or _OWN_RESOURCES + self.name


INGRESS_POD = PodShape("cpu", devices=4, workers=0)


def pod_shape(args: ModelArgs, *, take_turns: bool = False) -> PodShape:
    """Models that take turns, as those of a batch do, cannot split each other's devices."""
    device, workers = resolve_device(args), workers_per_pod(args)
    used = devices_used(args)
    written_by_us = (args.node_resource or "").startswith(_OWN_RESOURCES)
    return PodShape(
        device,
        math.ceil(used),
        workers,
        accelerator_type=None if device == "cpu" else args.accelerator_type,
        shared=used < math.ceil(used) and not take_turns,
        node_resource=None if written_by_us else args.node_resource,
    )


def devices_used(args: ModelArgs) -> float:
    """By one replica, in each of its pods."""
    return workers_per_pod(args) * devices_a_worker(args, resolve_device(args))


def workers_per_pod(args: ModelArgs) -> int:
    """A pipeline stage, or the largest even part of one that a node holds."""
    tp = args.tensor_parallel_size
    if args.device == "neuron":
        return tp
    return max(size for size in range(1, (args.devices_per_node or USUAL_DEVICES_PER_NODE) + 1) if tp % size == 0)
