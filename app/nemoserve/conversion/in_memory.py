"""A model folder with no weights in it, for `weight_storage: memory`.

Its `source.json` says where the checkpoint is. Each of vLLM's workers reads that, and converts as it reads.
"""

import json
import os
from collections.abc import Callable, Collection, Iterator
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import TypedDict, cast

from nemoserve.checkpoint.source import CheckpointSource, locate
from nemoserve.conversion.hf_files import to_json
from nemoserve.conversion.manifest import MANIFEST_FILE, RecordedOptions, build_manifest, digest_of
from nemoserve.conversion.mapping import TargetTensor
from nemoserve.conversion.model_plan import ModelPlan, plan_model
from nemoserve.conversion.options import ConversionOptions, tokenizer_at
from nemoserve.conversion.streaming import TensorSlice, stream_weights, take_tensor
from nemoserve.errors import CheckpointError, OutputError
from nemoserve.storage.blobs import stamps
from nemoserve.storage.publishing import write_durable_files

SOURCE_FILE = "source.json"
FORMAT_VERSION = 1


class _SourceFile(TypedDict):
    """The content of `source.json`: all that a worker needs in order to make the same plan again."""

    format_version: int
    checkpoint: str
    tokenizer: str | None  # Its location, if the user supplied one.
    options: RecordedOptions
    files: str  # A digest that changes when the checkpoint's files do.


def write_without_weights(plan: ModelPlan, checkpoint: str, source: CheckpointSource, folder: Path) -> str:
    """Write all of a model but its weights. Returns a digest of the folder, which changes when their files do."""
    files = files_without_weights(plan, checkpoint, source)
    write_durable_files(folder, files)
    return digest_of([json.loads(files[SOURCE_FILE]), json.loads(files[MANIFEST_FILE])["files"]])


def files_without_weights(plan: ModelPlan, checkpoint: str, source: CheckpointSource) -> dict[str, bytes]:
    manifest = build_manifest(plan, tensor_digests={})
    tokenizer = plan.options.tokenizer_location
    source_file = _SourceFile(
        format_version=FORMAT_VERSION,
        checkpoint=_absolute_if_local(checkpoint),
        tokenizer=None if tokenizer is None else _absolute_if_local(tokenizer),
        options=manifest["options"],
        files=_files_digest(source),
    )
    files = {name: content for name, content in plan.hf_files.items() if ".safetensors" not in name}
    files[MANIFEST_FILE] = to_json(manifest)
    files[SOURCE_FILE] = to_json(source_file)
    return files


def leaves_weights_in_checkpoint(folder: Path) -> bool:
    """Whether `write_without_weights` wrote this folder, so that its weights have to come from `read_tensors`."""
    return has_no_weights([name for name in (SOURCE_FILE, MANIFEST_FILE) if (folder / name).is_file()])


def has_no_weights(file_names: Collection[str]) -> bool:
    """The same, for a folder of which the files are known."""
    return SOURCE_FILE in file_names and MANIFEST_FILE in file_names


def read_tensors(folder: Path, wanted: Callable[[str], bool]) -> Iterator[tuple[TargetTensor, bytearray]]:
    """Yield the tensors that a conversion would have written, one in memory at a time. `wanted` picks them by name."""
    source_file = _read_source_file(folder)
    source = locate(source_file["checkpoint"])
    if _files_digest(source) != source_file["files"]:
        raise CheckpointError(
            f"{source.name} has changed since the model was deployed, or is another copy on this node, so replicas "
            "could differ. Deploy the model again from shared storage, or use `weight_storage: cache`."
        )
    plan = plan_model(source, _recorded_options(source_file))
    targets = [target for target in plan.weights.targets if wanted(target.name)]
    wanted_plan = replace(plan, weights=replace(plan.weights, targets=targets))
    with closing(stream_weights(wanted_plan)) as slices:
        for target in targets:
            yield target, _join_slices(slices, target)
    source.refuse_if_changed()


def _read_source_file(folder: Path) -> _SourceFile:
    path = folder / SOURCE_FILE
    source_file = cast(_SourceFile, json.loads(path.read_bytes()))
    if source_file["format_version"] != FORMAT_VERSION:
        raise OutputError(f"{path} has the format version {source_file['format_version']}. Upgrade nemoserve.")
    return source_file


def _recorded_options(source_file: _SourceFile) -> ConversionOptions:
    # The settings were accounted for when the folder was written, or else when the cache last handed it out.
    unrecorded = ConversionOptions(tolerate_unknown=True, **tokenizer_at(source_file["tokenizer"]))
    return unrecorded.over(source_file["options"])


def _join_slices(slices: Iterator[TensorSlice], target: TargetTensor) -> bytearray:
    tensor = bytearray(target.nbytes)
    offset = 0
    for data in take_tensor(slices, target):
        tensor[offset : offset + len(data)] = data
        offset += len(data)
    return tensor


def _files_digest(source: CheckpointSource) -> str:
    return digest_of(stamps(source.content))


def _absolute_if_local(location: str) -> str:
    """A worker has another working directory, and perhaps another home."""
    path = os.path.expanduser(location)
    return os.path.abspath(path) if os.path.exists(path) else location
