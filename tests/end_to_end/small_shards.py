"""nemoserve as it is, but a reference checkpoint converts into several shards, as a large one would."""

import sys

from nemoserve.cli.main import main
from nemoserve.conversion import shards
from nemoserve_ray import applications
from nemoserve_ray.model import initial_conversion
from tests.support.stores import SMALL_SHARD_BYTES


class SmallShardConverter(initial_conversion.ModelConverter):
    def prepare(self, note_key):
        shards.MAX_SHARD_BYTES = SMALL_SHARD_BYTES
        return super().prepare(note_key)


def build_model(args):
    initial_conversion.ModelConverter = SmallShardConverter
    return applications.build_model(args)


if __name__ == "__main__":
    shards.MAX_SHARD_BYTES = SMALL_SHARD_BYTES
    sys.exit(main())
