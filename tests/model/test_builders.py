"""What the builders do before they build, and the switches that the shipped configs start Serve with."""

import subprocess
import sys

import pytest
import yaml

from nemoserve_ray.serve_switches import LOCAL_SERVE_SWITCHES
from tests.support.references import ROOT

WITH_ANOTHER_RAY = """
import sys
import nemoserve_ray
from nemoserve import versions
from ray.serve.exceptions import RayServeException

versions.installed_versions = lambda: {"nemoserve": "1", "Ray": "2.99.0", "vLLM": None}
sys.modules["ray.serve.request_router"] = None  # As if that release had moved it.
for builder in (nemoserve_ray.build_ingress, nemoserve_ray.build_model):
    try:
        builder({"checkpoint": "absent.nemo"})
    except RayServeException as error:
        print(error, file=sys.stderr)
"""


def test_another_release_of_ray_is_named_before_an_import_can_fail():
    result = subprocess.run([sys.executable, "-c", WITH_ANOTHER_RAY], capture_output=True, text=True)
    assert result.stderr.count("needs Ray 2.61.0, but 2.99.0 is installed") == 2, result.stderr
    assert result.stdout.count("needs Ray 2.61.0, but 2.99.0 is installed") == 1  # Only this reaches the terminal.


@pytest.mark.parametrize("path", ["serve_config.yaml", "examples/retrieval/serve_config.yaml"])
def test_the_shipped_configs_have_the_switches_of_nemoserve_serve(path):
    config = yaml.safe_load((ROOT / path).read_text())
    assert config["controller_options"]["runtime_env"]["env_vars"] == LOCAL_SERVE_SWITCHES
