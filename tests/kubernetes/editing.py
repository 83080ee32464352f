"""A service that is running, and its manifest before and after an edit."""

import yaml

from tests.kubernetes.manifests import manifest, write_config
from tests.support.references import ROOT

MANUAL = ROOT / "docs/kubernetes.md"
TP8 = {"tensor_parallel_size": 8}
RUNNING = {"a": {"autoscaling": {"min_replicas": 2}}, "b": TP8, "c": TP8}  # Each model's `args`, by its name.


def save_as_deployed(folder, resource):
    """Write a RayService to a file for `--deployed`, and return the file's path."""
    path = folder / "deployed.yaml"
    path.write_text(yaml.safe_dump(resource))
    return path


def before_and_after(folder, edit, *flags, deployed=True):
    """The manifests of the running service and of the edited one. Both are made with `flags`.

    An edit has new `args` by model, where None removes the model. It may also have `ingress` and `top`, as
    `write_config` takes them, and further `flags`.
    """
    running = manifest(write_config(folder, **RUNNING), *flags)
    entries = {name: args for name, args in (RUNNING | edit).items() if args is not None}
    new_flags = [*flags, *entries.pop("flags", [])]
    if deployed:
        new_flags += ["--deployed", save_as_deployed(folder, running)]
    return running, manifest(write_config(folder, **entries), *new_flags)
