"""The worker groups that a config's models need. Models whose pods would be alike share one."""

import math
from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from nemoserve.config import Device, ModelArgs
from nemoserve.engine.devices import resolve_device
from nemoserve_ray.kubernetes.config import workers_per_pod
from nemoserve_ray.placement import devices_a_worker


class PodShape(NamedTuple):
    device: Device
    devices: int  # GPUs, Neuron cores or CPUs.
    workers: int
    accelerator_type: str | None


class Group(NamedTuple):
    shape: PodShape
    fewest: int
    most: int


def worker_groups(models: Iterable[ModelArgs]) -> list[Group]:
    shares: dict[PodShape, list[tuple[ModelArgs, list[float]]]] = defaultdict(list)
    for args in models:
        device, workers = resolve_device(args), workers_per_pod(args)
        used = workers * devices_a_worker(args, device)
        shape = PodShape(device, math.ceil(used), workers, None if device == "cpu" else args.accelerator_type)
        shares[shape].append((args, [used / shape.devices] * (args.workers // workers)))
    return [
        Group(
            shape,
            _pods([share for args, each in users for share in each * args.autoscaling.min_replicas]),
            _pods([share for args, each in users for share in each * args.autoscaling.most_replicas]),
        )
        for shape, users in sorted(shares.items(), key=lambda item: str(item[0]))
    ]


def _pods(shares: list[float]) -> int:
    """How many hold these shares of a pod, by first fit."""
    loads: list[float] = []
    for share in sorted((each for each in shares if each < 1), reverse=True):
        index = next((index for index, load in enumerate(loads) if load + share <= 1 + 1e-6), len(loads))
        loads[index : index + 1] = [share + sum(loads[index : index + 1])]
    return len(loads) + shares.count(1)
