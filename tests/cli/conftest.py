"""Fixtures for running the commands in this process."""

import json
import os
import sys

import pytest

from nemoserve.engine import devices
from tests.support.default_config import one_model_config
from tests.support.references import ROOT, run_cli


@pytest.fixture
def check(tmp_path, capsys, monkeypatch):
    """A function that runs `nemoserve check`, and returns the exit status and all that was printed.

    It takes the text of a config, or else the `args` of a config's one model.
    """
    monkeypatch.chdir(ROOT)
    monkeypatch.setenv("RAY_ADDRESS", "local")
    monkeypatch.delenv("NEMOSERVE_API_KEYS", raising=False)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)

    def run_check(text=None, *, flags=(), **args):
        if text is None:
            text = one_model_config(**args)
        (tmp_path / "config.yaml").write_bytes(text.encode())
        return run_cli(capsys, "check", tmp_path / "config.yaml", *flags)

    return run_check


@pytest.fixture
def no_vllm(monkeypatch):
    """vLLM is neither installed nor importable."""
    monkeypatch.setattr(devices, "version_of", lambda distribution: None)
    monkeypatch.delattr("nemoserve.engine.vllm_internals.command_line", raising=False)
    monkeypatch.setitem(sys.modules, "nemoserve.engine.vllm_internals.command_line", None)


@pytest.fixture
def started_servers(monkeypatch):
    """The command line of each `serve run` that this process would have become."""
    commands = []
    monkeypatch.setattr(os, "execve", lambda program, command, environment: commands.append(command))
    return commands


@pytest.fixture
def working_folder(tmp_path, monkeypatch, started_servers):
    """A working folder with a config of one model, and a batch for it. No command that runs here starts a server."""
    (tmp_path / "serve_config.yaml").write_text(one_model_config())
    line = {"custom_id": "a", "method": "POST", "url": "/v1/completions", "body": {"model": "atlas", "prompt": "x"}}
    (tmp_path / "in.jsonl").write_text(json.dumps(line) + "\n")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("RAY_ADDRESS", "local")
    return tmp_path
