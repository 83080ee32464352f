"""Listing and pruning the cache, by `nemoserve cache` and from Python."""

from pathlib import Path
from typing import NamedTuple

import pytest

from nemoserve.conversion.cache import Cache
from nemoserve.conversion.options import ConversionOptions
from tests.support.references import ATLAS, TRAINED, ZARR, run_cli


class CachedModels(NamedTuple):
    served: Path
    starting: Path
    unused: Path


@pytest.fixture
def cache(tmp_path):
    return Cache(tmp_path / "cache")


@pytest.fixture
def models(cache):
    """Three models, of which the first two are reserved. A test takes the lease on the first."""
    folders = [cache.prepare(str(reference.path), ConversionOptions()).folder for reference in (ZARR, TRAINED, ATLAS)]
    models = CachedModels(*folders)
    cache.reserve(models.served)
    cache.reserve(models.starting)
    return models


@pytest.fixture
def cache_command(tmp_path, capsys):
    """Runs `nemoserve cache`, and returns what it printed."""

    def run(*words):
        _, printed = run_cli(capsys, "cache", *words, "--cache-dir", tmp_path / "cache")
        return printed

    return run


def test_prune_spares_what_is_served_or_about_to_be(cache, models, cache_command):
    with cache.lease(models.served):
        assert "Removed 1" in cache_command("prune")
        assert models.served.exists()
        assert models.starting.exists()
        assert not models.unused.exists()
        assert str(ZARR.path) in cache_command("list")


def test_older_than_spares_what_was_used_lately(cache, models, cache_command):
    with cache.lease(models.served):
        assert "Removed 0" in cache_command("prune", "--older-than", 1)


def test_a_model_is_pruned_once_its_lease_ends_and_is_then_converted_again(cache, models):
    with cache.lease(models.served):
        cache.prune()
    assert [entry.folder for entry in cache.prune()] == [models.served]
    assert cache.prepare(str(ZARR.path), ConversionOptions()).converted


def test_an_empty_cache_lists_nothing(capsys):
    status, printed = run_cli(capsys, "cache", "prune")
    assert status == 0
    assert "holds 0 model(s)" in printed
