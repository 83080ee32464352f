"""The catalog follows an `adapter_dir` that people change by hand."""

import shutil

import pytest

from nemoserve import convert
from nemoserve.adapters.views import AdapterState
from tests.adapters.service import JUNK
from tests.support.references import LORA, LORA_TP2, Reference, edit_adapter_weights, pack


def test_an_empty_folder_has_no_adapters(service):
    assert service.scan_twice() == {}


def test_whatever_lands_is_served_under_its_name(service, base, tmp_path):
    service.scan_twice()
    shutil.copy(LORA.path, service.folder / "Acme Café.v2.NEMO")
    LORA.unpacked(service.folder / "unpacked")
    peft = convert(LORA_TP2.path, tmp_path / "peft", base=base)
    pack(peft, service.folder / "peft.tar.gz", top="peft", mode="w:gz")
    for stray in ("README.md", ".hidden.nemo", "download.nemo.part"):
        (service.folder / stray).write_text("not an adapter")

    views = service.scan_twice()
    states = {name: view.state for name, view in views.items()}
    assert states == dict.fromkeys(["Acme Café.v2", "unpacked", "peft"], AdapterState.READY)
    assert views["Acme Café.v2"].version == views["unpacked"].version
    assert LORA_TP2.logit_error(base, service.store.versions / views["peft"].version) < 1e-3


def test_an_adapter_is_converted_once(service):
    service.copy_in(LORA, "a")
    views = service.scan_twice()
    assert service.scan_twice() == views
    assert service.conversions == 1


def test_a_restart_converts_nothing_again(service, start_service):
    service.copy_in(LORA, "a")
    views = service.scan_twice()
    restarted = start_service()
    assert restarted.catalog.views() == views
    assert restarted.scan_twice() == views
    assert restarted.conversions == 0


def test_a_restart_with_a_lower_rank_limit_refuses_what_was_served(service, start_service):
    service.copy_in(LORA, "a")
    service.scan_twice()
    assert start_service(max_rank=4).scan_twice()["a"].state is AdapterState.BROKEN


def test_a_file_overwritten_inside_a_folder_gives_a_new_version_at_the_second_scan(service):
    source = LORA.unpacked(service.folder / "a")
    old_version = service.scan_twice()["a"].version
    edit_adapter_weights(source, lambda state: {key: -value for key, value in state.items()})
    assert service.scan()["a"].version == old_version
    assert service.scan()["a"].version != old_version


@pytest.mark.parametrize("copied_bytes", [0, 100, 512, 30_000])
def test_a_copy_that_stalls_counts_as_broken_only_after_a_minute(copied_bytes, service):
    (service.folder / "a.nemo").write_bytes(LORA.path.read_bytes()[:copied_bytes])
    for _ in range(5):
        assert service.scan(after=10)["a"].state is AdapterState.ARRIVING, f"after {service.now} s"

    view = service.scan(after=60)["a"]
    assert view.state is AdapterState.BROKEN
    assert "truncated" in view.error

    service.copy_in(LORA, "a")
    assert service.scan_twice()["a"].state is AdapterState.READY


def test_a_folder_is_not_served_until_every_rank_is_there(service, tmp_path):
    source = LORA_TP2.unpacked(service.folder / "a")
    (source / "mp_rank_01").rename(tmp_path / "later")
    assert service.scan_twice()["a"].state is AdapterState.ARRIVING
    (tmp_path / "later").rename(source / "mp_rank_01")
    assert service.scan_twice()["a"].state is AdapterState.READY


@pytest.mark.parametrize("restart", [False, True], ids=["running", "restarted"])
@pytest.mark.parametrize(
    ("content", "cause"),
    [(JUNK, "not a tar"), (Reference("atlas-json").path.read_bytes(), "architecture")],
    ids=["junk", "other base"],
)
def test_a_broken_replacement_leaves_the_old_version(content, cause, restart, service, start_service):
    service.copy_in(LORA, "replaced")
    good_version = service.scan_twice()["replaced"].version
    for name in ("replaced", "new"):
        (service.folder / f"{name}.nemo").write_bytes(content)
    views = service.scan_twice()
    if restart:
        views = start_service().scan_twice()

    assert views["replaced"].state is AdapterState.READY
    assert views["replaced"].version == good_version
    assert cause in views["replaced"].error
    assert views["new"].state is AdapterState.BROKEN
    assert cause in views["new"].error


def test_a_name_that_two_sources_claim_is_not_served(start_service):
    service = start_service(configured={"a": str(LORA.path)})
    assert service.scan_twice()["a"].state is AdapterState.READY
    service.copy_in(LORA_TP2, "a")
    view = service.scan_twice()["a"]
    assert view.state is AdapterState.CONFLICT
    assert view.version is None
    assert str(LORA.path) in view.error


def test_a_wanted_or_new_adapter_overtakes_a_backlog(service):
    catalog = service.catalog
    for name in ("a", "b", "c"):
        service.copy_in(LORA, name)
    catalog.scan()
    service.copy_in(LORA, "A-late")
    for _ in range(2):
        service.now += 2
        catalog.scan()

    catalog.convert_next(wanted=["b"])
    catalog.convert_next(wanted=["b"])
    converted = {name for name, view in catalog.views().items() if view.version}
    assert converted == {"b", "A-late"}


def test_an_adapter_dir_on_s3_is_followed(s3, start_service, base, tmp_path):
    service = start_service(bucket="s3://models/adapters")
    assert service.scan_twice() == {}
    s3.put(str(LORA.unpacked(tmp_path / "source")), "models/adapters/a", recursive=True)
    version = service.scan_twice()["a"].version
    assert LORA.logit_error(base, service.store.versions / version) < 1e-3
