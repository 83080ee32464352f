"""`nemoserve check` reports what `serve run` would trip on, what has no effect, and what it could not check."""

import json
import socket
import subprocess
import sys

import httpx
import huggingface_hub
import pytest
import yaml

from nemoserve.config import CHECKED_ENGINE_OPTIONS, ModelArgs, parse
from nemoserve.config_hints import COMMON_ENGINE_OPTIONS
from nemoserve.engine import devices
from nemoserve.errors import ConfigError
from tests.cli.checking import DEFAULT
from tests.cli.checking import check as check
from tests.support.references import ATLAS, ROOT, Reference

TOOLS = {"enable_auto_tool_choice": True}
OPEN_HOST = DEFAULT.replace("host: 127.0.0.1", "host: 0.0.0.0")
FOR_CLUSTER = ["--for-cluster"]
ON_THE_CLUSTER = {
    "checkpoint": "/checkpoints/llama.nemo",
    "cache_dir": "/dev/null/cache",
    "tokenizer": "/checkpoints/tokenizer",
    "adapters": {"support": "/adapters/support.nemo"},
    "adapter_dir": "/adapters/llama",
    "engine": {"chat_template": "/templates/llama.jinja"},
    "quantization": "fp8",
    "tensor_parallel_size": 8,
}


def without(key):
    config = yaml.safe_load(DEFAULT)
    del config[key]
    return yaml.safe_dump(config)


@pytest.fixture
def no_vllm(monkeypatch):
    monkeypatch.setattr(devices, "version_of", lambda distribution: None)
    monkeypatch.delattr("nemoserve.engine.vllm_internals.command_line", raising=False)
    monkeypatch.setitem(sys.modules, "nemoserve.engine.vllm_internals.command_line", None)


@pytest.fixture
def hub_has(monkeypatch):
    repositories = []

    def model_info(repository, timeout):
        if repository not in repositories:
            response = httpx.Response(404, request=httpx.Request("GET", "http://hub.invalid"))
            raise huggingface_hub.errors.RepositoryNotFoundError("404", response=response)

    monkeypatch.setattr(huggingface_hub, "model_info", model_info)
    return repositories.append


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
def test_a_mistake_under_engine(check, engine, expected):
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
def test_what_vllm_takes_under_engine_passes(check, engine):
    status, printed = check(engine=engine)
    assert status == 0
    assert printed.endswith("has no mistakes.\n")


def test_vllm_is_not_imported_for_options_that_nemoserve_checks_itself(tmp_path):
    config = yaml.safe_load(DEFAULT)
    config["applications"][1]["args"]["engine"] = {"max_num_seqs": 64, "gpu_memory_utilization": 0.5}
    del config["applications"][2:]
    (tmp_path / "config.yaml").write_text(yaml.safe_dump(config))
    script = "import sys; from nemoserve.cli.main import main; print(main(sys.argv[1:]), 'vllm' in sys.modules)"
    command = [sys.executable, "-c", script, "check", tmp_path / "config.yaml", "--address", "local"]
    assert subprocess.check_output(command, cwd=ROOT, text=True).splitlines()[-1] == "0 False"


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


def vllms_options():
    from nemoserve.engine.vllm_internals.command_line import make_parser

    return set(vars(make_parser().parse_args([])))


def test_the_options_that_nemoserve_names_are_vllms():
    assert {*COMMON_ENGINE_OPTIONS, *CHECKED_ENGINE_OPTIONS} - vllms_options() == set()


def test_only_the_documented_keys_are_both_vllms_and_nemoserves():
    """Any other would be refused under `engine`, though vLLM takes it."""
    shared = "tensor_parallel_size pipeline_parallel_size dtype max_model_len quantization tokenizer".split()
    assert vllms_options() & ModelArgs.model_fields.keys() == set(shared)


def test_no_option_of_vllms_outside_engine_is_left_without_advice():
    for option in vllms_options() - ModelArgs.model_fields.keys():
        with pytest.raises(ConfigError, match=r"under `engine`|cannot be set|'checkpoint'|'adapters'"):
            parse(ModelArgs, {"checkpoint": "x", option: 1})


@pytest.mark.parametrize(
    ("args", "meant"),
    [
        ({"checkpoint": "exmples/atlas"}, "examples/atlas.nemo"),
        ({"adapters": {"x": "Examples/adaptors"}}, "examples/adapters"),
        ({"tokenizer": "exmples/retrieval"}, "examples/retrieval"),
    ],
)
def test_a_mistyped_relative_path_is_not_taken_for_a_hub_id(check, args, meant):
    status, printed = check(**args)
    assert status == 1
    assert f"Did you mean {meant!r}?" in printed


def test_a_hub_id_that_resembles_a_local_path_passes_if_the_hub_has_it(check, hub_has):
    hub_has("exmples/atlas")
    status, printed = check(checkpoint="exmples/atlas")
    assert status == 0
    assert "will be fetched from the Hub" in printed


def test_an_id_that_the_hub_lacks_is_a_warning(check, hub_has):
    status, printed = check(checkpoint="nobody/nothing")
    assert status == 0
    assert "warning: atlas: args.checkpoint: nobody/nothing is no local path, and the Hugging Face Hub shows" in printed


def test_an_option_of_conversion_on_a_hugging_face_model_is_a_mistake(check, tmp_path):
    (folder := tmp_path / "model").mkdir()
    (folder / "config.json").write_text(json.dumps({"model_type": "llama"}))
    (folder / "model.safetensors").write_bytes(b"weights")
    status, printed = check(checkpoint=str(folder), overrides={"seq_length": 9})
    assert status == 1
    assert "`overrides` cannot apply" in printed


@pytest.mark.parametrize("text", [OPEN_HOST, without("http_options")], ids=["written", "Ray's default"])
def test_an_open_host_with_no_keys_is_a_mistake_where_ray_would_start_here(check, text):
    status, printed = check(text)
    assert status == 1
    assert "listens on 0.0.0.0, and NEMOSERVE_API_KEYS is not set" in printed


def test_an_open_host_passes_with_keys(check, monkeypatch):
    monkeypatch.setenv("NEMOSERVE_API_KEYS", "a-key")
    assert check(OPEN_HOST)[0] == 0


def test_a_clusters_keys_cannot_be_known(check):
    status, printed = check(OPEN_HOST, flags=FOR_CLUSTER)
    assert status == 0
    assert "skipped: nemoserve: whether the cluster has NEMOSERVE_API_KEYS" in printed


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (without("controller_options"), 'Add:\n  RAY_SERVE_ENABLE_HA_PROXY: "1"\n'),
        (DEFAULT.replace("ENABLE_HA_PROXY:", "ENABLE_HAPROXY:"), "Did you mean 'RAY_SERVE_ENABLE_HA_PROXY'?"),
        (f"proxy_location: Disabled\n{DEFAULT}", "no client can reach the ingress"),
        (DEFAULT.replace(":build_ingress", ":build_ingress\n    route_prefix: null"), "no HTTP request can reach"),
        (
            DEFAULT.replace(":build_ingress", ":build_ingress\n    args: {anonymous_triton_models: [atlass]}"),
            "there is no model 'atlass'. Did you mean 'atlas'?",
        ),
    ],
    ids=["no switches", "a misspelt switch", "no proxy", "no route", "an open model that is not there"],
)
def test_a_config_that_serve_runs_is_only_warned_of(check, text, expected):
    status, printed = check(text)
    assert status == 0
    assert expected in printed


def test_the_default_config_has_all_its_switches(check):
    assert "controller_options" not in check(DEFAULT)[1]


def test_a_port_that_is_taken_is_a_warning(check):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        status, printed = check(DEFAULT.replace("port: 8000", f"port: {port}"))
    assert status == 0
    assert f"could not listen on 127.0.0.1:{port}: Address already in use" in printed


def test_a_device_that_the_installed_vllm_lacks_is_a_warning(check):
    assert "no replica can start on neuron here, since vLLM is built for" in check(device="neuron")[1]


def test_a_cache_too_small_for_one_sequence_is_a_warning(check):
    # 256 tokens, 4 layers, 2 groups of 32 keys and values, 2 bytes each.
    assert "one sequence of 256 tokens takes 262 kB" in check(engine={"kv_cache_memory_bytes": 100_000})[1]


@pytest.mark.parametrize(
    ("key", "args", "with_effect"),
    [
        ("accelerator_type", {"device": "cpu", "accelerator_type": "H100"}, {"device": "cuda"}),
        ("gpu_fraction", {"device": "cpu", "gpu_fraction": 0.5}, {"device": "cuda"}),
        ("cpus_per_worker", {"device": "cuda", "cpus_per_worker": 2}, {"device": "cpu"}),
        ("devices_per_node", {"devices_per_node": 4}, {"tensor_parallel_size": 2}),
        ("max_adapter_bytes", {"max_adapter_bytes": 9}, {"adapter_dir": "examples/adapters"}),
        ("engine.max_loras", {"engine": {"max_loras": 2}}, {"adapter_dir": "examples/adapters"}),
        ("engine.ssl_certfile", {"engine": {"ssl_certfile": "a.pem"}}, {"engine": {}}),
        (
            "input_prefixes",
            {"input_prefixes": {"query": "q: "}},
            {"checkpoint": str(Reference("nemo2-llama-embedding").path)},
        ),
        (
            "autoscaling.upscale_delay_s",
            {"autoscaling": {"upscale_delay_s": 1}},
            {"autoscaling": {"upscale_delay_s": 1, "max_replicas": 2}},
        ),
    ],
)
def test_a_setting_with_no_effect_is_named(check, key, args, with_effect):
    status, printed = check(**args)
    assert status == 0
    assert f"note: atlas: args.{key} has no effect" in printed
    status, printed = check(**args | with_effect)
    assert status == 0
    assert "no effect" not in printed


def test_a_missing_path_names_the_flag_that_skips_it(check):
    status, printed = check(checkpoint="/checkpoints/llama.nemo")
    assert status == 1
    assert "--for-cluster" in printed


def test_a_path_that_cannot_be_looked_at_is_not_called_missing(check, tmp_path):
    (loop := tmp_path / "loop.nemo").symlink_to(loop)
    assert f"Cannot read {loop}: Too many levels of symbolic links" in check(checkpoint=str(loop))[1]


def test_a_laptop_with_no_vllm_checks_a_config_for_cuda(check, no_vllm):
    status, printed = check(flags=FOR_CLUSTER, **ON_THE_CLUSTER)
    assert status == 0
    assert "atlas: TP 8 x PP 1 on cuda" in printed
    skipped = {line.split(": ")[2] for line in printed.splitlines() if line.startswith("skipped: atlas: ")}
    keys = ("checkpoint", "cache_dir", "tokenizer", "adapters.support", "adapter_dir", "engine.chat_template")
    assert skipped == {f"args.{key}" for key in keys}
    assert printed.endswith("has no mistakes in what was checked.\n")


def test_with_no_vllm_its_options_are_said_to_be_skipped(check, no_vllm):
    status, printed = check(flags=FOR_CLUSTER, engine={"seed": 1})
    assert status == 0
    assert "skipped: atlas: args.engine: seed, since vLLM does not load here" in printed


def test_with_no_vllm_the_flag_is_named(check, no_vllm):
    status, printed = check()
    assert status == 1
    assert "--for-cluster" in printed


@pytest.mark.parametrize(
    ("flags", "args", "expected"),
    [
        ([], ON_THE_CLUSTER | {"model_type": "lama"}, "Did you mean 'llama'?"),
        (["--device", "cpu"], ON_THE_CLUSTER, "fp8 needs CUDA"),
        ([], {"checkpoint": str(ATLAS.path), "tensor_parallel_size": 3}, "does not split"),
        ([], {"checkpoint": "hf://no-name"}, "is not a Hub address"),
        ([], {"checkpoint": "s3:/bucket/model.nemo"}, "s3://bucket/model.nemo"),
    ],
)
def test_for_a_cluster_all_else_is_still_checked(check, flags, args, expected):
    status, printed = check(flags=FOR_CLUSTER + flags, **args)
    assert status == 1
    assert expected in printed
