"""A conversion that is killed halfway leaves nothing that loads, and does not stand in the way of the next."""

import signal
import subprocess
import sys
from functools import partial

import pytest

from nemoserve import convert
from nemoserve.conversion.cache import Cache
from nemoserve.conversion.options import ConversionOptions
from nemoserve.conversion.shard_jobs import run_here
from tests.support.references import TRAINED, ZARR, contents, run_cli

CONVERT_AND_DIE = """
import os, signal, sys
from pathlib import Path
from nemoserve import convert
from nemoserve.conversion.cache import Cache
from nemoserve.conversion.options import ConversionOptions

def die_halfway(done, total):
    if done > total / 2:
        os.kill(os.getpid(), signal.SIGKILL)

kind, source, folder = sys.argv[1:]
if kind == "cache":
    Cache(Path(folder)).prepare(source, ConversionOptions(), die_halfway)
else:
    convert(source, folder, progress=die_halfway)
"""


def convert_and_die(kind, folder):
    """Convert into a "cache" or a plain "folder", in a process that kills itself halfway."""
    process = subprocess.run([sys.executable, "-c", CONVERT_AND_DIE, kind, ZARR.path, folder])
    assert process.returncode == -signal.SIGKILL


@pytest.fixture
def cache_root(tmp_path):
    """A cache with the remains of a killed conversion."""
    convert_and_die("cache", tmp_path / "cache")
    return tmp_path / "cache"


def test_a_kill_leaves_nothing_in_the_cache_that_looks_finished(cache_root):
    cache = Cache(cache_root)
    assert list(cache_root.rglob("*.safetensors")), "the kill came before any weight was written"
    assert list(cache_root.rglob("config.json")) == []
    assert cache.entries() == []
    prepared = cache.prepare(str(ZARR.path), ConversionOptions())
    assert ZARR.logit_error(prepared.folder) < 1e-3


def test_prune_removes_the_remains_of_a_kill_but_not_a_conversion_under_way(cache_root):
    cache = Cache(cache_root)
    prepared = cache.prepare(str(TRAINED.path), ConversionOptions(), progress=lambda done, total: cache.prune())
    assert list(cache_root.rglob("*.safetensors")) == list(prepared.folder.glob("*.safetensors"))
    assert TRAINED.logit_error(prepared.folder) < 1e-3


def test_a_killed_convert_command_can_be_run_again(tmp_path, capsys):
    out = tmp_path / "out"
    convert_and_die("folder", out)
    status, _ = run_cli(capsys, "verify", ZARR.path, out)
    assert status == 1, "half a conversion was verified"
    status, printed = run_cli(capsys, "convert", ZARR.path, out)
    assert status == 0, printed
    assert list(out.glob(".*")) == []


def test_a_large_model_goes_on_from_the_shards_that_it_has(tmp_path, small_shards):
    def stop_after_two(work, shards, advance):
        run_here(work, shards[:2], advance)
        raise KeyboardInterrupt

    def note_and_run(work, shards, advance):
        resumed.extend(shard.name for shard in shards)
        return run_here(work, shards, advance)

    resumed = []
    prepare = partial(Cache(tmp_path / "cache").prepare, str(ZARR.path), ConversionOptions())
    with pytest.raises(KeyboardInterrupt):
        prepare(runner=stop_after_two)
    in_one_go = contents(convert(ZARR.path, tmp_path / "out"))
    assert contents(prepare(runner=note_and_run).folder) == in_one_go
    assert resumed == sorted(name for name in in_one_go if name.endswith(".safetensors"))[2:]
