"""`nemoserve check` on the options under a model's `engine`."""

import subprocess
import sys

import pytest

from tests.support.default_config import one_model_config
from tests.support.references import ROOT

TOOLS = {"enable_auto_tool_choice": True}


@pytest.mark.parametrize(
    ("engine", "expected"),
    [
        ({"max_num_seq": 8}, "args.engine.max_num_seq: `vllm serve` has no such option. Did you mean 'max_num_seqs'?"),
        ({"kv_cache_dtype": "fp9"}, "--kv-cache-dtype: invalid choice: 'fp9'"),
        ({"seed": "many"}, "--seed: invalid int value: 'many'"),
        (TOOLS, "--enable-auto-tool-choice requires --tool-call-parser"),
        (TOOLS | {"tool_call_parser": "hermez"}, "Did you mean 'hermes'?"),
        (TOOLS | {"tool_call_parser": "mine", "tool_parser_plugin": "mine.py"}, "vLLM has no parser 'mine'"),
        ({"reasoning_parser": "deepseek-r1"}, "Did you mean 'deepseek_r1'?"),
        ({"chat_template": "READNE.md"}, "READNE.md does not exist. Did you mean 'README.md'?"),
        ({"chat_template": "template_none.jinja"}, "appears path-like, but doesn't exist"),
        ({"max_num_seqs": 64, "max_num_batched_tokens": 32}, "32 is below max_num_seqs"),
    ],
)
def test_an_option_that_vllm_refuses_is_a_mistake(check, engine, expected):
    status, printed = check(engine=engine)
    assert status == 1
    assert expected in printed


@pytest.mark.parametrize(
    "engine",
    [
        TOOLS | {"tool-call-parser": "hermes", "enable_prefix_caching": False},
        {"chat_template": "{{ messages }}"},
        {"chat_template": "template_chatml.jinja"},
        {"tool_parser_plugin": "missing.py"},  # vLLM logs that, and starts.
    ],
)
def test_an_option_that_vllm_takes_passes(check, engine):
    status, printed = check(engine=engine)
    assert status == 0
    assert printed.endswith("has no mistakes.\n")


def test_vllm_is_not_imported_for_options_that_nemoserve_checks_itself(tmp_path):
    (tmp_path / "config.yaml").write_text(one_model_config(engine={"max_num_seqs": 64, "gpu_memory_utilization": 0.5}))
    script = "import sys; from nemoserve.cli.main import main; print(main(sys.argv[1:]), 'vllm' in sys.modules)"
    command = [sys.executable, "-c", script, "check", tmp_path / "config.yaml", "--address", "local"]
    last_line = subprocess.check_output(command, cwd=ROOT, text=True).splitlines()[-1]
    status, vllm_was_imported = last_line.split()
    assert status == "0"
    assert vllm_was_imported == "False"


def test_a_vllm_that_finds_no_device_is_skipped(check, monkeypatch):
    from vllm.platforms.interface import UnspecifiedPlatform  # What a CUDA build runs on where there is no GPU.

    from nemoserve.engine.vllm_internals import command_line

    def parser_with_no_device(parser):
        from vllm.config import DeviceConfig

        monkeypatch.setattr("vllm.platforms._current_platform", UnspecifiedPlatform())
        DeviceConfig()

    monkeypatch.setattr(command_line, "make_arg_parser", parser_with_no_device)
    status, printed = check(engine={"seed": 1})
    assert status == 0
    assert "skipped: atlas: args.engine: seed, since vLLM does not load here: Failed to infer device type" in printed


def test_with_no_vllm_its_options_are_said_to_be_skipped(check, no_vllm):
    status, printed = check(flags=["--for-cluster"], engine={"seed": 1})
    assert status == 0
    assert "skipped: atlas: args.engine: seed, since vLLM does not load here" in printed
