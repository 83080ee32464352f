"""What a manifest is made from besides the serve config: the flags of `nemoserve manifest`, and the volumes."""

import posixpath
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from importlib.metadata import version
from pathlib import PurePosixPath
from typing import NamedTuple

from nemoserve.config import Device

Note = Callable[[str], None]
"""Tells the user of a setting that the manifest changes, or cannot follow."""

# Where the default volumes are mounted in each pod.
CHECKPOINTS_MOUNT = PurePosixPath("/checkpoints")
ADAPTERS_MOUNT = PurePosixPath("/adapters")
CACHE_MOUNT = PurePosixPath("/cache")
SCRATCH_MOUNT = PurePosixPath("/scratch")  # A pod's own disk, where the cache is in a bucket.


class Volume(NamedTuple):
    """A PersistentVolumeClaim, and where each pod mounts it."""

    claim: str
    path: PurePosixPath
    read_only: bool = False


_DEFAULT_VOLUMES = (
    Volume("nemoserve-checkpoints", CHECKPOINTS_MOUNT, read_only=True),
    Volume("nemoserve-adapters", ADAPTERS_MOUNT),
    Volume("nemoserve-cache", CACHE_MOUNT),
)


@dataclass(frozen=True)
class ManifestSettings:
    """The choices about the Kubernetes cluster that a serve config has no place for."""

    name: str = "nemoserve"
    namespace: str | None = None
    image: str = field(default_factory=lambda: f"nemoserve:{version('nemoserve')}")
    device: Device = "cuda"  # For `device: auto`, which would otherwise follow what is installed on this machine.
    service_account: str | None = None
    keys_secret: str = "nemoserve-keys"  # The Secret that holds the API keys, and Redis's password.
    secrets: Sequence[str] = ()  # Secrets whose keys become environment variables of every pod.
    node_selector: Mapping[str, str] = field(default_factory=dict)
    tolerations: Sequence[Mapping[str, str]] = ()
    resources: Mapping[str, str] = field(default_factory=dict)  # What each worker pod asks for, over the defaults.
    claims: Sequence[Volume] = ()  # The user's own volumes.
    redis: str | None = None  # The address of a Redis, with which the cluster survives the loss of its head.
    in_place: bool = False  # Whether KubeRay must never start a second cluster to upgrade the first.
    default_volumes: Collection[PurePosixPath] = (CHECKPOINTS_MOUNT, ADAPTERS_MOUNT, CACHE_MOUNT)  # Those to mount.
    bucket_schemes: Collection[str] = ()  # Such as "s3", for each store in which a model has its cache.

    @property
    def volumes(self) -> list[Volume]:
        """All that the pods mount. Of two volumes at one path, the later replaces the earlier."""
        defaults = [volume for volume in _DEFAULT_VOLUMES if volume.path in self.default_volumes]
        by_path = {volume.path: volume for volume in (*defaults, *self.claims)}
        return list(by_path.values())

    def volume_of(self, path: str) -> Volume | None:
        """The volume that `path` is on in a pod, if any. Where mounts are nested, that is the innermost."""
        normalized = PurePosixPath(posixpath.normpath(path))
        enclosing = [volume for volume in self.volumes if normalized.is_relative_to(volume.path)]
        return max(enclosing, key=lambda volume: len(volume.path.parts), default=None)
