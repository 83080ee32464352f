"""`nemoserve.json`: what a conversion decided, and what became of every source tensor."""

import json
from pathlib import Path
from typing import Any

from blake3 import blake3

from nemoserve.conversion.plan import ConversionPlan
from nemoserve.errors import OutputError
from nemoserve.storage.blobs import local_blob

MANIFEST_FILE = "nemoserve.json"
FORMAT_VERSION = 1
_MADE_FROM_THE_CONFIG = (MANIFEST_FILE, "chat_template.jinja", "generation_config.json", "prompt_format.json")


def digest_of(value: Any) -> str:
    return blake3(json.dumps(value, sort_keys=True, default=str).encode()).hexdigest(16)


def build_manifest(plan: ConversionPlan, tensor_digests: dict[str, str]) -> dict[str, Any]:
    """It holds no path of this machine and no time, so that the same input gives the same bytes."""
    fates: dict[str, Any] = {key: {"dropped": why} for key, why in plan.weights.dropped.items()}
    fates |= {key: {"mapped": names} for key, names in plan.weights.claims.items()}
    return {
        "format_version": FORMAT_VERSION,
        **plan.provenance(),
        "source_tensors": dict(sorted(fates.items())),
        "tensors": {
            target.name: {"dtype": target.dtype, "shape": list(target.shape), "blake3": tensor_digests.get(target.name)}
            for target in plan.weights.targets
        },
        "files": {name: {"blake3": blake3(content).hexdigest()} for name, content in plan.hf_files.items()},
    }


def read_manifest(folder: Path) -> dict[str, Any] | None:
    if not (folder / MANIFEST_FILE).is_file():
        return None
    manifest = local_blob(str(folder / MANIFEST_FILE)).json()
    version = manifest.get("format_version") if isinstance(manifest, dict) else None
    if version != FORMAT_VERSION:
        raise OutputError(
            f"{folder / MANIFEST_FILE} has the format version {version}, and this release reads {FORMAT_VERSION}. "
            "Upgrade nemoserve, or convert again into a new folder."
        )
    return dict(manifest)


def may_be_garbled(folder: Path) -> bool:
    """The first release took a training config that was not UTF-8, and replaced the bytes that it could not read."""
    paths = [folder / name for name in _MADE_FROM_THE_CONFIG]
    return any("\N{REPLACEMENT CHARACTER}".encode() in path.read_bytes() for path in paths if path.is_file())
