"""What tells one version of a model from another, and what two must share for a replica to swap between them."""

from pathlib import Path

from nemoserve.checkpoint.runs import position_of
from nemoserve.checkpoint.source import CheckpointSource
from nemoserve.checkpoint.steps import step_of
from nemoserve.config import ModelArgs
from nemoserve.conversion.cache import PreparedModel
from nemoserve.conversion.caches import model_files
from nemoserve.conversion.manifest import Manifest, digest_of, manifest_in
from nemoserve.conversion.version_records import Version
from nemoserve.storage.blobs import stamps
from nemoserve.storage.sealed_folders import require_seal

_ID_DIGITS = 10
_MAX_DIFFERENCES_NAMED = 5
_SHARD_INDEX = "model.safetensors.index.json"
_CONVERSION_KEYS = {
    "checkpoint",
    "model_type",
    "tokenizer",
    "training_config",
    "overrides",
    "image_processor",
    "merge",
}


def record_key(name: str, args: ModelArgs) -> str:
    """A model that is pointed at another run, or converted otherwise, starts a new record."""
    return digest_of([name, args.model_dump(include=_CONVERSION_KEYS, exclude_defaults=True)])


def lineage_of(name: str, args: ModelArgs, layout: str) -> str:
    """It is equal for replicas that can take each other's versions."""
    return digest_of([record_key(name, args), args.cache_dir, layout])


def version_of(source: CheckpointSource, prepared: PreparedModel) -> Version:
    version = _describe(source, step_of(source.name, source.content), content_of(prepared.folder, prepared.url))
    version.model = prepared.cache_name
    return version


def refused_version(source: CheckpointSource, error: str) -> Version:
    version = _describe(source, step_of(source.name, source.content), files_digest(source))
    version.error = error
    return version


def _describe(source: CheckpointSource, step: int | None, content: object) -> Version:
    digits = digest_of(content)[:_ID_DIGITS]
    return Version(
        id=digits if step is None else f"{step}-{digits}",
        checkpoint=source.name,
        step=step,
        position=position_in_run(source, step),
        files=files_digest(source),
    )


def position_in_run(source: CheckpointSource, step: int | None) -> list[int] | None:
    position = position_of(Path(source.name).name)
    return None if position is None else [*position, step or 0]


def files_digest(source: CheckpointSource) -> str:
    return digest_of(stamps(source.content))


def content_of(folder: Path, url: str | None) -> object:
    """The digests of a model's files where its manifest has them all, and else their sizes and times."""
    manifest = manifest_in(model_files(folder, url))
    if manifest and all(tensor["blake3"] for tensor in manifest["tensors"].values()):
        return [manifest["tensors"], manifest["files"]]
    if url:
        return require_seal(url)["files"]
    files = [file for file in folder.iterdir() if file.is_file()]
    return sorted((file.name, file.stat().st_size, file.stat().st_mtime_ns) for file in files)


def layout_of(model: PreparedModel) -> str:
    """A digest of all that vLLM does not read again when it swaps weights."""
    return digest_of(_layout_parts(model))


def layout_differences(old: PreparedModel, new: PreparedModel) -> str:
    """Name the settings, files and tensors in which two models differ."""
    before, after = _layout_parts(old), _layout_parts(new)
    old_config, new_config = (model_files(model.folder, model.url)["config.json"].json() for model in (old, new))
    settings = [
        f"{key} ({old_config.get(key)} to {new_config.get(key)})"
        for key in sorted(old_config.keys() | new_config.keys())
        if old_config.get(key) != new_config.get(key)
    ]
    parts = [name for name in sorted(before.keys() | after.keys()) if before.get(name) != after.get(name)]
    return ", ".join((settings or parts)[:_MAX_DIFFERENCES_NAMED])


def _layout_parts(model: PreparedModel) -> dict[str, object]:
    manifest: Manifest | None = manifest_in(model_files(model.folder, model.url))
    assert manifest is not None, "a run is followed only if its checkpoints are converted"
    files = {name: file["blake3"] for name, file in manifest["files"].items() if name != _SHARD_INDEX}
    tensors = {name: (tensor["dtype"], tensor["shape"]) for name, tensor in manifest["tensors"].items()}
    return {**files, **tensors}
