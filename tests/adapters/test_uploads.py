"""Adding, replacing and removing adapters as the HTTP API does."""

import math

import pytest

from nemoserve import convert
from nemoserve.adapters.uploads import Uploads
from nemoserve.errors import RefusedError
from tests.support.peft_adapters import set_lora_value
from tests.support.references import LORA, LORA_TP2, pack


def test_a_bad_upload_leaves_the_old_version(service):
    LORA.unpacked(service.folder / "a")
    old_version = service.scan_twice()["a"].version
    with pytest.raises(RefusedError, match=r"^the upload is truncated"):
        service.upload("a", LORA_TP2.path.read_bytes()[:9000])
    assert service.scan_twice()["a"].version == old_version


def test_a_good_upload_replaces_a_folder_at_once(service):
    LORA.unpacked(service.folder / "a")
    service.scan_twice()
    version, is_new = service.upload("a", LORA_TP2.path.read_bytes())
    assert not is_new
    assert service.catalog.views()["a"].version == version
    assert [path.name for path in service.folder.iterdir()] == ["a.nemo"]
    assert service.scan_twice()["a"].version == version
    assert service.conversions == 1, "a scan converted the upload again"


def test_a_name_in_the_serve_config_takes_no_upload(start_service):
    service = start_service(configured={"a": str(LORA.path)})
    service.copy_in(LORA_TP2, "a")
    service.scan_twice()
    with pytest.raises(RefusedError, match="named in the serve config"):
        service.upload("a", LORA.path.read_bytes())


def test_an_upload_with_a_nan_is_refused(service, base, tmp_path):
    adapter = set_lora_value(convert(LORA.path, tmp_path / "peft", base=base), "B", math.nan)
    archive = pack(adapter, tmp_path / "a.tar")
    with pytest.raises(RefusedError, match=r"lora_B\.weight holds a NaN") as raised:
        service.upload("a", archive.read_bytes())
    assert raised.value.status == 422


def test_replacing_and_deleting_on_s3_spare_a_name_that_begins_alike(s3, start_service, tmp_path):
    service = start_service(bucket="s3://models/adapters")
    s3.put(str(LORA.unpacked(tmp_path / "source")), "models/adapters/a", recursive=True)
    s3.put(str(LORA_TP2.path), "models/adapters/ab.nemo")
    views = service.scan_twice()

    version, is_new = service.upload("a", LORA_TP2.path.read_bytes())
    assert version == views["ab"].version
    assert not is_new
    assert s3.find("models") == ["models/adapters/a.nemo", "models/adapters/ab.nemo"]
    assert service.scan_twice().keys() == {"a", "ab"}
    assert service.conversions == 2, "a scan converted the upload again"

    Uploads(service.catalog).delete("a")
    assert s3.find("models") == ["models/adapters/ab.nemo"]
