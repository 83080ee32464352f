import pytest
import yaml

from nemoserve.config import KEYS_FILE


@pytest.fixture
def write_keys(tmp_path, monkeypatch):
    """Takes each key's rights by its name. The key itself is `sk-NAME`."""
    path = tmp_path / "keys.yaml"
    monkeypatch.setenv(KEYS_FILE, str(path))

    def write(**rights_by_name):
        entries = [{"name": name, "key": f"sk-{name}", **rights} for name, rights in rights_by_name.items()]
        path.write_text(yaml.safe_dump({"keys": entries}))
        return path

    return write
