"""A model folder with no weights in it: `source.json` says where each worker reads them, and converts as it reads."""

import json
import os
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Any

from nemoserve.checkpoint.source import CheckpointSource, locate, stamps
from nemoserve.conversion.hf_files import to_json
from nemoserve.conversion.manifest import MANIFEST_FILE, build_manifest, digest_of
from nemoserve.conversion.mapping import TargetTensor
from nemoserve.conversion.model_plan import ConversionOptions, ModelPlan, plan_model, tokenizer_at
from nemoserve.conversion.streaming import stream_weights
from nemoserve.conversion.writing import durable_file
from nemoserve.errors import CheckpointError, OutputError

SOURCE_FILE = "source.json"
FORMAT_VERSION = 1


def write_without_weights(plan: ModelPlan, checkpoint: str, located: CheckpointSource, folder: Path) -> str:
    """Returns a digest of where the weights are, which changes when their files do."""
    source = {
        "format_version": FORMAT_VERSION,
        "checkpoint": _from_anywhere(checkpoint),
        "tokenizer": _from_anywhere(plan.options.tokenizer_location),
        "options": plan.options.record(),
        "files": digest_of(stamps(located.content)),
    }
    documents = {name: content for name, content in plan.hf_files.items() if ".safetensors" not in name}
    documents |= {MANIFEST_FILE: to_json(build_manifest(plan, {})), SOURCE_FILE: to_json(source)}
    for name, content in documents.items():
        with durable_file(folder / name) as write:
            write(content)
    return digest_of(source)


def reads_its_source(folder: Path) -> bool:
    return (folder / SOURCE_FILE).is_file() and (folder / MANIFEST_FILE).is_file()


def read_tensors(folder: Path, wanted: Callable[[str], bool]) -> Iterator[tuple[TargetTensor, bytearray]]:
    """The tensors that a conversion would have written, one in memory at a time."""
    source: dict[str, Any] = json.loads((folder / SOURCE_FILE).read_bytes())
    if source["format_version"] != FORMAT_VERSION:
        raise OutputError(
            f"{folder / SOURCE_FILE} has the format version {source['format_version']}. Upgrade nemoserve."
        )
    located = locate(source["checkpoint"])
    if digest_of(stamps(located.content)) != source["files"]:
        raise CheckpointError(
            f"{located.name} has changed since the model was deployed, or is another copy on this node, so replicas "
            "could differ. Deploy the model again from shared storage, or use `weight_storage: cache`."
        )
    recorded = {key: value for key, value in source["options"].items() if key != "tokenizer_supplied"}
    plan = plan_model(located, ConversionOptions(**recorded, **tokenizer_at(source["tokenizer"])))
    targets = [target for target in plan.weights.targets if wanted(target.name)]
    with closing(stream_weights(replace(plan, weights=replace(plan.weights, targets=targets)))) as slices:
        for target in targets:
            data, end = bytearray(target.nbytes), 0
            while end < len(data):
                piece = next(slices)[1]
                data[end : end + len(piece)] = piece
                end += len(piece)
            yield target, data
    located.refuse_if_changed()


def _from_anywhere(location: str | None) -> str | None:
    path = os.path.expanduser(location or "")
    return os.path.abspath(path) if os.path.exists(path) else location
