import os

import pytest
from hypothesis import settings

from nemoserve.engine.vector_math import initialize_vector_math

pytest_plugins = ["tests.support.stores"]

# This process joins several clusters, and Ray settles once whether it sends a token.
os.environ["RAY_AUTH_MODE"] = "disabled"

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=150)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def exact_reference_models():
    initialize_vector_math()


@pytest.fixture(autouse=True)
def private_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("NEMOSERVE_CACHE_DIR", str(tmp_path / "default-cache"))
    monkeypatch.setenv("NEMOSERVE_NODE_CACHE_DIR", str(tmp_path / "node-cache"))
