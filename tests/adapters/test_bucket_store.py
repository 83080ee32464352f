"""Converted adapters in a bucket, and how an engine's node gets them."""

import itertools

import pytest

from nemoserve import convert
from nemoserve.adapters import bucket_store
from nemoserve.adapters.views import AdapterState
from nemoserve.conversion.bucket_cache import IN_USE_FOR_S
from nemoserve.engine.fetching import ThisNode, adapter_folder
from nemoserve.errors import RefusedError
from nemoserve.storage.node_cache import NodeCache
from tests.adapters.service import Service
from tests.support.killing import KilledError, die_at_write
from tests.support.references import LORA, LORA_TP2, contents
from tests.support.stores import ClockAhead

STORE = "s3://models/store"


@pytest.fixture
def start(base, s3, tmp_path_factory):
    """Starts a service on a node of its own."""
    return lambda: Service(base, tmp_path_factory.mktemp("node"), bucket="s3://models/adapters", cache=STORE)


@pytest.fixture
def node(tmp_path):
    return NodeCache(tmp_path / "node")


def versions(s3):
    return {key.split("/")[3] for key in s3.find(f"{STORE}/versions")}


def fetched(node, version):
    node.hold(f"{STORE}/versions/{version}").close()
    return contents(node.folder_for(f"{STORE}/versions/{version}"))


def test_an_upload_reaches_a_node_and_outlives_the_one_that_took_it(start, node, base, tmp_path):
    version, _ = start().upload("a", LORA.path.read_bytes())
    assert fetched(node, version) == contents(convert(LORA.path, tmp_path / "lora", base=base))
    restarted = start()
    assert restarted.scan_twice()["a"].version == version
    assert restarted.conversions == 0


def test_an_outage_takes_no_adapter_away(start, s3_gate):
    service = start()
    service.upload("a", LORA.path.read_bytes())
    s3_gate.refuse = lambda request: 500
    assert service.scan()["a"].state is AdapterState.READY
    assert "Cannot read s3://models/adapters" in service.catalog.folder_fault


def test_a_kill_at_any_write_of_an_upload_leaves_the_old_adapter_or_the_new(start, s3, node, monkeypatch):
    new, _ = start().upload("a", LORA_TP2.path.read_bytes())
    for step in itertools.count():
        s3.rm(STORE, recursive=True)
        service = start()
        old, _ = service.upload("a", LORA.path.read_bytes())
        with monkeypatch.context() as patch:
            die_at_write(patch, step)
            try:
                service.upload("a", LORA_TP2.path.read_bytes())
                break
            except KilledError:
                pass
        served = start().scan_twice()["a"].version
        assert served in (old, new), step
        assert f"models/store/versions/{served}/seal.json" in s3.find(STORE), step
    assert step > 4


def test_a_replaced_version_goes_once_no_process_has_needed_it_of_late(start, s3, monkeypatch):
    service = start()
    old, _ = service.upload("a", LORA.path.read_bytes())
    new, _ = service.upload("a", LORA_TP2.path.read_bytes())
    service.scan(in_use=[old])
    start().scan()
    assert versions(s3) == {old, new}
    monkeypatch.setattr(bucket_store, "time", ClockAhead(IN_USE_FOR_S + 60))
    start().scan()
    assert versions(s3) == {new}


async def test_an_adapter_that_cannot_be_fetched_now_is_a_503(start, node, s3_gate):
    version, _ = start().upload("a", LORA.path.read_bytes())
    s3_gate.refuse = lambda request: 500
    with pytest.raises(RefusedError, match="could not be fetched") as raised:
        async with adapter_folder(f"{STORE}/versions/{version}", ThisNode(node)):
            pass
    assert raised.value.status == 503
