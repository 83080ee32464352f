"""`nemoserve serve`, up to the point at which it would become `serve run`."""

from pathlib import Path

import pytest
import yaml

from nemoserve.cli.serve import default_name
from tests.support.references import ATLAS, run_cli

pytestmark = pytest.mark.usefixtures("working_folder")


def test_a_config_is_handed_to_serve_run_unchanged(started_servers, capsys):
    status, printed = run_cli(capsys, "serve", "serve_config.yaml")
    assert status == 0, printed
    (command,) = started_servers
    served = Path(command[command.index("run") + 1])
    assert yaml.safe_load(served.read_text()) == yaml.safe_load(Path("serve_config.yaml").read_text())


@pytest.mark.parametrize("flag", [["--port", "8000"], ["--port", "0"], ["--allow-anonymous"], ["--set", "a=1"]])
def test_a_flag_beside_a_config_is_refused(flag, capsys):
    status, printed = run_cli(capsys, "serve", "serve_config.yaml", *flag)
    assert status == 1
    assert f"Leave out {flag[0]}," in printed


def test_nothing_starts_beyond_loopback_without_a_key(started_servers, monkeypatch, capsys):
    monkeypatch.delenv("NEMOSERVE_API_KEYS", raising=False)
    status, printed = run_cli(capsys, "serve", ATLAS.path, "--host", "0.0.0.0")
    assert status == 1
    assert "allow_anonymous" in printed
    assert started_servers == []


def test_a_checkpoints_own_yaml_file_is_not_taken_for_a_config(working_folder, started_servers, capsys):
    checkpoint = ATLAS.unpacked(working_folder / "atlas") / "model_config.yaml"
    status, printed = run_cli(capsys, "serve", checkpoint, "--port", "9000")
    assert status == 0, printed
    assert len(started_servers) == 1


@pytest.mark.parametrize(
    ("checkpoint", "name"),
    [
        ("/c/My Llama.NEMO", "My-Llama"),
        ("/c/run7/checkpoint/weights/", "run7"),
        ("org/Model-1B", "Model-1B"),
        ("/model.nemo", "model"),
    ],
)
def test_a_model_is_named_after_the_last_telling_part_of_its_path(checkpoint, name):
    assert default_name(checkpoint) == name
