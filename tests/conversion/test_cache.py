import os
import shutil
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from nemoserve.checkpoint import reader
from nemoserve.conversion.cache import Cache
from nemoserve.conversion.model_plan import ConversionOptions
from nemoserve.errors import CheckpointError
from nemoserve.storage import blobs
from tests.support.references import TRAINED, ZARR, Reference, edit_config, run_cli

KILLED_MIDWAY = """
import os, signal, sys
from pathlib import Path
from nemoserve import convert
from nemoserve.conversion.cache import Cache
from nemoserve.conversion.model_plan import Options

def die(done, total):
    if done > total / 2:
        os.kill(os.getpid(), signal.SIGKILL)

kind, source, folder = sys.argv[1:]
Cache(Path(folder)).prepare(source, Options(), die) if kind == "cache" else convert(source, folder, progress=die)
"""


@pytest.fixture
def cache(tmp_path):
    return Cache(tmp_path / "cache")


def kill_midway(kind, folder):
    assert subprocess.run([sys.executable, "-c", KILLED_MIDWAY, kind, ZARR.path, folder]).returncode == -signal.SIGKILL


@pytest.mark.parametrize("reference", [TRAINED, Reference("nemo1-mistral-zarr-gzip")], ids=["folder", "gzip"])
def test_a_second_start_reads_nothing(reference, cache, monkeypatch):
    first = cache.prepare(str(reference.path), ConversionOptions())
    monkeypatch.setattr(blobs, "read_exactly", lambda *_: pytest.fail("the source was read"))
    second = cache.prepare(str(reference.path), ConversionOptions())
    assert (first.converted, second.converted, second.folder) == (True, False, first.folder)


def test_the_key_is_the_content_and_not_the_path(cache, tmp_path):
    first = cache.prepare(str(ZARR.path), ConversionOptions())
    copy = cache.prepare(str(ZARR.unpacked(tmp_path / "copy")), ConversionOptions())
    assert (copy.converted, copy.folder) == (False, first.folder)


def test_one_changed_byte_is_another_model_even_with_the_old_size_and_date(cache, tmp_path):
    source = ZARR.unpacked(tmp_path / "source")
    first = cache.prepare(str(source), ConversionOptions())
    chunk = source / "model_weights/model.output_layer.weight/0.0"
    before = chunk.stat()
    chunk.write_bytes(b"\x01" + chunk.read_bytes()[1:])
    os.utime(chunk, ns=(before.st_atime_ns, before.st_mtime_ns))
    second = cache.prepare(str(source), ConversionOptions())
    assert second.converted
    assert second.folder != first.folder


def test_options_are_part_of_the_key(cache):
    choices = [
        ConversionOptions(),
        ConversionOptions(overrides={"seq_length": 4096}),
        ConversionOptions(model_type="mistral"),
    ]
    assert len({cache.prepare(str(ZARR.path), options).folder for options in choices}) == 3


def test_a_model_that_was_cached_with_a_garbled_prompt_format_is_not_served(cache, tmp_path, monkeypatch):
    data = {"train_ds": {"prompt_template": "Reponse: {input} {output}"}}
    config = edit_config(ZARR.unpacked(tmp_path / "source"), data=data) / "model_config.yaml"
    config.write_bytes(config.read_text().replace("Reponse", "Réponse").encode("latin-1"))
    with monkeypatch.context() as first_release:
        first_release.setattr(reader, "config_text", lambda blob: blob.read().decode(errors="replace"))
        cache.prepare(str(config.parent), ConversionOptions())
    with pytest.raises(CheckpointError, match="is not UTF-8"):
        cache.prepare(str(config.parent), ConversionOptions())


def test_starts_at_once_convert_once(cache, tmp_path):
    sources = [shutil.copy(ZARR.path, tmp_path / f"{index}.nemo") for index in range(3)] * 2
    with ThreadPoolExecutor(len(sources)) as pool:
        results = list(pool.map(lambda source: cache.prepare(str(source), ConversionOptions()), sources))
    assert sum(result.converted for result in results) == 1
    assert len({result.folder for result in results}) == 1


def test_a_kill_leaves_nothing_that_looks_finished(cache, tmp_path):
    kill_midway("cache", tmp_path / "cache")
    assert list((tmp_path / "cache").rglob("*.safetensors"))
    assert not list((tmp_path / "cache").rglob("config.json"))
    assert not cache.entries()
    assert ZARR.logit_error(cache.prepare(str(ZARR.path), ConversionOptions()).folder) < 1e-3


def test_a_killed_convert_command_can_be_run_again(tmp_path, capsys):
    kill_midway("folder", tmp_path / "out")
    assert run_cli(capsys, "verify", ZARR.path, tmp_path / "out")[0] == 1
    assert run_cli(capsys, "convert", ZARR.path, tmp_path / "out")[0] == 0
    assert not list((tmp_path / "out").glob(".*"))


def test_prune_spares_what_is_served_or_about_to_be(cache, tmp_path, capsys):
    served, starting, unused = (
        cache.prepare(str(each.path), ConversionOptions()).folder for each in (ZARR, TRAINED, Reference("atlas"))
    )
    cache.reserve(served)
    cache.reserve(starting)
    flags = "--cache-dir", tmp_path / "cache"
    with cache.lease(served):
        assert "Removed 0" in run_cli(capsys, "cache", "prune", "--older-than", 1, *flags)[1]
        assert "Removed 1" in run_cli(capsys, "cache", "prune", *flags)[1]
        assert [folder.exists() for folder in (served, starting, unused)] == [True, True, False]
        assert str(ZARR.path) in run_cli(capsys, "cache", "list", *flags)[1]
    assert [entry.folder for entry in cache.prune()] == [served]
    assert cache.prepare(str(ZARR.path), ConversionOptions()).converted


def test_prune_removes_the_remains_of_a_kill_but_not_a_conversion_under_way(cache, tmp_path):
    kill_midway("cache", tmp_path / "cache")
    prepared = cache.prepare(str(TRAINED.path), ConversionOptions(), lambda done, total: cache.prune())
    assert list((tmp_path / "cache").rglob("*.safetensors")) == list(prepared.folder.glob("*.safetensors"))
    assert TRAINED.logit_error(prepared.folder) < 1e-3


def test_an_empty_cache_lists_nothing(capsys):
    status, printed = run_cli(capsys, "cache", "prune")
    assert status == 0
    assert "holds 0 model(s)" in printed
