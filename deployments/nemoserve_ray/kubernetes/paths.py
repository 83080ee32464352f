"""Rewrite the paths in a model's `args` that exist only on the user's machine to be on the pods' volumes."""

import os
from collections.abc import Collection, Sequence
from dataclasses import replace
from pathlib import PurePosixPath

from nemoserve.config import ModelArgs, parse
from nemoserve.errors import ConfigError
from nemoserve.json_types import JsonObject
from nemoserve.storage.hub import parse_hub_path
from nemoserve_ray.kubernetes.cautions import strings_in
from nemoserve_ray.kubernetes.settings import ADAPTERS_MOUNT, CACHE_MOUNT, CHECKPOINTS_MOUNT, ManifestSettings, Note
from nemoserve_ray.kubernetes.shapes import has_cache_in_a_bucket

_FOLDER_IN_THE_IMAGE = "examples/"


def with_paths_on_volumes(name: str, user_args: JsonObject, settings: ManifestSettings, note: Note) -> JsonObject:
    """Return the `args` of the model `name`, with each path one that a pod can reach. No file is copied."""

    def relocated(location: str, target: PurePosixPath) -> str:
        if _pod_can_reach(location, settings):
            return location
        note(f"{name}: {location} is on no volume, so it is written as {target}. Copy it there, or add --volume.")
        return str(target)

    def on_checkpoints_volume(location: str, subfolder: str = "") -> str:
        file_name = os.path.basename(os.path.abspath(location))
        return relocated(location, CHECKPOINTS_MOUNT / name / subfolder / file_name)

    model = parse(ModelArgs, user_args)
    args = dict(user_args)
    if model.checkpoint:
        args["checkpoint"] = on_checkpoints_volume(model.checkpoint)
    if model.tokenizer:
        args["tokenizer"] = on_checkpoints_volume(model.tokenizer, "tokenizer")
    if model.training_config:
        args["training_config"] = on_checkpoints_volume(model.training_config, "config")
    if model.image_processor:
        args["image_processor"] = on_checkpoints_volume(model.image_processor, "image-processor")
    if model.merge:
        args["merge"] = on_checkpoints_volume(model.merge, "merge")
    if model.adapters:
        args["adapters"] = {
            adapter: on_checkpoints_volume(location, f"adapters/{adapter}")
            for adapter, location in sorted(model.adapters.items())
        }
    if model.adapter_dir:
        args["adapter_dir"] = relocated(model.adapter_dir, ADAPTERS_MOUNT / name)
    if model.cache_dir and not has_cache_in_a_bucket(model):
        volume = settings.volume_of(model.cache_dir)
        if volume is None:
            del args["cache_dir"]
            note(
                f"{name}: cache_dir {model.cache_dir} is on no volume, and all pods must share the cache, so the one "
                f"in {CACHE_MOUNT} is used. To keep yours, add --volume."
            )
        elif volume.read_only:
            raise ConfigError(f"args.cache_dir: {volume.path} is read-only. Choose a folder in {CACHE_MOUNT}.")
    return args


def fitted_to_buckets(
    settings: ManifestSettings, models: Collection[ModelArgs], other_paths: Sequence[str] = ()
) -> ManifestSettings:
    """Where every model has its cache in a bucket, leave out the default volumes that no path is on."""
    schemes = {str(args.cache_dir).partition("://")[0] for args in models if has_cache_in_a_bucket(args)}
    settings = replace(settings, bucket_schemes=schemes)
    if not models or not all(map(has_cache_in_a_bucket, models)):
        return settings
    texts = [*other_paths, *(text for args in models for _, text in strings_in(args.model_dump(), ""))]
    used = {volume.path for volume in map(settings.volume_of, texts) if volume}
    return replace(settings, default_volumes=used)


def _pod_can_reach(location: str, settings: ManifestSettings) -> bool:
    is_remote = "://" in location or parse_hub_path(location) is not None
    is_in_the_image = location.startswith(_FOLDER_IN_THE_IMAGE) and os.path.exists(location)
    return is_remote or is_in_the_image or settings.volume_of(location) is not None
