"""`serve run` and `nemoserve serve`, as a user types them. Each test starts a service of its own."""

import re

import pytest
import yaml

from tests.support.ray_cluster import BIN, Terminal
from tests.support.references import ATLAS, ROOT, Reference, run_cli

pytestmark = pytest.mark.slow

PIRATE = Reference("atlas-pirate")


def default_config(port):
    config = yaml.safe_load((ROOT / "serve_config.yaml").read_text())
    config["http_options"]["port"] = port
    return config


def test_bare_serve_run_prints_a_mistake_once_as_check_does(tmp_path, capsys):
    terminal = Terminal()
    config = default_config(terminal.port)
    del config["applications"][2]
    config["applications"][1]["args"]["tensor_paralel_size"] = 2
    (tmp_path / "config.yaml").write_text(yaml.safe_dump(config))
    _, printed_by_check = run_cli(capsys, "check", tmp_path / "config.yaml")
    message = printed_by_check.strip().removeprefix("nemoserve: atlas: ")
    terminal.start([BIN / "serve", "run", tmp_path / "config.yaml"], tmp_path)
    try:
        terminal.wait_for_text(message)
        assert message in terminal.wait_for_phase("atlas", "failed")["detail"]
    finally:
        stayed = terminal.interrupt()
    assert stayed == []
    assert terminal.printed.count(message) == 1, terminal.printed
    assert "Traceback" not in terminal.printed


def test_serve_needs_no_yaml_and_ends_cleanly_in_the_middle_of_a_stream(tmp_path):
    terminal = Terminal()
    (command,) = re.findall(r"^(\S+/nemoserve serve .*?) *(?:#.*)?$", (ROOT / "README.md").read_text(), re.MULTILINE)
    terminal.start([*command.split(), "--port", str(terminal.port), "--lora", f"pirate={PIRATE.path}"], tmp_path)
    try:
        terminal.wait_for_text("curl ")
        terminal.assert_greedy("atlas", ATLAS)
        terminal.assert_greedy("atlas:pirate", PIRATE)
        with terminal.stream("atlas", "x", max_tokens=250, ignore_eos=True, n=100) as stream:
            next(stream)
            assert terminal.interrupt() == []
    finally:
        terminal.interrupt()


def test_serve_serves_a_config_file(tmp_path):
    terminal = Terminal()
    config = default_config(terminal.port)
    del config["applications"][2:]
    (tmp_path / "config.yaml").write_text(yaml.safe_dump(config))
    terminal.start([BIN / "nemoserve", "serve", tmp_path / "config.yaml"], tmp_path)
    try:
        terminal.wait_for_text("curl ")
        terminal.assert_greedy("atlas:pirate", PIRATE)
    finally:
        stayed = terminal.interrupt()
    assert stayed == []
