import os
import shutil
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file

from nemoserve.adapters.base import AdapterBase
from nemoserve.conversion.cache import Cache
from nemoserve.conversion.in_memory import read_tensors
from nemoserve.conversion.model_plan import ConversionOptions, resolve_options
from nemoserve.engine.sizing.model_shape import ModelShape
from nemoserve.errors import CheckpointError, OutputError
from tests.support.references import ATLAS, BRIDGE, ZARR, Reference


@pytest.fixture
def cache(tmp_path):
    return Cache(tmp_path / "cache")


@pytest.mark.parametrize(
    "reference", [ZARR, BRIDGE, *map(Reference, ("nemo1-mistral-zarr-gzip", "nemo2-gemma"))], ids=lambda each: each.name
)
def test_memory_gives_what_a_file_would_hold(cache, reference, monkeypatch):
    monkeypatch.chdir(reference.folder)
    options = resolve_options(tokenizer=reference.expected.get("tokenizer_dir"), overrides={"seq_length": 99})
    direct = cache.prepare(reference.expected["checkpoint"], options, storage="memory").folder
    assert not list(direct.parent.rglob("*safetensors*"))
    written = cache.prepare(reference.expected["checkpoint"], options).folder
    monkeypatch.chdir("/")
    streamed = {
        target.name: torch.frombuffer(data, dtype=getattr(torch, target.dtype)).view(target.shape)
        for target, data in read_tensors(direct, lambda name: True)
    }
    torch.testing.assert_close(streamed, load_file(next(written.glob("*.safetensors"))), atol=0, rtol=0)
    assert AdapterBase.from_folder(direct).fingerprint == AdapterBase.from_folder(written).fingerprint
    assert ModelShape.from_folder(direct).weight_bytes == sum(each.nbytes for each in streamed.values())


def test_a_checkpoint_that_changed_is_not_streamed(cache, tmp_path):
    source = shutil.copy(ZARR.path, tmp_path / "model.nemo")
    folder = cache.prepare(str(source), ConversionOptions(), storage="memory").folder
    os.utime(source, (1, 1))
    with pytest.raises(CheckpointError, match="has changed since the model was deployed"):
        next(read_tensors(folder, lambda name: True))
    assert cache.prepare(str(source), ConversionOptions(), storage="memory").folder != folder


def test_file_mends_a_damaged_entry(cache):
    weights = next(cache.prepare(str(ZARR.path), ConversionOptions()).folder.glob("*.safetensors"))
    sound = weights.read_bytes()
    weights.write_bytes(b"damaged")
    assert cache.prepare(str(ZARR.path), ConversionOptions(), storage="file").converted
    assert weights.read_bytes() == sound


def test_auto_writes_weights_where_they_fit(cache, monkeypatch):
    assert list(cache.prepare(str(ZARR.path), ConversionOptions(), storage="auto").folder.glob("*.safetensors"))
    monkeypatch.setattr(shutil, "disk_usage", lambda folder: SimpleNamespace(free=100_000))
    with pytest.raises(OutputError, match="Not enough disk space"):
        cache.prepare(str(ATLAS.path), ConversionOptions(), storage="cache")
    assert (cache.prepare(str(ATLAS.path), ConversionOptions(), storage="auto").folder / "source.json").exists()
