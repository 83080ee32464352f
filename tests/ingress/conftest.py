import pytest


@pytest.fixture
def keys(monkeypatch):
    """An ingress that is made during the test has the API keys `first` and `second`, and the admin key `admin`."""
    monkeypatch.setenv("NEMOSERVE_API_KEYS", " first, second ,")
    monkeypatch.setenv("NEMOSERVE_ADMIN_KEYS", "admin")
