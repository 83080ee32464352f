"""A checkpoint on the Hub or in a bucket converts to the same bytes as one on the disk."""

import asyncio
import shutil

import pytest

from nemoserve import convert
from nemoserve.errors import ConfigError
from tests.checkpoint.folders import folder_with_copy
from tests.support.references import TRAINED, ZARR, Reference

ONLY_NAMES_ITS_TOKENIZER = Reference("nemo1-llama31-torchdist")
HUB_LOCATIONS = ["some-org/model", "hf://some-org/model", "hf://some-org/model@main/m.nemo"]
COMMIT = "a" * 40


@pytest.fixture
def add_to_hub_cache(tmp_path, monkeypatch):
    """Takes the Hub's client offline with an empty cache, and gives a function that puts a repository into it."""
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)

    def add(repository, folder):
        home = tmp_path / "hub" / f"models--{repository.replace('/', '--')}"
        shutil.copytree(folder, home / "snapshots" / COMMIT)
        (home / "refs").mkdir()
        (home / "refs/main").write_text(COMMIT)

    return add


@pytest.fixture
def cached_checkpoint(add_to_hub_cache, tmp_path):
    repository = folder_with_copy(tmp_path / "repository", ONLY_NAMES_ITS_TOKENIZER.path, "m.nemo")
    add_to_hub_cache("some-org/model", repository)


@pytest.mark.parametrize("location", HUB_LOCATIONS)
@pytest.mark.usefixtures("add_to_hub_cache")
def test_a_hub_id_that_is_not_cached_is_refused_offline(location, tmp_path):
    with pytest.raises(ConfigError, match="Cannot fetch some-org/model"):
        convert(location, tmp_path / "out")


@pytest.mark.parametrize("location", HUB_LOCATIONS)
@pytest.mark.usefixtures("cached_checkpoint")
def test_a_named_tokenizer_that_is_not_cached_is_asked_for(location, tmp_path):
    with pytest.raises(ConfigError, match=r"only names its tokenizer.*--tokenizer"):
        convert(location, tmp_path / "out")


@pytest.mark.parametrize("location", HUB_LOCATIONS)
@pytest.mark.usefixtures("cached_checkpoint")
def test_a_hub_id_and_the_tokenizer_that_it_names_come_from_the_cache(location, add_to_hub_cache, assert_converts_like):
    add_to_hub_cache("example-org/tiny-llama-3.1", ONLY_NAMES_ITS_TOKENIZER.tokenizer)
    assert_converts_like(ONLY_NAMES_ITS_TOKENIZER, location)


def test_a_file_on_s3_converts(s3, assert_converts_like):
    s3.put(str(ZARR.path), "models/mon modèle.nemo")
    assert_converts_like(ZARR, "s3://models/mon modèle.nemo")


def test_a_folder_on_s3_converts(s3, assert_converts_like):
    s3.put(str(TRAINED.path), "models/run", recursive=True)
    assert_converts_like(TRAINED, "s3://models/run/weights/")


def test_an_object_that_is_not_on_s3_is_reported_as_missing(s3, tmp_path):
    s3.pipe("models/other.nemo", b"content")
    with pytest.raises(ConfigError, match="does not exist"):
        convert("s3://models/absent.nemo", tmp_path / "out")


def test_reads_from_s3_run_in_parallel(s3, assert_converts_like, tmp_path, monkeypatch):
    s3.put(str(ZARR.unpacked(tmp_path / "source")), "models/run", recursive=True)
    client_class = type(s3)
    real_cat_file = client_class._cat_file
    two_at_once = asyncio.Barrier(2)
    arrival_order = []

    async def wait_for_the_other_reader(self, path, start, end):
        if path.endswith(("word_embeddings.weight/0.0", "linear_qkv.layer_norm_weight/0.0")):
            arrival_order.append(await asyncio.wait_for(two_at_once.wait(), 60))
        return await real_cat_file(self, path, start=start, end=end)

    client_class.clear_instance_cache()
    monkeypatch.setattr(client_class, "_cat_file", wait_for_the_other_reader)
    assert_converts_like(ZARR, "s3://models/run")
    assert sorted(arrival_order) == [0, 1]
