"""A converted version is removed once no process needs it, and not before."""

import shutil

from tests.support.references import LORA, LORA_TP2

HOUR_S = 3600
DAY_S = 86400
MANY_DAYS_S = 10**6


def serve(service, reference):
    """Make the reference the adapter "a", and return its version."""
    service.copy_in(reference, "a")
    return service.scan_twice()["a"].version


def test_a_replaced_version_goes_once_nothing_runs_on_it(service):
    old = serve(service, LORA)
    new = serve(service, LORA_TP2)
    assert service.versions_after_sweep(in_use=[old]) == {old, new}
    assert service.versions_after_sweep() == {new}


def test_the_version_of_a_removed_adapter_goes(service):
    serve(service, LORA)
    (service.folder / "a.nemo").unlink()
    assert service.scan_twice() == {}
    assert service.versions_after_sweep() == set()


def test_two_services_keep_each_others_versions_and_records(service, start_service):
    neighbour = start_service(folder_name="other")
    ours = serve(service, LORA)
    theirs = serve(neighbour, LORA_TP2)
    assert service.versions_after_sweep(after=MANY_DAYS_S) == {ours, theirs}
    assert neighbour.versions_after_sweep(after=MANY_DAYS_S) == {ours, theirs}

    (neighbour.folder / "a.nemo").unlink()
    neighbour.scan_twice()
    assert neighbour.versions_after_sweep() == {ours}
    assert start_service().catalog.views()["a"].version == ours


def test_a_service_with_a_lower_rank_limit_removes_nothing(service, start_service):
    version = serve(service, LORA)
    assert start_service(max_rank=4).versions_after_sweep(after=MANY_DAYS_S) == {version}


def test_a_replaced_version_stays_while_another_process_runs_on_it(service, start_service):
    old = serve(service, LORA)
    twin = start_service()
    new = serve(service, LORA_TP2)
    twin.versions_after_sweep(in_use=[old])
    assert service.versions_after_sweep() == {old, new}
    twin.versions_after_sweep()
    assert service.versions_after_sweep() == {new}


def test_the_versions_of_a_service_that_is_down_are_kept_for_a_day(service, start_service):
    neighbour = start_service(folder_name="other")
    version = serve(neighbour, LORA)
    del neighbour.catalog  # Its lease ends with it.
    assert service.versions_after_sweep(after=HOUR_S) == {version}
    assert service.versions_after_sweep(after=DAY_S) == set()


def test_a_version_that_was_removed_from_the_cache_is_converted_again(service):
    version = serve(service, LORA)
    shutil.rmtree(service.store.versions / version)
    assert service.versions_after_sweep() == {version}
