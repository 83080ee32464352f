"""When the cache converts a checkpoint, and when it finds an earlier conversion."""

import os
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest

from nemoserve.checkpoint import reader
from nemoserve.conversion.cache import Cache
from nemoserve.conversion.options import ConversionOptions
from nemoserve.errors import CheckpointError
from nemoserve.storage import blobs
from tests.support.references import TRAINED, ZARR, Reference, edit_config


@pytest.fixture
def cache(tmp_path):
    return Cache(tmp_path / "cache")


def prepare(cache, checkpoint, **options):
    return cache.prepare(str(checkpoint), ConversionOptions(**options))


@pytest.mark.parametrize("reference", [TRAINED, Reference("nemo1-mistral-zarr-gzip")], ids=["folder", "gzip"])
def test_a_second_start_reads_nothing(reference, cache, monkeypatch):
    first = prepare(cache, reference.path)
    assert first.converted
    monkeypatch.setattr(blobs, "read_exactly", lambda *_: pytest.fail("the source was read"))
    second = prepare(cache, reference.path)
    assert not second.converted
    assert second.folder == first.folder


def test_the_key_is_the_content_and_not_the_path(cache, tmp_path):
    original = prepare(cache, ZARR.path)
    copy = prepare(cache, ZARR.unpacked(tmp_path / "copy"))
    assert not copy.converted
    assert copy.folder == original.folder


def test_one_changed_byte_is_another_model_even_with_the_old_size_and_date(cache, tmp_path):
    source = ZARR.unpacked(tmp_path / "source")
    first = prepare(cache, source)
    chunk = source / "model_weights/model.output_layer.weight/0.0"
    before = chunk.stat()
    chunk.write_bytes(b"\x01" + chunk.read_bytes()[1:])
    os.utime(chunk, ns=(before.st_atime_ns, before.st_mtime_ns))
    second = prepare(cache, source)
    assert second.converted
    assert second.folder != first.folder


def test_options_are_part_of_the_key(cache):
    folders = {
        prepare(cache, ZARR.path).folder,
        prepare(cache, ZARR.path, overrides={"seq_length": 4096}).folder,
        prepare(cache, ZARR.path, model_type="mistral").folder,
    }
    assert len(folders) == 3


def test_a_model_that_was_cached_with_a_garbled_prompt_format_is_not_served(cache, tmp_path, monkeypatch):
    data = {"train_ds": {"prompt_template": "Reponse: {input} {output}"}}
    source = edit_config(ZARR.unpacked(tmp_path / "source"), data=data)
    config = source / "model_config.yaml"
    config.write_bytes(config.read_text().replace("Reponse", "Réponse").encode("latin-1"))
    with monkeypatch.context() as first_release:
        first_release.setattr(reader, "config_text", lambda blob: blob.read().decode(errors="replace"))
        prepare(cache, source)
    with pytest.raises(CheckpointError, match="is not UTF-8"):
        prepare(cache, source)


def test_starts_at_the_same_time_convert_only_once(cache, tmp_path):
    copies = [shutil.copy(ZARR.path, tmp_path / f"{index}.nemo") for index in range(3)]
    sources = copies * 2
    with ThreadPoolExecutor(len(sources)) as pool:
        results = list(pool.map(lambda source: prepare(cache, source), sources))
    assert sum(result.converted for result in results) == 1
    assert len({result.folder for result in results}) == 1
