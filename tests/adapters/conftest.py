import pytest

from nemoserve import convert
from nemoserve.errors import NemoserveError
from tests.adapters.service import Service
from tests.support.references import ZARR


@pytest.fixture(scope="session")
def base(tmp_path_factory):
    """The converted model that LORA and LORA_TP2 were trained on. No test changes it."""
    return convert(ZARR.path, tmp_path_factory.mktemp("base"))


@pytest.fixture
def refusal(tmp_path):
    """Converts an adapter that must be refused and leave no folder behind. Returns the error's text."""

    def convert_and_fail(adapter, base):
        out = tmp_path / "refused"
        with pytest.raises(NemoserveError) as raised:
            convert(adapter, out, base=base)
        assert not out.exists()
        return str(raised.value)

    return convert_and_fail


@pytest.fixture
def start_service(base, tmp_path):
    """Starts a `Service`. All of one test share a store, so a second one is a restart or a neighbour."""
    return lambda **options: Service(base, tmp_path, **options)


@pytest.fixture
def service(start_service):
    return start_service()
