"""The conversion cache in a bucket."""

import itertools
from concurrent.futures import ThreadPoolExecutor

import pytest

from nemoserve import convert
from nemoserve.config import ModelArgs
from nemoserve.conversion import bucket_cache
from nemoserve.conversion.bucket_cache import BucketCache
from nemoserve.conversion.in_memory import read_tensors
from nemoserve.engine.model_folder import prepare_folder
from nemoserve.engine.sizing.model_shape import ModelShape
from nemoserve.errors import SourceUnavailableError
from nemoserve.storage.node_cache import NodeCache
from tests.support.killing import KilledError, die_at_write
from tests.support.references import LORA, TRAINED, ZARR, contents, run_cli
from tests.support.stores import ClockAhead, writes_among

CACHE = "s3://models/cache"
CHECKPOINT = "s3://models/m.nemo"

pytestmark = pytest.mark.usefixtures("small_shards", "checkpoint")


@pytest.fixture
def checkpoint(s3):
    s3.put(str(ZARR.path), "models/m.nemo")


@pytest.fixture
def on_disk(tmp_path, small_shards):
    return contents(convert(ZARR.path, tmp_path / "on-disk"))


@pytest.fixture
def later(monkeypatch):
    """Moves the cache's clock on by so many seconds."""
    return lambda seconds: monkeypatch.setattr(bucket_cache, "time", ClockAhead(seconds))


def prepare(checkpoint=CHECKPOINT, **settings):
    return prepare_folder(ModelArgs(checkpoint=str(checkpoint), cache_dir=CACHE, **settings))


def fetched(prepared):
    NodeCache.that_holds(prepared.folder).hold(prepared.url).close()
    return prepared.folder


def test_a_node_gets_the_bytes_of_a_conversion_on_disk(on_disk, tmp_path):
    prepared = prepare()
    assert prepared.converted
    assert not prepared.folder.exists(), "the node that converts keeps nothing"
    assert ModelShape.from_folder(prepared.folder, prepared.url) == ModelShape.from_folder(tmp_path / "on-disk")
    assert contents(fetched(prepared)) == on_disk


def test_a_second_start_reads_nothing_of_the_checkpoint_and_needs_no_right_to_write(s3_gate):
    first = prepare()
    reads_and_writes = {("GET", "/models/m.nemo"), ("PUT", f"{first.url.removeprefix('s3:/')}/used")}
    s3_gate.refuse = lambda request: 403 if (request.method, request.path) in reads_and_writes else None
    second = prepare()
    assert (second.url, second.converted) == (first.url, False)


def test_a_replaced_checkpoint_is_converted_anew(s3):
    first = prepare()
    s3.pipe("models/m.nemo", ZARR.path.read_bytes() + bytes(1024))
    second = prepare()
    assert second.converted
    assert second.url != first.url


def test_a_copy_of_a_local_checkpoint_is_found_by_its_content(tmp_path):
    first = prepare(ZARR.path)
    (tmp_path / "copy.nemo").write_bytes(ZARR.path.read_bytes())
    second = prepare(tmp_path / "copy.nemo")
    assert (second.url, second.converted) == (first.url, False)


def test_an_entry_that_has_lost_a_file_is_made_whole(s3, on_disk):
    s3.rm_file(s3.glob(f"{prepare().url}/*.safetensors")[0])
    prepared = prepare()
    assert prepared.converted
    assert contents(fetched(prepared)) == on_disk


def test_an_outage_is_not_taken_for_an_empty_cache(s3_gate):
    prepare()
    s3_gate.refuse = lambda request: 503 if request.path.endswith("seal.json") else None
    with pytest.raises(SourceUnavailableError):
        prepare()


def test_two_writers_of_one_entry_do_no_harm(on_disk):
    with ThreadPoolExecutor(3) as pool:
        results = list(pool.map(prepare, [CHECKPOINT] * 3))
    assert len({prepared.url for prepared in results}) == 1
    assert contents(fetched(results[0])) == on_disk


def test_a_kill_at_any_write_leaves_nothing_half_made_to_be_served(s3, s3_gate, on_disk, monkeypatch, tmp_path):
    for step in itertools.count():
        if s3.exists("models/cache"):
            s3.rm("models/cache", recursive=True)
        monkeypatch.setenv("NEMOSERVE_NODE_CACHE_DIR", str(tmp_path / f"node-{step}"))
        with monkeypatch.context() as patch:
            die_at_write(patch, step)
            try:
                prepare(ZARR.path)
                break
            except KilledError:
                pass
        receipts = s3.glob("models/cache/v1/models/*/receipts/*")
        requests = s3_gate.watch()
        assert contents(fetched(prepare(ZARR.path))) == on_disk, step
        written = {request.path.rpartition("/")[2] for request in writes_among(requests)}
        assert written.isdisjoint(name.rpartition("/")[2].removesuffix(".json") for name in receipts), step
    assert step > 10


def test_what_a_killed_conversion_left_goes_with_a_conversion_a_day_later(s3, monkeypatch, later):
    with monkeypatch.context() as patch:
        die_at_write(patch, 3)
        with pytest.raises(KilledError):
            prepare()
    assert [entry.sources for entry in BucketCache(CACHE).entries()] == [["(unfinished)"]]
    later(bucket_cache.UNFINISHED_KEPT_S + 60)
    prepare(TRAINED.path)
    assert [entry.sources for entry in BucketCache(CACHE).entries()] == [[str(TRAINED.path)]]


def test_prune_spares_what_was_used_of_late(s3, capsys, later):
    prepare()
    status, printed = run_cli(capsys, "cache", "prune", "--cache-dir", CACHE)
    assert status == 0
    assert "Removed 0 model(s)" in printed
    assert CHECKPOINT in printed
    later(bucket_cache.IN_USE_FOR_S + 60)
    assert "Removed 1 model(s)" in run_cli(capsys, "cache", "prune", "--cache-dir", CACHE)[1]
    assert s3.find("models/cache") == []


def test_a_merged_model_is_an_entry_of_its_own(tmp_path):
    merged = prepare(merge=str(LORA.path))
    assert merged.url != prepare().url
    assert contents(fetched(merged)) == contents(convert(ZARR.path, tmp_path / "merged", merge=LORA.path))


def test_a_hugging_face_model_is_copied_once_for_all_nodes(on_disk, tmp_path):
    first = prepare(tmp_path / "on-disk")
    assert contents(fetched(first)) == on_disk
    assert not prepare(tmp_path / "on-disk").converted


def test_with_weights_in_memory_a_node_fetches_only_the_small_files():
    folder = fetched(prepare(weight_storage="memory"))
    assert list(folder.glob("*.safetensors")) == []
    assert [target.name for target, _ in read_tensors(folder, "model.norm.weight".__eq__)] == ["model.norm.weight"]
