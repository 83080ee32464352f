"""The two digests that make up a model's name in the cache: that of its plan, and that of its weights."""

from collections.abc import Mapping
from contextlib import closing

from blake3 import blake3

from nemoserve.conversion.manifest import Manifest, build_manifest, digest_of
from nemoserve.conversion.plan import ConversionPlan
from nemoserve.conversion.streaming import stream_weights


def plan_key(plan: ConversionPlan) -> str:
    """A digest of all that the plan writes but the bytes of the weights."""
    return plan_key_of(build_manifest(plan, tensor_digests={}))


def plan_key_of(manifest: Manifest) -> str:
    """The `plan_key` of the plan that a folder was written from."""
    tensors = {name: {**tensor, "blake3": None} for name, tensor in manifest["tensors"].items()}
    return digest_of([manifest["options"], tensors, manifest["files"]])


def weights_digest(tensor_digests: Mapping[str, str | None]) -> str:
    return digest_of(dict(tensor_digests))


def read_weights_digest(plan: ConversionPlan) -> str:
    """The digest of the weights that the plan would write, found without writing."""
    digests = {target.name: blake3() for target in plan.weights.targets}
    with closing(stream_weights(plan)) as slices:
        for target, data in slices:
            digests[target.name].update(data)
    return weights_digest({name: digest.hexdigest() for name, digest in digests.items()})
