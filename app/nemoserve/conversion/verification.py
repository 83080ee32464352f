"""Compare a converted folder, byte for byte, with what a plan would write."""

from contextlib import closing
from dataclasses import replace
from pathlib import Path

import orjson
from blake3 import blake3

from nemoserve.conversion.manifest import MANIFEST_FILE, build_manifest, manifest_in, tolerates_unknown
from nemoserve.conversion.options import ConversionOptions
from nemoserve.conversion.plan import ConversionPlan
from nemoserve.conversion.progress import Progress, ProgressCounter
from nemoserve.conversion.shards import DTYPE_CODES, Shard, StoredTensor, read_shard
from nemoserve.conversion.streaming import stream_weights
from nemoserve.errors import NemoserveError
from nemoserve.storage.blobs import Blob
from nemoserve.storage.damage import reporting_damage
from nemoserve.storage.locations import store_of

# Loaders would prefer these to the files that were compared.
_OVERRIDING_FILES = ("chat_template.jinja", "special_tokens_map.json", "added_tokens.json", "adapter_config.json")
_ABSENT = "absent"


class DifferenceError(NemoserveError):
    """The folder is not the checkpoint's model. The text names the first difference."""


class ConvertedFolder:
    """A folder that a conversion wrote. Nothing in it is trusted, not even its manifest."""

    def __init__(self, folder: Path | str) -> None:
        store, path = store_of(str(folder))
        self._files = store.tree(path, 1)
        manifest = manifest_in(self._files)
        if manifest is None:
            raise DifferenceError(
                f"{folder} has no {MANIFEST_FILE}, so it is not a finished conversion. Convert again."
            )
        self._manifest = manifest
        self._manifest_path = f"{folder}/{MANIFEST_FILE}"

    def options_used(self, requested: ConversionOptions) -> ConversionOptions:
        """The options that the folder was converted with, save where `requested` sets one."""
        with reporting_damage(self._manifest_path):
            recorded = self._manifest["options"]
            options = replace(requested.over(recorded), tolerate_unknown=tolerates_unknown(self._manifest))
            if requested.tokenizer:
                return options
            # Where a supplied tokenizer came from is not recorded, so the folder's own copy stands in for it.
            has_supplied_tokenizer = recorded["tokenizer_supplied"] and "tokenizer.json" in self._files
            return replace(options, tokenizer=self._files if has_supplied_tokenizer else None)

    def has_merged_adapter(self) -> bool:
        with reporting_damage(self._manifest_path):
            return "merged adapter" in self._manifest.get("choices", {})

    def compare_with(self, plan: ConversionPlan, progress: Progress | None, *, compare_tokenizer: bool) -> None:
        """Raise a `DifferenceError` at the first difference.

        Without `compare_tokenizer`, the tokenizer's files are checked only against their digests in the manifest.
        """
        for name, content in plan.hf_files.items():
            if compare_tokenizer or not name.startswith("tokenizer"):
                self._compare_hf_file(name, content)
        self._refuse_stray_files(plan)
        stored_tensors: dict[str, StoredTensor] = {}
        for shard in plan.shards:
            stored_tensors |= self._compare_header(shard)
        tensor_digests = _compare_tensors(plan, stored_tensors, ProgressCounter(plan.weight_bytes, progress))
        self._compare_manifest(plan, tensor_digests)

    def _file(self, name: str) -> Blob:
        if name not in self._files:
            raise DifferenceError(f"{name} is missing.")
        return self._files[name]

    def _compare_hf_file(self, name: str, expected: bytes) -> None:
        file = self._file(name)
        if file.read() == expected:
            return
        if name.endswith(".json"):  # Name the key that differs, if one does.
            _compare_values(name, orjson.loads(expected), file.json())
        raise DifferenceError(f"{name} differs from what the checkpoint gives.")

    def _refuse_stray_files(self, plan: ConversionPlan) -> None:
        planned_names = {shard.name for shard in plan.shards} | plan.hf_files.keys()
        for name in sorted(self._files.keys() - planned_names):
            if name.endswith(".safetensors") or name in _OVERRIDING_FILES:
                raise DifferenceError(f"{name} is not part of the conversion, and a loader may use it.")

    def _compare_header(self, shard: Shard) -> dict[str, StoredTensor]:
        """Check all of a safetensors file but its tensors' bytes, and return its tensors."""
        file = self._file(shard.name)
        with reporting_damage(file.name):
            stored_tensors = read_shard(file)
        for target in shard.targets:
            stored = stored_tensors.get(target.name)
            found = (stored.dtype_code, stored.shape) if stored else (_ABSENT,)
            _compare_values(f"The tensor {target.name}", (DTYPE_CODES[target.dtype], target.shape), found)
        header = shard.header()
        if file.head(len(header)) != header or file.size != len(header) + shard.weight_bytes:
            raise DifferenceError(f"The header or the length of {shard.name} differs from what the checkpoint gives.")
        return stored_tensors

    def _compare_manifest(self, plan: ConversionPlan, tensor_digests: dict[str, str]) -> None:
        with reporting_damage(self._manifest_path):
            for name, recorded in self._manifest["files"].items():
                if blake3(self._file(name).read()).hexdigest() != recorded["blake3"]:
                    raise DifferenceError(f"{name} differs from the digest in {MANIFEST_FILE}.")
            expected = build_manifest(plan, tensor_digests)
            for section in ("tensors", "source_tensors"):
                _compare_values(f"{MANIFEST_FILE}: {section}", expected[section], self._manifest[section])


def _compare_values(path: str, expected: object, found: object) -> None:
    """Compare two JSON values, and name the innermost key at which they differ."""
    if isinstance(expected, dict) and isinstance(found, dict):
        for key in expected | found:
            _compare_values(f"{path}: {key}", expected.get(key, _ABSENT), found.get(key, _ABSENT))
    elif expected != found:
        raise DifferenceError(f"{path} is {found!r:.200}, but the checkpoint gives {expected!r:.200}.")


def _compare_tensors(
    plan: ConversionPlan, stored_tensors: dict[str, StoredTensor], counter: ProgressCounter
) -> dict[str, str]:
    """Compare the bytes of every tensor, and return the digest of each."""
    digests = {name: blake3() for name in stored_tensors}
    offsets = dict.fromkeys(stored_tensors, 0)
    with closing(stream_weights(plan)) as slices:
        for target, expected in slices:
            found = bytearray(len(expected))
            stored_tensors[target.name].data.read_into(offsets[target.name], memoryview(found))
            if found != expected:
                raise DifferenceError(f"The tensor {target.name} differs from its source, {target.source.key}.")
            digests[target.name].update(found)
            offsets[target.name] += len(found)
            counter.advance(len(found))
    return {name: digest.hexdigest() for name, digest in digests.items()}
