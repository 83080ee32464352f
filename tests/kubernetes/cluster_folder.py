"""The repository's cluster/ folder, as `kubectl apply -k` would read it."""

import subprocess

import yaml

from tests.support.programs import program
from tests.support.references import ROOT

CLUSTER = ROOT / "cluster"
SELFTEST = CLUSTER / "examples/selftest"
EXAMPLES = sorted(set((CLUSTER / "examples").iterdir()) - {SELFTEST})


def kustomize(folder):
    """The resources that a folder with a kustomization stands for."""
    built = subprocess.run([program("kustomize"), "build", folder], capture_output=True, text=True, check=True)
    return list(yaml.safe_load_all(built.stdout))


def of_kind(resources, *kinds):
    return [resource for resource in resources if resource["kind"] in kinds]
