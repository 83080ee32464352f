"""The address in a bucket that a user names as the output of `convert`.

Nothing loads without its config, which is written last. An earlier conversion stays whole until the new one is: the new
shards go to a folder of their own, from which the store copies them.
"""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

from nemoserve.checkpoint.source import CheckpointSource
from nemoserve.conversion.manifest import MANIFEST_FILE
from nemoserve.conversion.output import CONVERTED_FILES, PUBLISHED_LAST
from nemoserve.conversion.plan import ConversionPlan
from nemoserve.conversion.progress import Progress
from nemoserve.conversion.shard_jobs import ShardRunner, write_shards
from nemoserve.errors import OutputError
from nemoserve.storage.buckets import CONNECTIONS, RemoteStore
from nemoserve.storage.heartbeat import sole_writer

_WORK = ".nemoserve-partial"
_BEGUN = f"{_WORK}/begun"  # It tells the remains of a killed conversion from a user's own files.
_REPLACEMENT = f"{_WORK}/replacement"


def write_to_bucket(
    plan: ConversionPlan, inputs: Sequence[CheckpointSource], url: str, runner: ShardRunner, progress: Progress | None
) -> None:
    store = RemoteStore(url)
    with sole_writer(f"{url}/{_WORK}/claims", url) as require_claim:
        present = store.objects(url)
        has_files = any(not name.startswith(f"{_WORK}/") for name in present)
        if has_files and MANIFEST_FILE not in present and _BEGUN not in present:
            raise OutputError(f"{url} is not empty, and nemoserve did not write it. Choose a new or empty folder.")
        store.write(f"{url}/{_BEGUN}", b"")
        store.abort_unfinished_uploads(url)

        replaces = MANIFEST_FILE in present or any(name.startswith(f"{_REPLACEMENT}/") for name in present)
        destination = f"{url}/{_REPLACEMENT}" if replaces else url
        written = write_shards(plan, inputs, destination, f"{url}/{_WORK}/receipts", runner, progress)

        require_claim()
        in_place = set() if replaces else written.digests.keys()
        old_names = [name for name in present if CONVERTED_FILES.fullmatch(name) and name not in in_place]
        for name in sorted(old_names, key=_publishing_order, reverse=True):
            store.remove_file(f"{url}/{name}")
        with ThreadPoolExecutor(CONNECTIONS) as pool:
            if replaces:
                list(pool.map(lambda name: store.copy(f"{destination}/{name}", f"{url}/{name}"), written.digests))
            early_names = [name for name in written.other_files if name not in PUBLISHED_LAST]
            list(pool.map(lambda name: store.write(f"{url}/{name}", written.other_files[name]), early_names))
        for name in PUBLISHED_LAST:
            if name in written.other_files:
                store.write(f"{url}/{name}", written.other_files[name])
        store.remove(f"{url}/{_WORK}")


def _publishing_order(name: str) -> int:
    return PUBLISHED_LAST.index(name) + 1 if name in PUBLISHED_LAST else 0
