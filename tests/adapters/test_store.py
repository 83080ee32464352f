"""Which of the versions that another process stored a service takes up."""

import json
import math
import shutil

from nemoserve import convert
from nemoserve.adapters.sources import list_sources
from nemoserve.adapters.views import AdapterState
from nemoserve.conversion.manifest import digest_of
from tests.adapters.service import JUNK
from tests.support.peft_adapters import set_lora_value
from tests.support.references import LORA


def store_as_the_first_release(source_folder, store_folder):
    """Record an adapter in an `adapter_dir` as converted already, to the version `old-NAME`."""
    name = source_folder.name
    shutil.copytree(source_folder, store_folder / "versions" / f"old-{name}")
    (source,) = list_sources({}, str(source_folder.parent))[name]
    record = {"name": name, "stamp": source.stamp, "version": f"old-{name}", "rank": 8}
    (store_folder / "names").mkdir(exist_ok=True)
    (store_folder / "names" / digest_of(name)).write_text(json.dumps(record))


def versions_by_name(views):
    return {name: view.version for name, view in views.items()}


def test_what_the_first_release_stored_is_served_unless_it_holds_a_nan(start_service, base, tmp_path):
    sources = {
        name: convert(LORA.path, tmp_path / "adapters" / name, base=base) for name in ("kept", "replaced", "nan")
    }
    set_lora_value(sources["nan"], "B", math.nan)
    for source in sources.values():
        store_as_the_first_release(source, tmp_path / "store")
    (sources["replaced"] / "adapter_config.json").write_text('{"peft_type": "IA3"}')

    for start in ("first start", "restart"):
        service = start_service()
        assert "old-nan" not in versions_by_name(service.scan()).values(), start
        views = service.scan()
        assert versions_by_name(views) == {"kept": "old-kept", "replaced": "old-replaced", "nan": None}, start
        assert "holds a NaN" in views["nan"].error, start


def test_a_version_is_checked_again_for_an_engine_of_another_dtype(service, start_service, base):
    set_lora_value(convert(LORA.path, service.folder / "a", base=base), "B", 1e6)
    assert service.scan_twice()["a"].state is AdapterState.READY
    narrower = start_service(dtype="float16")
    assert narrower.catalog.views() == {}
    assert narrower.scan_twice()["a"].state is AdapterState.BROKEN


def test_a_broken_adapter_is_not_answered_with_another_services_of_that_name(service, start_service):
    service.copy_in(LORA, "a")
    service.scan_twice()
    neighbour = start_service(folder_name="other")
    (neighbour.folder / "a.nemo").write_bytes(JUNK)
    assert neighbour.scan_twice()["a"].state is AdapterState.BROKEN
