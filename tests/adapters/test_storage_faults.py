"""A disk or a bucket that fails is reported, and is never taken for a broken or a removed adapter."""

import errno
import shutil

import pytest

from nemoserve.adapters.views import AdapterState
from tests.support.references import LORA, LORA_TP2


def test_a_full_disk_is_reported_and_the_adapter_converts_once_there_is_room(service, monkeypatch):
    service.copy_in(LORA, "old")
    service.scan_twice()
    service.copy_in(LORA_TP2, "old")
    service.copy_in(LORA_TP2, "new")

    full = shutil.disk_usage(service.folder)._replace(free=0)
    with monkeypatch.context() as patched:
        patched.setattr(shutil, "disk_usage", lambda path: full)
        for seconds in (2, 1000):
            service.scan()
            service.scan(after=seconds)
            error = service.request_error("new")
            assert error.status == 503
            assert "Retry-After" in error.headers
            assert "Not enough disk space" in str(error)
            assert service.ingress().status()["errors"].keys() == {"old", "new"}

    assert service.scan(after=10)["new"].state is AdapterState.READY
    assert service.ingress().status()["errors"] == {}


@pytest.mark.parametrize(("code", "cause"), [(errno.EACCES, "Permission denied"), (errno.EIO, "Input/output error")])
def test_a_folder_that_cannot_be_read_has_not_lost_its_adapters(code, cause, start_service, tmp_path, failing_disk):
    service = start_service(configured={"named": str(tmp_path / "named.nemo")})
    service.copy_in(LORA, "a")
    before = service.scan_twice()["a"]

    with failing_disk(service.folder, code):
        shutil.copy(LORA.path, tmp_path / "named.nemo")
        views = service.scan_twice()
        assert views["a"] == before
        assert views["named"].state is AdapterState.READY
        assert service.request_error("unseen").status == 503
        assert cause in service.ingress().status()["errors"]["*"]

    service.scan()
    assert service.request_error("unseen").status == 404


def test_a_subfolder_that_cannot_be_read_holds_up_no_other_adapter(service, failing_disk):
    LORA.unpacked(service.folder / "served")
    version = service.scan_twice()["served"].version
    LORA.unpacked(service.folder / "new")
    service.copy_in(LORA_TP2, "other")

    with failing_disk(service.folder / "served", errno.EACCES), failing_disk(service.folder / "new", errno.EACCES):
        views = service.scan_twice()
        assert views["served"].version == version
        assert "Permission denied" in views["served"].error
        assert views["other"].state is AdapterState.READY
        assert service.request_error("new").status == 503

    assert service.scan_twice()["new"].state is AdapterState.READY


def test_an_adapter_that_a_bucket_lists_but_refuses_to_give_is_tried_again(s3, s3_gate, start_service):
    service = start_service(bucket="s3://models/adapters")
    s3.put(str(LORA.path), "models/adapters/a.nemo")
    s3_gate.refuse = lambda request: 403 if "Range" in request.headers else None
    service.scan_twice()
    assert service.request_error("a").status == 503
    s3_gate.refuse = lambda request: None
    assert service.scan(after=10)["a"].state is AdapterState.READY


def test_a_bucket_that_refuses_has_not_lost_its_adapters(s3, s3_gate, start_service):
    service = start_service(bucket="s3://models/adapters")
    s3.put(str(LORA.path), "models/adapters/a.nemo")
    before = service.scan_twice()
    assert before["a"].state is AdapterState.READY
    s3_gate.refuse = lambda request: 403
    assert service.scan_twice() == before
