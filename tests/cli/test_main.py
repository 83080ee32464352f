"""What all the commands share: how they end on a closed pipe, and on the wrong kind of file."""

import os
import signal
import subprocess
import sys

import pytest

from nemoserve.cli import cache
from nemoserve.cli.main import main
from tests.cli.commands import NEMOSERVE
from tests.support.default_config import DEFAULT_CONFIG
from tests.support.references import ATLAS, ROOT, run_cli

pytestmark = pytest.mark.usefixtures("working_folder")


@pytest.mark.parametrize("unbuffered", ["", "1"])
@pytest.mark.parametrize("words", [["--version"], ["cache"], ["inspect", ATLAS.path]], ids=lambda words: words[0])
def test_a_closed_pipe_ends_a_command_in_silence(words, unbuffered):
    reader, writer = os.pipe()
    os.close(reader)
    environment = os.environ | {"PYTHONUNBUFFERED": unbuffered}
    result = subprocess.run([*NEMOSERVE, *words], stdout=writer, stderr=subprocess.PIPE, env=environment)
    os.close(writer)
    assert result.stderr == b""
    assert result.returncode == 128 + signal.SIGPIPE


def test_a_pipe_that_breaks_elsewhere_is_still_raised(monkeypatch):
    def break_a_pipe(arguments):
        raise BrokenPipeError

    monkeypatch.setattr(cache, "run", break_a_pipe)
    with pytest.raises(BrokenPipeError):
        main(["cache"])


@pytest.mark.parametrize(
    "words",
    [
        ["inspect", "serve_config.yaml"],
        ["convert", "serve_config.yaml", "out"],
        ["verify", "serve_config.yaml", "."],
        ["deploy-triton", "-nc", "serve_config.yaml", "-tmn", "atlas"],
    ],
    ids=lambda words: words[0],
)
def test_a_config_in_place_of_a_checkpoint_names_the_right_command(words, capsys):
    status, printed = run_cli(capsys, *words)
    assert status == 1
    assert "`nemoserve serve serve_config.yaml`" in printed


def test_a_checkpoint_in_place_of_a_config_names_the_right_command(capsys):
    status, printed = run_cli(capsys, "check", ATLAS.path)
    assert status == 1
    assert f"`nemoserve inspect {ATLAS.path}`" in printed


def test_a_name_that_the_locale_cannot_write_is_printed_whole(tmp_path):
    config = tmp_path / "config.yaml"
    config.write_text(DEFAULT_CONFIG.replace("name: atlas", "name: zoë"), encoding="utf-8")
    ascii_locale = os.environ | {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    command = [sys.executable, "-m", "nemoserve", "check", config, "--for-cluster"]
    result = subprocess.run(command, cwd=ROOT, env=ascii_locale, capture_output=True)
    assert result.returncode == 0, result.stderr
    assert "zoë: TP 1" in result.stdout.decode()
