"""The worker groups that a config needs, and how many pods each has.

KubeRay passes no change of a group's bounds to a running cluster, and starts a second cluster unless new groups come
last. So a service's bounds are wide and the same for any config, and its groups keep their order.
"""

import math
import re
from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

from nemoserve.config import IngressArgs, ModelArgs
from nemoserve.errors import ConfigError
from nemoserve_ray.kubernetes.shapes import INGRESS_POD, PodShape, devices_used, pod_shape

# Ray's autoscaler adds a pod only for a replica that waits, so the models' own `max_replicas` are the real limit.
_MOST_PODS = 1000
_LONGEST_NAME = 63  # KubeRay puts it in a label.
_RESOURCE_NAME = re.compile(r"[\w.:/-]+")  # KubeRay puts it in a shell command.
_ROUNDING = 1e-6


class Group(NamedTuple):
    shape: PodShape
    at_start: int
    fewest: int
    most: int


def service_groups(models: Collection[ModelArgs], ingress: IngressArgs, deployed: Sequence[PodShape]) -> list[Group]:
    """Those that are `deployed` stay where they are, even with no model left. New ones follow in the config's order."""
    needed = [] if ingress.on_head else [INGRESS_POD]
    needed += [pod_shape(args) for args in models]
    shapes = list(dict.fromkeys([*deployed, *needed]))
    _check_names(shapes)
    _check_resources(needed)
    groups = []
    for shape in shapes:
        users = [args for args in models if pod_shape(args) == shape]
        at_start = _pods(share for args in users for share in _shares(args) * args.autoscaling.min_replicas)
        if shape == INGRESS_POD and not ingress.on_head:
            at_start = math.ceil(ingress.autoscaling.min_replicas / INGRESS_POD.devices)
        # Twice, since a replica's successor starts before it stops.
        most = 2 * sum(len(_shares(args)) * args.autoscaling.most_replicas for args in users)
        groups.append(Group(shape, at_start, fewest=0, most=max(most, _MOST_PODS)))
    return groups


def job_groups(models: Iterable[ModelArgs]) -> list[Group]:
    """The models take turns, and each takes the replicas that are there when it starts."""
    sizes: dict[PodShape, int] = {}
    for args in models:
        shape = pod_shape(args, take_turns=True)
        sizes[shape] = max(sizes.get(shape, 0), _pods(_shares(args) * args.autoscaling.most_replicas))
    _check_names(sizes)
    _check_resources(sizes)
    return [Group(shape, pods, pods, pods) for shape, pods in sizes.items()]


def _shares(args: ModelArgs) -> list[float]:
    """How much one replica takes of each of its pods."""
    shape = pod_shape(args)
    return [devices_used(args) / shape.devices] * (args.workers // shape.workers)


def _pods(shares: Iterable[float]) -> int:
    """How many hold these shares of a pod, by first fit."""
    loads: list[float] = []
    for share in sorted(shares, reverse=True):
        for index, load in enumerate(loads):
            if load + share <= 1 + _ROUNDING:
                loads[index] += share
                break
        else:
            loads.append(share)
    return len(loads)


def _check_names(shapes: Collection[PodShape]) -> None:
    names = [shape.name for shape in shapes]
    for name in names:
        if names.count(name) > 1:
            raise ConfigError(
                f"Two kinds of pod would both be named {name}. "
                "Spell each `accelerator_type` and `node_resource` in one way throughout."
            )
        if len(name) > _LONGEST_NAME:
            raise ConfigError(f"The worker group {name} has too long a name. Shorten its `node_resource`.")


def _check_resources(shapes: Iterable[PodShape]) -> None:
    owners: dict[str, PodShape] = {}
    for shape in shapes:
        if not _RESOURCE_NAME.fullmatch(shape.resource):
            raise ConfigError(f"node_resource: {shape.resource!r} must be made of letters, digits and `._-:/`.")
        owner = owners.setdefault(shape.resource, shape)
        if owner != shape:
            raise ConfigError(
                f"node_resource: the worker groups {owner.name} and {shape.name} would both have {shape.resource!r}, "
                "so one's model could take the other's pod. Give each its own name, or remove the key."
            )
