"""Choose the store for a location that a user typed: the disk for a path, and a bucket for an address."""

import os

from nemoserve.storage.addresses import require_well_formed
from nemoserve.storage.disk import LocalStore
from nemoserve.storage.store import Store


def store_of(location: str) -> tuple[Store, str]:
    """Return the store that holds `location`, and the full path to use with that store.

    The Hub is not a store. What is on it is first downloaded with `hub.fetch`, and then read from the disk.
    """
    require_well_formed(location)
    if "://" not in location:
        return LocalStore(), os.path.abspath(os.path.expanduser(location))
    from nemoserve.storage.buckets import RemoteStore  # fsspec takes a quarter of a second to import.

    return RemoteStore(location), location.rstrip("/")
