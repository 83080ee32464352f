"""Keep the run's folder at one path on the head and on every node with devices, in place of a shared disk."""

import shutil
import threading
import uuid
from contextlib import suppress
from pathlib import Path

import ray

from nemoserve.conversion.cache_layout import LAYOUT
from nemoserve_ray.selftest.nodes import HEAD, nodes_with, on_node, result_of

CACHE = "cache"

_LOOK_INTERVAL_S = 0.5

Files = dict[Path, bytes]


class Mirror:
    def __init__(self, folder: Path, resource: str) -> None:
        self._folder = folder
        self._resource = resource
        (self._head,) = nodes_with(HEAD)
        self._reached = {self._head}
        self._lock = threading.Lock()
        self._closed = threading.Event()
        self._cache: ray.ObjectRef | None = None
        self._up_to_date: set[str] = set()
        self._following = threading.Thread(target=self._follow_new_nodes, daemon=True)
        self._following.start()

    def send_to_head(self, *paths: Path) -> None:
        result_of(on_node(self._head, _write_missing, self._folder, {path: path.read_bytes() for path in paths}))

    def spread_cache(self) -> None:
        """Copy what the head has converted so far to the other nodes, and to each that joins later."""
        with self._lock:
            self._cache = on_node(self._head, _read_cache, self._folder)
            self._up_to_date = {self._head}
        self._catch_up()

    def close(self) -> None:
        """This node's folder stays, since a local Ray lives in it."""
        self._closed.set()
        self._following.join()
        alive = {node["NodeID"] for node in ray.nodes() if node["Alive"]}
        others = (self._reached & alive) - {ray.get_runtime_context().get_node_id()}
        result_of([on_node(node, _remove, self._folder) for node in others])

    def _catch_up(self) -> None:
        with self._lock:
            if self._cache is None:
                return
            behind = nodes_with(self._resource) - self._up_to_date
            self._reached |= behind
            result_of([on_node(node, _write_missing, self._folder, self._cache) for node in behind])
            self._up_to_date |= behind

    def _follow_new_nodes(self) -> None:
        while not self._closed.wait(_LOOK_INTERVAL_S):
            with suppress(ray.exceptions.RayError):  # An engine that then misses its model says so, and names the node.
                self._catch_up()


def _read_cache(folder: Path) -> Files:
    files = {}
    for path in (folder / CACHE / LAYOUT).rglob("*"):
        with suppress(IsADirectoryError, FileNotFoundError):  # The Converter renames its drafts.
            files[path] = path.read_bytes()
    return files


def _write_missing(folder: Path, files: Files) -> None:
    """Several nodes may share the disk, so a file appears whole or not at all."""
    folder.mkdir(mode=0o700, exist_ok=True)
    for path, content in files.items():
        if not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            draft = folder / uuid.uuid4().hex
            draft.write_bytes(content)
            draft.rename(path)


def _remove(folder: Path) -> None:
    shutil.rmtree(folder, ignore_errors=True)  # A node that shares the disk may be removing it too.
