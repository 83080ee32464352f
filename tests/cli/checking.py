"""Run `nemoserve check` on the default config, or on a changed one."""

import pytest
import yaml

from tests.support.references import ATLAS, ROOT, run_cli

DEFAULT = (ROOT / "serve_config.yaml").read_text()


@pytest.fixture
def check(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(ROOT)
    monkeypatch.setenv("RAY_ADDRESS", "local")
    monkeypatch.delenv("NEMOSERVE_API_KEYS", raising=False)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)

    def run(text=None, *, flags=(), **args):
        """With no text, the config has one model, whose `args` these are."""
        if text is None:
            config = yaml.safe_load(DEFAULT)
            config["applications"][1]["args"] = {"checkpoint": str(ATLAS.path)} | args
            del config["applications"][2:]
            text = yaml.safe_dump(config)
        (tmp_path / "config.yaml").write_bytes(text.encode())
        return run_cli(capsys, "check", tmp_path / "config.yaml", *flags)

    return run
