"""A cache, converted folders, an upload and a half-done batch, all written by commit 95b29a7, open unchanged."""

import json

import pytest
from safetensors import deserialize

from nemoserve import convert
from nemoserve.adapters import catalog
from nemoserve.adapters.base import AdapterBase
from nemoserve.adapters.catalog import AdapterCatalog
from nemoserve.adapters.store import AdapterStore
from nemoserve.batch.models import prepare_batch_model
from nemoserve.batch.opening import open_journal
from nemoserve.checkpoint.prompts import PromptFormat
from nemoserve.config import ModelArgs
from nemoserve.conversion.cache import Cache
from nemoserve.conversion.in_memory import read_tensors
from nemoserve.conversion.manifest import digest_of
from nemoserve.engine.model_folder import prepare_folder
from tests.released.stored import BATCH_MODEL_ARGS, CHECKPOINT, JSON_ADAPTER, unpack_stored
from tests.support.references import contents, run_cli


@pytest.fixture
def stored(tmp_path):
    return unpack_stored(tmp_path / "stored")


def test_a_cached_model_is_served_as_it_is(stored):
    (folder,) = stored.glob("cache/v1/models/*")
    before = contents(folder)

    prepared = prepare_folder(ModelArgs(checkpoint=str(CHECKPOINT), cache_dir=str(stored / "cache")))

    assert prepared.folder == folder
    assert not prepared.converted
    assert contents(folder) == before


def test_the_cache_command_lists_a_cached_model_with_its_source(stored, capsys):
    status, printed = run_cli(capsys, "cache", "list", "--cache-dir", stored / "cache")
    assert status == 0
    assert "atlas.nemo" in printed


def test_a_model_that_left_its_weights_in_the_checkpoint_loads_them(stored):
    (folder,) = stored.glob("memory-cache/v1/models/*")
    # The file names its checkpoint by path and inode, so it is pointed at this copy, in that commit's own way.
    stat = CHECKPOINT.stat()
    stamp = f"{CHECKPOINT} {stat.st_ino} {stat.st_size} {stat.st_mtime_ns} {stat.st_ctime_ns}"
    source = json.loads((folder / "source.json").read_text())
    (folder / "source.json").write_text(
        json.dumps(source | {"checkpoint": str(CHECKPOINT), "files": digest_of([stamp])})
    )
    (weights,) = stored.glob("converted/*.safetensors")

    loaded = {target.name: bytes(data) for target, data in read_tensors(folder, lambda name: True)}

    assert loaded == {name: bytes(tensor["data"]) for name, tensor in deserialize(weights.read_bytes())}


def test_a_converted_model_passes_verify(stored, capsys):
    status, printed = run_cli(capsys, "verify", CHECKPOINT, stored / "converted")
    assert status == 0, printed


def test_a_converted_adapter_passes_verify(stored, capsys):
    status, printed = run_cli(capsys, "verify", JSON_ADAPTER, stored / "converted-adapter", "--base", CHECKPOINT)
    assert status == 0, printed


def test_an_adapter_can_be_converted_against_a_converted_model(stored):
    adapter = convert(JSON_ADAPTER, stored / "again", base=stored / "converted")
    name = "adapter_model.safetensors"
    assert contents(adapter)[name] == contents(stored / "converted-adapter")[name]


def test_an_adapters_prompt_format_is_read_whole(stored):
    written = json.loads((stored / "converted-adapter/prompt_format.json").read_text())
    prompt_format = PromptFormat.from_json(written)
    assert prompt_format.chat_template == written["chat_template"]
    assert prompt_format.add_bos == written["add_bos"]
    assert list(prompt_format.stops) == written["stops"]


def catalog_of(stored):
    """As the model's Converter makes it, after it has looked through the adapters."""
    (model,) = stored.glob("cache/v1/models/*")
    base = AdapterBase.from_folder(model)
    store = AdapterStore(Cache(stored / "cache").adapters_folder("atlas", base.fingerprint), base, max_rank=64)
    adapters = AdapterCatalog(store, {}, str(stored / "adapter_dir"))
    adapters.scan()
    adapters.scan()
    while adapters.convert_next():
        pass
    return adapters


def test_an_uploaded_adapter_keeps_its_version_and_its_files(stored, monkeypatch):
    monkeypatch.setattr(catalog, "STABLE_AFTER_S", 0)
    (version,) = stored.glob("cache/v1/adapters/*/versions/*")
    before = contents(version)

    adapters = catalog_of(stored)

    view = adapters.views()["pirate"]
    assert view.usable
    assert adapters.store.versions / view.version == version
    assert contents(version) == before


def test_an_uploaded_adapter_is_still_served_if_its_replacement_is_broken(stored, monkeypatch):
    """Only the record of its name, which that commit wrote, can say which version it had."""
    monkeypatch.setattr(catalog, "STABLE_AFTER_S", 0)
    (version,) = stored.glob("cache/v1/adapters/*/versions/*")
    (stored / "adapter_dir/pirate.nemo").write_bytes(b"not an archive" * 100)

    view = catalog_of(stored).views()["pirate"]

    assert view.usable
    assert view.version == version.name


def test_a_half_done_batch_goes_on_with_the_lines_that_have_no_record(stored):
    output = stored / "batch/out.jsonl"
    *whole_records, _torn = output.read_bytes().splitlines(keepends=True)
    model = prepare_batch_model("atlas", ModelArgs(**BATCH_MODEL_ARGS), ["json"])
    fingerprints = {"atlas": model.fingerprint_of(None), "atlas:json": model.fingerprint_of("json")}

    with open_journal(stored / "batch/in.jsonl", output, restart=False) as journal:
        journal.require_same_models(fingerprints, answered={"atlas": 1, "atlas:json": 2})
        pending = [line.position for line in journal.index.pending()]

    assert pending == [3, 5, 6]
    assert output.read_bytes() == b"".join(whole_records)
