"""An adapter catalog that is driven as a served model drives it, on a clock that the tests move."""

import shutil
from functools import partial

import pytest

from nemoserve.adapters.base import AdapterBase
from nemoserve.adapters.bucket_store import BucketAdapterStore
from nemoserve.adapters.catalog import AdapterCatalog
from nemoserve.adapters.store import AdapterStore
from nemoserve.adapters.uploads import Uploads
from nemoserve_ray.ingress.models.adapter_directory import AdapterDirectory
from nemoserve_ray.ingress.responses import ApiError
from nemoserve_ray.model.adapter_feed import Snapshot

JUNK = b"junk" * 999


class Service:
    """A model's adapters. `folder` is its `adapter_dir`, unless that is in a bucket."""

    def __init__(
        self,
        base,
        root,
        *,
        configured=(),
        folder_name="adapters",
        bucket=None,
        cache=None,
        max_rank=64,
        dtype="float32",
    ):
        """`cache` is the address of a store in a bucket."""
        self.now = 0
        self.conversions = 0
        self.folder = root / folder_name
        self.folder.mkdir(exist_ok=True)
        store_class = partial(BucketAdapterStore, cache) if cache else AdapterStore
        self.store = store_class(root / "store", AdapterBase.from_folder(base), max_rank, dtype)
        self.catalog = AdapterCatalog(self.store, dict(configured), bucket or str(self.folder), lambda: self.now)

    def copy_in(self, reference, name):
        """Copy a reference adapter into the folder by hand."""
        shutil.copy(reference.path, self.folder / f"{name}.nemo")

    def scan(self, after=2, in_use=()):
        """Let `after` seconds pass, then scan, convert and sweep once. Returns each adapter's view."""
        self.now += after
        self.catalog.scan()
        while self.catalog.convert_next():
            self.conversions += 1
        self.catalog.remove_unused_versions(in_use)
        return self.catalog.views()

    def scan_twice(self):
        """Files count once two scans agree, so this takes in any change. Returns each adapter's view."""
        self.scan()
        return self.scan()

    def versions_after_sweep(self, after=1000, in_use=()):
        """One scan finds a version unused, and a later one removes it. Returns the versions that are left."""
        self.scan(after, in_use)
        self.scan(after, in_use)
        return {folder.name for folder in self.store.versions.iterdir()}

    def ingress(self):
        """An ingress's picture of the adapters as they are now."""
        directory = AdapterDirectory("m", None)
        directory.snapshot = Snapshot(("", 0), "", "", self.catalog.views(), self.catalog.folder_fault)
        return directory

    def request_error(self, name):
        """The error with which an ingress answers a request for this adapter."""
        with pytest.raises(ApiError) as raised:
            self.ingress().ready_view(name)
        return raised.value

    def upload(self, name, data):
        """Upload an archive in two pieces. Returns the version, and whether the name is new."""
        uploads = Uploads(self.catalog)
        uploads.write("id", 0, data[:1000])
        uploads.write("id", 1000, data[1000:])
        return uploads.commit("id", name)
