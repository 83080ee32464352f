"""What a manifest takes besides the serve config."""

import posixpath
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from importlib.metadata import version
from pathlib import PurePosixPath
from typing import Any, NamedTuple

from nemoserve.config import Device

Json = dict[str, Any]
Note = Callable[[str], None]  # Tells the user of a setting that the manifest changes, or cannot follow.

CHECKPOINTS, ADAPTERS, CACHE = map(PurePosixPath, ("/checkpoints", "/adapters", "/cache"))


class Volume(NamedTuple):
    claim: str
    path: PurePosixPath
    read_only: bool = False


@dataclass(frozen=True)
class ManifestSettings:
    name: str = "nemoserve"
    namespace: str | None = None
    image: str = field(default_factory=lambda: f"nemoserve:{version('nemoserve')}")
    device: Device = "cuda"  # For `device: auto`, which would follow what is installed here.
    service_account: str | None = None
    keys_secret: str = "nemoserve-keys"
    secrets: Sequence[str] = ()
    node_selector: Mapping[str, str] = field(default_factory=dict)
    tolerations: Sequence[Mapping[str, Any]] = ()
    resources: Mapping[str, str] = field(default_factory=dict)  # Of each worker pod, over the defaults.
    claims: Sequence[Volume] = ()
    redis: str | None = None
    in_place: bool = False
    default_volumes: bool = True

    @property
    def volumes(self) -> list[Volume]:
        defaults = (
            Volume("nemoserve-checkpoints", CHECKPOINTS, read_only=True),
            Volume("nemoserve-adapters", ADAPTERS),
            Volume("nemoserve-cache", CACHE),
        )
        volumes = (*defaults, *self.claims) if self.default_volumes else self.claims
        return list({volume.path: volume for volume in volumes}.values())

    def volume_of(self, path: str) -> Volume | None:
        plain = PurePosixPath(posixpath.normpath(path))
        holders = [volume for volume in self.volumes if plain.is_relative_to(volume.path)]
        return max(holders, key=lambda volume: len(volume.path.parts), default=None)
