"""Compare a converted folder with what its source converts to now."""

from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Any

import orjson
from blake3 import blake3

from nemoserve.checkpoint.weights.tensors import Shape
from nemoserve.conversion.manifest import MANIFEST_FILE, build_manifest, read_manifest
from nemoserve.conversion.model_plan import ConversionOptions
from nemoserve.conversion.plan import ConversionPlan
from nemoserve.conversion.shards import DTYPE_CODES, read_shard
from nemoserve.conversion.streaming import stream_weights
from nemoserve.conversion.writing import Progress
from nemoserve.errors import ConfigError, NemoserveError
from nemoserve.local.conversion_job import ConversionJob
from nemoserve.storage.blobs import Blob, Tree
from nemoserve.storage.damage import reporting_damage
from nemoserve.storage.disk import LocalStore

# Loaders would prefer these to the files that were compared.
_OVERRIDING_FILES = ("chat_template.jinja", "special_tokens_map.json", "added_tokens.json", "adapter_config.json")


class DifferenceError(NemoserveError):
    """The folder is not the checkpoint's model. The text names the first difference."""


def verify(
    job: ConversionJob, folder: Path, given: ConversionOptions, progress: Progress | None = None
) -> ConversionPlan:
    files = LocalStore().tree(str(folder), 1)
    if (manifest := read_manifest(folder)) is None:
        raise DifferenceError(f"{folder} has no {MANIFEST_FILE}, so it is not a finished conversion. Convert again.")
    with reporting_damage(str(folder / MANIFEST_FILE)):
        options = _options_used(manifest["options"], given, files)
        if job.merge is None and "merged adapter" in manifest.get("choices", {}):
            raise ConfigError(f"{folder} has an adapter merged into it. Name that adapter by `--merge`.")
    plan = job.plan(options)
    # A tokenizer that was supplied then and is not now can only be held against its recorded digest.
    unchecked_tokenizer = given.tokenizer is None and options.tokenizer is not None
    for name, content in plan.hf_files.items():
        if not (unchecked_tokenizer and name.startswith("tokenizer")):
            _compare_document(name, content, files)
    digests = _compare_weights(plan, files, progress)
    with reporting_damage(str(folder / MANIFEST_FILE)):
        for name, recorded in manifest["files"].items():
            if blake3(_file(files, name).read()).hexdigest() != recorded["blake3"]:
                raise DifferenceError(f"{name} differs from the digest in {MANIFEST_FILE}.")
        expected = build_manifest(plan, digests)
        for section in ("tensors", "source_tensors"):
            _compare_values(f"{MANIFEST_FILE}: {section}", expected[section], manifest[section])
    return plan


def _options_used(recorded: dict[str, Any], given: ConversionOptions, files: Tree) -> ConversionOptions:
    return replace(
        given,
        dtype=given.dtype or recorded["dtype"],
        model_type=given.model_type or recorded["model_type"],
        overrides={**recorded["overrides"], **given.overrides},
        training_config=given.training_config or recorded["training_config"],
        tokenizer=given.tokenizer or (files if recorded["tokenizer_supplied"] and "tokenizer.json" in files else None),
    )


def _file(files: Tree, name: str) -> Blob:
    if name not in files:
        raise DifferenceError(f"{name} is missing.")
    return files[name]


def _compare_document(name: str, expected: bytes, files: Tree) -> None:
    if _file(files, name).read() != expected:
        if name.endswith(".json"):
            _compare_values(name, orjson.loads(expected), files[name].json())
        raise DifferenceError(f"{name} differs from what the checkpoint gives.")


def _compare_values(path: str, expected: Any, found: Any) -> None:
    if isinstance(expected, dict) and isinstance(found, dict):
        for key in expected | found:
            _compare_values(f"{path}: {key}", expected.get(key, "absent"), found.get(key, "absent"))
    elif expected != found:
        raise DifferenceError(f"{path} is {found!r:.200}, but the checkpoint gives {expected!r:.200}.")


def _compare_weights(plan: ConversionPlan, files: Tree, progress: Progress | None) -> dict[str, str]:
    shards = plan.shards
    known = {shard.name for shard in shards} | plan.hf_files.keys()
    for name in sorted(files.keys() - known):
        if name.endswith(".safetensors") or name in _OVERRIDING_FILES:
            raise DifferenceError(f"{name} is not part of the conversion, and a loader may use it.")
    stored: dict[str, tuple[str, Shape, Blob]] = {}
    for shard in shards:
        file = _file(files, shard.name)
        with reporting_damage(file.name):
            stored |= read_shard(file)
        for target in shard.targets:
            found = stored.get(target.name, ("absent",))[:2]
            _compare_values(f"The tensor {target.name}", (DTYPE_CODES[target.dtype], target.shape), found)
        header = shard.header()
        if file.head(len(header)) != header or file.size != len(header) + sum(t.nbytes for t in shard.targets):
            raise DifferenceError(f"The header or the length of {shard.name} differs from what the checkpoint gives.")

    digests = {name: blake3() for name in stored}
    offsets = dict.fromkeys(stored, 0)
    done, total = 0, plan.weight_bytes
    with closing(stream_weights(plan)) as slices:
        for target, expected in slices:
            written = bytearray(len(expected))
            stored[target.name][2].read_into(offsets[target.name], memoryview(written))
            if written != expected:
                raise DifferenceError(f"The tensor {target.name} differs from its source, {target.source.key}.")
            digests[target.name].update(written)
            offsets[target.name] += len(written)
            done += len(written)
            if progress:
                progress(done, total)
    return {name: digest.hexdigest() for name, digest in digests.items()}
