"""The manifest, `nemoserve.json`: what a conversion decided, and what became of every source tensor."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import NotRequired, TypedDict, cast

from blake3 import blake3

from nemoserve.conversion.plan import ConversionPlan
from nemoserve.errors import OutputError
from nemoserve.json_types import JsonObject
from nemoserve.storage.blobs import Tree, local_blob

MANIFEST_FILE = "nemoserve.json"
FORMAT_VERSION = 1
NAME_DIGEST_BYTES = 16  # The length of the digests that name files and folders in the cache.
_FILES_WITH_TRAINING_CONFIG_TEXT = (
    MANIFEST_FILE,
    "chat_template.jinja",
    "generation_config.json",
    "prompt_format.json",
)


class RecordedOptions(TypedDict):
    """The options that the user gave to the conversion."""

    dtype: str | None
    model_type: str | None
    overrides: JsonObject
    training_config: str | None
    tokenizer_supplied: bool
    # These are left out unless they are set, since the options are part of each entry's name in the cache.
    harmless_settings: NotRequired[list[str]]
    image_processor: NotRequired[dict[str, str]]  # The text of each of its files.


class RecordedChoice(TypedDict):
    """A setting that the conversion used, and where its value came from."""

    value: object
    origin: str


class Provenance(TypedDict):
    """What the source was, and what was decided."""

    options: RecordedOptions
    # Only a model has these.
    family: NotRequired[str]
    task: NotRequired[str]
    source: NotRequired[dict[str, str]]
    choices: NotRequired[dict[str, RecordedChoice]]
    # A model that the first release converted lacks these.
    vouched_for: NotRequired[dict[str, str]]  # Each key that converted only on the user's word, with its value.
    notes: NotRequired[list[str]]
    tolerates_unknown: NotRequired[bool]  # Whether it takes the place of a folder that the first release converted.
    takes_images: NotRequired[bool]  # Only a model with a vision tower has it.
    divisors: NotRequired[dict[str, float]]  # The layers whose weights were divided, and by what.
    # Only an adapter has this one.
    adapter: NotRequired[dict[str, str | int]]


class SourceTensorRecord(TypedDict, total=False):
    """What became of a tensor of the checkpoint. It has one of the two keys."""

    mapped: list[str]  # What it went into.
    dropped: str  # Why it was left out.


class TensorRecord(TypedDict):
    """A tensor of the converted folder."""

    dtype: str
    shape: list[int]
    blake3: str | None  # None in a folder that leaves its weights in the checkpoint.


class FileRecord(TypedDict):
    """A file of the converted folder other than the weights and the manifest."""

    blake3: str


class Manifest(Provenance):
    """The whole of `nemoserve.json`."""

    format_version: int
    source_tensors: dict[str, SourceTensorRecord]
    tensors: dict[str, TensorRecord]
    files: dict[str, FileRecord]


def digest_of(value: object) -> str:
    """A short digest of a value's JSON form, which is fit to be a file's name."""
    text = json.dumps(value, sort_keys=True, default=str)
    return blake3(text.encode()).hexdigest(NAME_DIGEST_BYTES)


def build_manifest(plan: ConversionPlan, tensor_digests: Mapping[str, str]) -> Manifest:
    """The manifest holds no path of this machine and no time, so that the same input gives the same bytes."""
    source_tensors = {key: SourceTensorRecord(dropped=reason) for key, reason in plan.weights.dropped.items()}
    source_tensors |= {key: SourceTensorRecord(mapped=names) for key, names in plan.weights.claims.items()}
    tensors = {
        target.name: TensorRecord(dtype=target.dtype, shape=list(target.shape), blake3=tensor_digests.get(target.name))
        for target in plan.weights.targets
    }
    return {
        "format_version": FORMAT_VERSION,
        **plan.provenance(),
        "source_tensors": dict(sorted(source_tensors.items())),
        "tensors": tensors,
        "files": {name: FileRecord(blake3=blake3(content).hexdigest()) for name, content in plan.hf_files.items()},
    }


def read_manifest(folder: Path) -> Manifest | None:
    """The folder's manifest, or None if nemoserve did not write the folder. Only its version is checked."""
    path = folder / MANIFEST_FILE
    return manifest_in({MANIFEST_FILE: local_blob(str(path))}) if path.is_file() else None


def manifest_in(files: Tree) -> Manifest | None:
    """The same, for a folder anywhere."""
    if MANIFEST_FILE not in files:
        return None
    path = files[MANIFEST_FILE].name
    manifest = files[MANIFEST_FILE].json()
    version = manifest.get("format_version") if isinstance(manifest, dict) else None
    if version != FORMAT_VERSION:
        raise OutputError(
            f"{path} has the format version {version}, and this release reads {FORMAT_VERSION}. "
            "Upgrade nemoserve, or convert again into a new folder."
        )
    return cast(Manifest, manifest)


def tolerates_unknown(manifest: Manifest) -> bool:
    """Whether the folder was converted with no refusal of unknown settings, as the first release converted all."""
    return manifest.get("tolerates_unknown", "vouched_for" not in manifest)


def may_be_garbled(folder: Path) -> bool:
    """Whether a converted folder may hold damaged text.

    The first release took a training config that was not UTF-8, and replaced the bytes that it could not read.
    """
    replacement = "\N{REPLACEMENT CHARACTER}".encode()
    paths = [folder / name for name in _FILES_WITH_TRAINING_CONFIG_TEXT]
    return any(replacement in path.read_bytes() for path in paths if path.is_file())
