"""`convert` into a bucket, which has no rename and no lock."""

import itertools
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest

from nemoserve import convert
from nemoserve.conversion.bucket_cache import BucketCache
from nemoserve.conversion.bucket_output import write_to_bucket
from nemoserve.conversion.options import ConversionOptions
from nemoserve.conversion.shard_jobs import run_here
from nemoserve.errors import ConfigError, NemoserveError, OutputError
from nemoserve.local.conversion_job import ConversionJob
from nemoserve.storage import sealed_folders, uploading
from nemoserve.storage.node_cache import NodeCache
from tests.support.killing import KilledError, die_at_write
from tests.support.references import LORA, TRAINED, ZARR, contents, run_cli
from tests.support.stores import CUT, bucket_contents, writes_among

OUT = "s3://models/out"

pytestmark = pytest.mark.usefixtures("small_shards")


@pytest.fixture
def on_disk(tmp_path, small_shards):
    """What a conversion of each reference to a disk writes."""
    return {reference: contents(convert(reference.path, tmp_path / reference.name)) for reference in (ZARR, TRAINED)}


def stored(s3):
    return bucket_contents(s3, "models/out")


def shards_among(requests):
    return sorted(request.path for request in writes_among(requests) if request.path.endswith(".safetensors"))


def test_bucket_to_bucket_gives_the_bytes_of_a_conversion_on_disk(s3, on_disk, capsys):
    s3.put(str(TRAINED.path), "models/run", recursive=True)
    status, printed = run_cli(capsys, "convert", "s3://models/run", f"{OUT}/")
    assert status == 0
    assert f"Wrote {OUT}\n" in printed
    assert stored(s3) == on_disk[TRAINED]
    assert sum(name.endswith(".safetensors") for name in stored(s3)) > 1
    assert run_cli(capsys, "verify", "s3://models/run", OUT)[0] == 0

    shard = next(name for name in stored(s3) if name.endswith(".safetensors"))
    s3.pipe(f"models/out/{shard}", on_disk[TRAINED][shard][:-2] + b"\x01\x01")
    assert run_cli(capsys, "verify", "s3://models/run", OUT)[0] == 1


def test_an_adapter_is_converted_against_a_base_in_a_bucket(s3, tmp_path):
    base = convert(ZARR.path, "s3://models/base")
    convert(LORA.path, OUT, base=base)
    assert stored(s3) == contents(convert(LORA.path, tmp_path / "lora", base=ZARR.path))


def test_an_earlier_conversion_is_replaced_and_the_users_files_stay(s3, on_disk):
    convert(ZARR.path, OUT)
    s3.pipe("models/out/README.md", b"mine")
    convert(TRAINED.path, OUT)
    assert stored(s3) == on_disk[TRAINED] | {"README.md": b"mine"}


def test_a_folder_that_is_not_ours_is_left_alone(s3):
    s3.pipe("models/out/config.json", b"mine")
    with pytest.raises(OutputError, match="nemoserve did not write it"):
        convert(ZARR.path, OUT)
    assert stored(s3) == {"config.json": b"mine"}


def test_credentials_that_may_only_read_are_told_so(s3, s3_gate):
    s3_gate.refuse = lambda request: 403 if request.method == "PUT" else None
    with pytest.raises(ConfigError, match=r"Access to s3://models/out/\S+ was refused .* that they may write there"):
        convert(ZARR.path, OUT)


@pytest.mark.parametrize("fault", [500, 503, CUT])
def test_a_store_that_fails_the_first_try_at_each_shard_costs_nothing(fault, s3, s3_gate, on_disk):
    s3.put(str(ZARR.path), "models/m.nemo")

    def fail_once(request):
        is_first_try = not any(earlier.path == request.path for earlier in s3_gate.refused)
        reads_weights = request.path.endswith("m.nemo") and request.method == "GET"
        writes_weights = request.path.endswith(".safetensors") and fault != CUT
        return fault if is_first_try and (reads_weights or writes_weights) else None

    s3_gate.refuse = fail_once
    convert("s3://models/m.nemo", OUT)
    s3_gate.watch()
    assert s3_gate.refused
    assert stored(s3) == on_disk[ZARR]


@pytest.mark.parametrize("earlier", [None, pytest.param(TRAINED, marks=pytest.mark.slow)], ids=["new", "replacing"])
def test_a_kill_at_any_write_shows_no_half_model_and_the_next_run_finishes(earlier, s3, on_disk, monkeypatch):
    job = ConversionJob.from_locations(str(ZARR.path), None, None)
    write = partial(write_to_bucket, job.plan(ConversionOptions()), job.weight_sources, OUT, run_here, None)
    whole_models = list(on_disk.values())
    for step in itertools.count():
        if s3.exists("models/out"):
            s3.rm("models/out", recursive=True)
        s3.pipe({f"models/out/{name}": content for name, content in on_disk.get(earlier, {}).items()})
        with monkeypatch.context() as patch:
            die_at_write(patch, step)
            try:
                write()
                break
            except KilledError:
                pass

        left = stored(s3)
        visible = {name: content for name, content in left.items() if not name.startswith(".")}
        assert "config.json" not in visible or visible in whole_models, step
        if earlier and visible != on_disk[earlier]:  # The old model goes only once the new weights are safe.
            new_shards = {content for name, content in on_disk[ZARR].items() if name.endswith(".safetensors")}
            assert new_shards <= set(left.values()), step
        for claim in s3.find("models/out/.nemoserve-partial/claims"):  # It would lapse, which another test shows.
            s3.rm_file(claim)
        write()
        assert stored(s3) == on_disk[ZARR], step
    assert step > 10


def test_a_stopped_conversion_writes_only_the_shards_that_it_lacks(s3, s3_gate, on_disk):
    s3_gate.refuse = lambda request: 500 if "model-00003" in request.path else None
    with pytest.raises(NemoserveError, match="Cannot write s3://models/out/model-00003"):
        convert(ZARR.path, OUT)
    requests = s3_gate.watch()
    progress = []
    convert(ZARR.path, OUT, progress=lambda done, total: progress.append(done / total))
    shards = sorted(f"/models/out/{name}" for name in on_disk[ZARR] if name.endswith(".safetensors"))
    assert shards_among(requests) == shards[2:]
    assert progress == sorted(progress)
    assert progress[-1] == 1
    assert stored(s3) == on_disk[ZARR]


def test_shards_of_another_checkpoint_are_not_taken_up(s3, s3_gate, on_disk):
    s3_gate.refuse = lambda request: 500 if "model-00003" in request.path else None
    with pytest.raises(NemoserveError):
        convert(ZARR.path, OUT, dtype="float16")
    s3_gate.watch()
    convert(ZARR.path, OUT)
    assert stored(s3) == on_disk[ZARR]


def test_the_claim_and_the_parts_of_a_killed_writer_do_not_stay(s3, on_disk, short_claims):
    s3.pipe("models/out/.nemoserve-partial/claims/killed", b"")
    s3.call_s3("create_multipart_upload", Bucket="models", Key="out/model-00001-of-00009.safetensors")
    convert(ZARR.path, OUT)
    assert stored(s3) == on_disk[ZARR]
    assert "Uploads" not in s3.call_s3("list_multipart_uploads", Bucket="models")


def test_a_second_writer_is_turned_away_and_does_no_harm(s3, on_disk):
    has_begun, may_go_on = threading.Event(), threading.Event()

    def stand_still(done, total):
        has_begun.set()
        may_go_on.wait()

    with ThreadPoolExecutor(1) as pool:
        first = pool.submit(convert, ZARR.path, OUT, progress=stand_still)
        try:
            has_begun.wait()
            with pytest.raises(OutputError, match="Another process is writing to s3://models/out"):
                convert(TRAINED.path, OUT)
        finally:
            may_go_on.set()
        first.result()
    assert stored(s3) == on_disk[ZARR]


@pytest.fixture
def in_parts(monkeypatch):
    """Each shard is then uploaded in parts, as a real one is."""
    for module in (uploading, sealed_folders):
        monkeypatch.setattr(module, "BLOCK_BYTES", 50_000)
    monkeypatch.setattr("moto.s3.models.S3_UPLOAD_PART_MIN_SIZE", 50_000)


def is_second_part(request):
    return request.args.get("partNumber") == "2"


def test_a_part_that_fails_once_is_sent_again(s3, s3_gate, on_disk, in_parts):
    s3_gate.refuse = lambda request: 503 if is_second_part(request) and not s3_gate.refused else None
    convert(ZARR.path, OUT)
    assert s3_gate.refused
    assert stored(s3) == on_disk[ZARR]


def test_a_part_that_keeps_failing_leaves_neither_a_shard_nor_its_parts(s3, s3_gate, in_parts):
    s3_gate.refuse = lambda request: 403 if is_second_part(request) else None
    with pytest.raises(ConfigError, match="was refused"):
        convert(ZARR.path, OUT)
    assert list(stored(s3)) == [".nemoserve-partial/begun"]
    assert "Uploads" not in s3.call_s3("list_multipart_uploads", Bucket="models")


def test_the_digests_of_the_parts_are_those_that_a_node_checks(s3, on_disk, in_parts):
    prepared = BucketCache("s3://models/cache").prepare(str(ZARR.path), ConversionOptions())
    with NodeCache.that_holds(prepared.folder).hold(prepared.url):
        assert contents(prepared.folder) == on_disk[ZARR]
