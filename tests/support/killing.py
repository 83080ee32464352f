"""Stop a writer to a bucket at a chosen step."""

import itertools

from nemoserve.storage import buckets


class KilledError(Exception):
    pass


def die_at_write(patch, step):
    """From this write on, nothing reaches the store any more, as if the process had been killed."""
    writes = itertools.count()

    def mortal(method):
        def call(*arguments):
            if next(writes) >= step:
                raise KilledError
            return method(*arguments)

        return call

    for name in ("write", "put", "copy", "remove_file"):
        patch.setattr(buckets.RemoteStore, name, mortal(getattr(buckets.RemoteStore, name)))
