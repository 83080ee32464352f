"""Copy a Hugging Face model out of an object store. It needs no conversion, but vLLM loads it from a disk."""

from pathlib import Path

from blake3 import blake3

from nemoserve.checkpoint.file_layouts import MODULE_FILE
from nemoserve.checkpoint.source import CheckpointSource
from nemoserve.conversion.manifest import NAME_DIGEST_BYTES
from nemoserve.storage.blobs import Blob, Tree
from nemoserve.storage.publishing import durable_file, require_space

_COPY_CHUNK_BYTES = 16 * 2**20


def files_to_mirror(source: CheckpointSource) -> Tree:
    """The files at the top of the model's folder, and those in the subfolders that sentence-transformers reads."""
    assert not isinstance(source.content, Blob)
    return {name: blob for name, blob in source.content.items() if "/" not in name or MODULE_FILE.fullmatch(name)}


def write_mirror(source: CheckpointSource, folder: Path) -> str:
    """Copy the model into an empty folder, and return a digest of the bytes."""
    files = files_to_mirror(source)
    require_space(folder, sum(blob.size for blob in files.values()))
    digest = blake3()
    for name, blob in sorted(files.items()):
        copy = folder / name
        copy.parent.mkdir(exist_ok=True)
        with blob.open() as original, durable_file(copy) as write:
            while data := original.read(_COPY_CHUNK_BYTES):
                digest.update(data)
                write(data)
    return digest.hexdigest(NAME_DIGEST_BYTES)
