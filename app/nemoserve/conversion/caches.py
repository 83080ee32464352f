"""Choose the conversion cache that a `cache_dir` names: a folder, or an address in a bucket."""

from pathlib import Path

from nemoserve.config import cache_bucket, cache_root
from nemoserve.conversion.bucket_cache import BucketCache
from nemoserve.conversion.cache import Cache
from nemoserve.storage.addresses import require_well_formed
from nemoserve.storage.blobs import Tree
from nemoserve.storage.disk import LocalStore
from nemoserve.storage.sealed_folders import require_seal, sealed_files

_MODEL_DEPTH = 1


def open_cache(configured: str | None) -> Cache | BucketCache:
    require_well_formed(configured or "")
    url = cache_bucket(configured)
    return BucketCache(url) if url else Cache(cache_root(configured))


def model_files(folder: Path, url: str | None) -> Tree:
    """The files of a prepared model, for a process that may be on a node that has not fetched it."""
    return sealed_files(url, require_seal(url)) if url else LocalStore().tree(str(folder), _MODEL_DEPTH)
