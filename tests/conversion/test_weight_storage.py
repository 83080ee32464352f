"""`weight_storage`: whether the converted weights are written to the cache, or stay in the checkpoint."""

import os
import shutil
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file

from nemoserve.adapters.base import AdapterBase
from nemoserve.conversion.cache import Cache
from nemoserve.conversion.in_memory import read_tensors
from nemoserve.conversion.options import ConversionOptions, resolve_options
from nemoserve.engine.sizing.model_shape import ModelShape
from nemoserve.errors import CheckpointError, OutputError
from tests.support.references import ATLAS, BRIDGE, ZARR, Reference

REFERENCES = [ZARR, BRIDGE, Reference("nemo1-mistral-zarr-gzip"), Reference("nemo2-gemma")]


@pytest.fixture
def cache(tmp_path):
    return Cache(tmp_path / "cache")


@pytest.fixture
def nearly_full_disk(monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda folder: SimpleNamespace(free=100_000))


def prepare(cache, checkpoint, storage):
    return cache.prepare(str(checkpoint), ConversionOptions(), storage=storage)


def read_all_tensors(folder):
    return {
        target.name: torch.frombuffer(data, dtype=getattr(torch, target.dtype)).view(target.shape)
        for target, data in read_tensors(folder, wanted=lambda name: True)
    }


@pytest.mark.parametrize("reference", REFERENCES, ids=lambda reference: reference.name)
def test_memory_gives_what_a_file_would_hold(cache, reference, monkeypatch):
    # The paths are relative, and a worker reads them from another directory.
    monkeypatch.chdir(reference.folder)
    checkpoint = reference.expected["checkpoint"]
    options = resolve_options(tokenizer=reference.expected.get("tokenizer_dir"), overrides={"seq_length": 99})
    without_weights = cache.prepare(checkpoint, options, storage="memory").folder
    assert list(without_weights.parent.rglob("*safetensors*")) == []
    with_weights = cache.prepare(checkpoint, options).folder
    monkeypatch.chdir("/")

    streamed = read_all_tensors(without_weights)
    written = load_file(next(with_weights.glob("*.safetensors")))
    torch.testing.assert_close(streamed, written, atol=0, rtol=0)
    assert AdapterBase.from_folder(without_weights).fingerprint == AdapterBase.from_folder(with_weights).fingerprint
    assert ModelShape.from_folder(without_weights).weight_bytes == sum(tensor.nbytes for tensor in streamed.values())


def test_a_checkpoint_that_changed_is_not_streamed(cache, tmp_path):
    source = shutil.copy(ZARR.path, tmp_path / "model.nemo")
    folder = prepare(cache, source, "memory").folder
    os.utime(source, (1, 1))
    with pytest.raises(CheckpointError, match="has changed since the model was deployed"):
        next(read_tensors(folder, wanted=lambda name: True))


def test_a_checkpoint_that_changed_gets_another_folder(cache, tmp_path):
    source = shutil.copy(ZARR.path, tmp_path / "model.nemo")
    folder = prepare(cache, source, "memory").folder
    os.utime(source, (1, 1))
    assert prepare(cache, source, "memory").folder != folder


def test_file_mends_a_damaged_entry(cache):
    weights = next(prepare(cache, ZARR.path, "cache").folder.glob("*.safetensors"))
    sound_bytes = weights.read_bytes()
    weights.write_bytes(b"damaged")
    assert prepare(cache, ZARR.path, "file").converted
    assert weights.read_bytes() == sound_bytes


def test_auto_writes_weights_that_fit(cache):
    assert list(prepare(cache, ZARR.path, "auto").folder.glob("*.safetensors"))


def test_auto_leaves_weights_that_do_not_fit_in_the_checkpoint(cache, nearly_full_disk):
    assert (prepare(cache, ATLAS.path, "auto").folder / "source.json").exists()


def test_cache_refuses_weights_that_do_not_fit(cache, nearly_full_disk):
    with pytest.raises(OutputError, match="Not enough disk space"):
        prepare(cache, ATLAS.path, "cache")
