import pytest

from nemoserve import convert
from tests.support.references import contents


@pytest.fixture
def assert_converts_like(tmp_path):
    """Checks that the checkpoint at a location converts to the same bytes as a reference checkpoint does."""

    def check(reference, location, **options):
        found = contents(convert(location, tmp_path / "found", **options))
        expected = contents(convert(reference.path, tmp_path / "expected", tokenizer=reference.tokenizer))
        # The manifest says where the checkpoint came from, so it differs.
        assert found.pop("nemoserve.json")
        assert expected.pop("nemoserve.json")
        assert found == expected

    return check
