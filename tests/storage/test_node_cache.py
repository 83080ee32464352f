"""What a node keeps of a bucket is sound, bounded, and never taken from a user."""

import random
from concurrent.futures import ThreadPoolExecutor

import pytest

from nemoserve.errors import CheckpointError, ConfigError, NoSpaceError, OutputError, SourceUnavailableError
from nemoserve.storage import sealed_folders
from nemoserve.storage.blobs import memory_blob
from nemoserve.storage.node_cache import NodeCache
from nemoserve.storage.sealed_folders import upload_sealed
from tests.support.references import contents
from tests.support.stores import CUT

A, B, C = (f"s3://models/{name}" for name in "abc")
FILES = {"weights": random.Random(0).randbytes(2500), "config.json": b"{}", "empty": b""}
ROOM_FOR_TWO = "5100"


@pytest.fixture
def cache(s3, tmp_path, monkeypatch):
    """A node's cache, and three sealed folders in the bucket, whose weights each have three blocks."""
    monkeypatch.setattr(sealed_folders, "BLOCK_BYTES", 1000)
    for url in (A, B, C):
        upload_sealed({name: memory_blob(name, content) for name, content in FILES.items()}, url, about={})
    return NodeCache(tmp_path / "node")


def kept(cache):
    return [url for url in (A, B, C) if cache.folder_for(url).exists()]


def ranges_of_weights(requests):
    return sorted(request.headers["Range"] for request in requests if request.path.endswith("/weights"))


def test_many_workers_fetch_a_folder_once_and_in_ranges(cache, s3_gate):
    requests = s3_gate.watch()
    with ThreadPoolExecutor(4) as pool:
        for lease in pool.map(NodeCache(cache.root).hold, [A] * 4):
            lease.close()
    assert contents(cache.folder_for(A)) == FILES
    assert ranges_of_weights(requests) == ["bytes=0-999", "bytes=1000-1999", "bytes=2000-2499"]


def test_a_node_that_has_a_copy_does_not_need_the_bucket(cache, s3_gate):
    cache.hold(A).close()
    s3_gate.refuse = lambda request: 500
    with cache.hold(A):
        assert contents(cache.folder_for(A)) == FILES
    with pytest.raises(SourceUnavailableError):
        cache.hold(B)


@pytest.mark.parametrize("fault", [500, 503, CUT])
def test_a_fault_in_one_range_costs_only_that_range(fault, cache, s3_gate):
    def fail_once(request):
        return fault if request.headers.get("Range") == "bytes=1000-1999" and not s3_gate.refused else None

    s3_gate.refuse = fail_once
    with cache.hold(A):
        assert contents(cache.folder_for(A)) == FILES
    assert len(s3_gate.refused) == 1


def test_an_object_with_one_wrong_byte_is_refused_and_not_kept(cache, s3):
    damaged = bytearray(FILES["weights"])
    damaged[1500] ^= 1
    s3.pipe("models/a/weights", bytes(damaged))
    with pytest.raises(CheckpointError, match="s3://models/a/weights differs from the digest"):
        cache.hold(A)
    assert kept(cache) == []


@pytest.mark.parametrize("damage", [lambda path: path.unlink(), lambda path: path.write_bytes(b"x")])
def test_a_copy_that_was_tampered_with_is_fetched_again(damage, cache):
    cache.hold(A).close()
    damage(cache.folder_for(A) / "weights")
    with cache.hold(A):
        assert contents(cache.folder_for(A)) == FILES


def test_the_copy_that_was_used_longest_ago_makes_room(cache, monkeypatch):
    monkeypatch.setenv("NEMOSERVE_NODE_CACHE_BYTES", ROOM_FOR_TWO)
    for url in (A, B, A, C):
        cache.hold(url).close()
    assert kept(cache) == [A, C]


def test_a_copy_in_use_is_never_evicted(cache, monkeypatch):
    monkeypatch.setenv("NEMOSERVE_NODE_CACHE_BYTES", ROOM_FOR_TWO)
    with cache.hold(A):
        cache.hold(B).close()
        with cache.hold(C), pytest.raises(NoSpaceError, match="raise NEMOSERVE_NODE_CACHE_BYTES"):
            cache.hold(B)
    assert kept(cache) == [A, C]


def test_what_a_killed_fetch_left_is_not_served_and_does_not_stay(cache):
    for url in (A, B):
        cache.folder_for(url).mkdir(parents=True)
        (cache.folder_for(url) / "weights").write_bytes(bytes(2500))
    with cache.hold(A):
        assert contents(cache.folder_for(A)) == FILES
    assert kept(cache) == [A]


def test_a_folder_without_its_seal_does_not_count(cache, s3):
    s3.rm_file("models/a/seal.json")
    with pytest.raises(CheckpointError, match="no longer in the cache"):
        cache.hold(A)


@pytest.mark.parametrize(
    ("seal", "error", "cause"),
    [
        (b'{"format_version": 2}', OutputError, "Upgrade nemoserve"),
        (b'{"format_version": 1, "files": {"../x": {"size": 0, "blocks": []}}}', CheckpointError, "outside the folder"),
    ],
)
def test_a_seal_that_cannot_be_followed_is_refused(seal, error, cause, cache, s3):
    s3.pipe("models/a/seal.json", seal)
    with pytest.raises(error, match=cause):
        cache.hold(A)


def test_a_limit_that_is_no_number_is_named(cache, monkeypatch):
    monkeypatch.setenv("NEMOSERVE_NODE_CACHE_BYTES", "10Gi")
    with pytest.raises(ConfigError, match="NEMOSERVE_NODE_CACHE_BYTES is '10Gi'"):
        cache.hold(A)
