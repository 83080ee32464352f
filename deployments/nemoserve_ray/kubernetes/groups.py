"""Work out the worker groups that a config needs, and how many pods each has.

KubeRay passes no change of a group's bounds to a running cluster, and starts a second cluster unless new groups come
last. So a service's bounds are wide and the same for any config, and its groups keep their order.
"""

import math
import re
from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

from nemoserve.config import IngressArgs, ModelArgs
from nemoserve.errors import ConfigError
from nemoserve_ray.kubernetes.shapes import INGRESS_POD, PodShape, devices_used_per_pod, pod_shape

# Ray's autoscaler adds a pod only for a replica that waits, so the models' own `max_replicas` are the real limit.
_USUAL_MAX_PODS = 1000
_MAX_GROUP_NAME_LENGTH = 63  # KubeRay puts the name in a label.
_SAFE_RESOURCE_NAME = re.compile(r"[\w.:/-]+")  # KubeRay puts the name in a shell command.
_ROUNDING_ERROR = 1e-6


class WorkerGroup(NamedTuple):
    """A set of identical worker pods, which Ray's autoscaler grows and shrinks."""

    shape: PodShape
    initial_pods: int
    min_pods: int
    max_pods: int


def service_groups(
    models: Collection[ModelArgs], ingress: IngressArgs, deployed: Sequence[PodShape]
) -> list[WorkerGroup]:
    """The groups of a RayService.

    Those that are already `deployed` keep their places, even with no model left. New ones follow in the config's order.
    """
    models = [pool for args in models for pool in args.pools]
    needed = [] if ingress.on_head else [INGRESS_POD]
    needed += [pod_shape(args) for args in models]
    shapes = list(dict.fromkeys([*deployed, *needed]))  # Each once, in order.
    _check_group_names(shapes)
    _check_resource_names(needed)
    groups = []
    for shape in shapes:
        its_models = [args for args in models if pod_shape(args) == shape]
        if shape == INGRESS_POD and not ingress.on_head:
            initial_pods = math.ceil(ingress.autoscaling.min_replicas / INGRESS_POD.devices)
        else:
            initial_pods = _initial_pods(its_models)
        groups.append(WorkerGroup(shape, initial_pods, min_pods=0, max_pods=_max_pods(its_models)))
    return groups


def job_groups(models: Iterable[ModelArgs]) -> list[WorkerGroup]:
    """The groups of a RayJob.

    Its models take turns, so a group is as large as the largest of them needs. It has all its pods from the outset,
    because each model takes the replicas that are there when it starts.
    """
    pods_by_shape: dict[PodShape, int] = {}
    for args in models:
        shape = pod_shape(args, take_turns=True)
        pods = _pods_to_hold(_pod_shares(args) * args.autoscaling.effective_max_replicas)
        pods_by_shape[shape] = max(pods_by_shape.get(shape, 0), pods)
    _check_group_names(pods_by_shape)
    _check_resource_names(pods_by_shape)
    return [WorkerGroup(shape, pods, min_pods=pods, max_pods=pods) for shape, pods in pods_by_shape.items()]


def _initial_pods(models: list[ModelArgs]) -> int:
    shares = []
    for args in models:
        shares += _pod_shares(args) * args.autoscaling.min_replicas
    return _pods_to_hold(shares)


def _max_pods(models: list[ModelArgs]) -> int:
    pods_if_none_is_shared = sum(len(_pod_shares(args)) * args.autoscaling.effective_max_replicas for args in models)
    # Twice as many, since a replica's successor starts before it stops.
    return max(2 * pods_if_none_is_shared, _USUAL_MAX_PODS)


def _pod_shares(args: ModelArgs) -> list[float]:
    """For each pod that one replica is on, the fraction of that pod's devices that it takes."""
    shape = pod_shape(args)
    share = devices_used_per_pod(args) / shape.devices
    pods_per_replica = args.workers // shape.workers
    return [share] * pods_per_replica


def _pods_to_hold(shares: Iterable[float]) -> int:
    """How many pods these shares fill, when each goes into the first pod that has room, the largest share first."""
    loads: list[float] = []
    for share in sorted(shares, reverse=True):
        for index, load in enumerate(loads):
            if load + share <= 1 + _ROUNDING_ERROR:
                loads[index] += share
                break
        else:
            loads.append(share)
    return len(loads)


def _check_group_names(shapes: Collection[PodShape]) -> None:
    names = [shape.group_name for shape in shapes]
    for name in names:
        if names.count(name) > 1:
            raise ConfigError(
                f"Two kinds of pod would both be named {name}. "
                "Spell each `accelerator_type` and `node_resource` in one way throughout."
            )
        if len(name) > _MAX_GROUP_NAME_LENGTH:
            raise ConfigError(f"The worker group {name} has too long a name. Shorten its `node_resource`.")


def _check_resource_names(shapes: Iterable[PodShape]) -> None:
    owners: dict[str, PodShape] = {}
    for shape in shapes:
        resource = shape.ray_resource
        if not _SAFE_RESOURCE_NAME.fullmatch(resource):
            raise ConfigError(f"node_resource: {resource!r} must be made of letters, digits and `._-:/`.")
        owner = owners.setdefault(resource, shape)
        if owner != shape:
            raise ConfigError(
                f"node_resource: the worker groups {owner.group_name} and {shape.group_name} would both have "
                f"{resource!r}, so one's model could take the other's pod. Give each its own name, or remove the key."
            )
