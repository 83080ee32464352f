"""`nemoserve check` as a whole: what passes, the choice of device, and `--for-cluster`.

The single checks are tested in `checks/`.
"""

import os
import subprocess

import pytest

from tests.support.default_config import DEFAULT_CONFIG
from tests.support.references import ATLAS, ROOT

# These name files that only the cluster has, and hardware that this machine lacks.
CLUSTER_ARGS = {
    "checkpoint": "/checkpoints/llama.nemo",
    "cache_dir": "/dev/null/cache",
    "tokenizer": "/checkpoints/tokenizer",
    "adapters": {"support": "/adapters/support.nemo"},
    "adapter_dir": "/adapters/llama",
    "engine": {"chat_template": "/templates/llama.jinja"},
    "quantization": "fp8",
    "tensor_parallel_size": 8,
}


def test_the_default_config_passes_however_it_is_saved(check):
    status, printed = check(DEFAULT_CONFIG)
    assert status == 0, printed

    saved_on_windows = "\ufeff\n" + DEFAULT_CONFIG.replace("\n", "\r\n")
    windows_status, windows_printed = check(saved_on_windows)
    assert windows_status == 0, windows_printed
    assert windows_printed == printed


def test_the_commented_example_passes_once_uncommented(check):
    before, introduction, example = DEFAULT_CONFIG.partition("do not want them.\n")
    example = example.replace("  # ", "  ", 1).replace("\n  # ", "\n  ")
    example = example.replace("/checkpoints/my.nemo", str(ATLAS.path))
    status, printed = check(before + introduction + example)
    assert status == 0
    assert "my-model: TP 1" in printed


def test_letter_case_and_nulls_do_not_matter(check):
    status, printed = check(device="CPU", dtype="BFloat16", model_type="Llama", engine=None, autoscaling=None)
    assert status == 0, printed


def test_a_mistake_in_args_names_its_model(check):
    status, printed = check(tensor_paralel_size=2)
    assert status == 1
    assert "atlas: args.tensor_paralel_size: unknown key. Did you mean 'tensor_parallel_size'?" in printed


def test_a_config_that_is_not_yaml_is_a_mistake(check):
    status, printed = check("applications: [")
    assert status == 1
    assert "is not valid YAML" in printed


def test_make_run_stops_at_a_mistake(tmp_path):
    (tmp_path / "config.yaml").write_text(DEFAULT_CONFIG.replace("min_replicas: 0", "min_replica: 0"))
    command = ["make", "run", f"CONFIG={tmp_path}/config.yaml"]
    result = subprocess.run(
        command, cwd=ROOT, capture_output=True, text=True, env=os.environ | {"RAY_ADDRESS": "local"}
    )
    assert result.returncode != 0
    assert "chat: args.autoscaling.min_replica: unknown key. Did you mean 'min_replicas'?" in result.stderr
    assert "Ray instance" not in result.stderr


@pytest.mark.parametrize(
    ("args", "expected"),
    [
        ({"device": "cpu", "quantization": "fp8"}, "args.quantization: fp8 needs CUDA"),
        ({"device": "neuron", "pipeline_parallel_size": 2}, "no pipeline parallelism"),
        ({"device": "neuron", "adapter_dir": "x"}, "no LoRA"),
    ],
)
def test_what_the_device_cannot_do_is_a_mistake(check, args, expected):
    status, printed = check(**args)
    assert status == 1
    assert expected in printed


def test_a_device_that_the_installed_vllm_lacks_is_a_warning(check):
    _, printed = check(device="neuron")
    assert "no replica can start on neuron here, since vLLM is built for" in printed


def test_with_no_vllm_the_flag_for_a_cluster_is_offered(check, no_vllm):
    status, printed = check()
    assert status == 1
    assert "--for-cluster" in printed


def test_a_laptop_with_no_vllm_checks_a_config_for_cuda(check, no_vllm):
    status, printed = check(flags=["--for-cluster"], **CLUSTER_ARGS)
    assert status == 0
    assert "atlas: TP 8 x PP 1 on cuda" in printed
    skipped = {line.split(": ")[2] for line in printed.splitlines() if line.startswith("skipped: atlas: ")}
    keys = ("checkpoint", "cache_dir", "tokenizer", "adapters.support", "adapter_dir", "engine.chat_template")
    assert skipped == {f"args.{key}" for key in keys}
    assert printed.endswith("has no mistakes in what was checked.\n")


@pytest.mark.parametrize(
    ("flags", "args", "expected"),
    [
        ([], CLUSTER_ARGS | {"model_type": "lama"}, "Did you mean 'llama'?"),
        (["--device", "cpu"], CLUSTER_ARGS, "fp8 needs CUDA"),
        ([], {"checkpoint": str(ATLAS.path), "tensor_parallel_size": 3}, "does not split"),
        ([], {"checkpoint": "hf://no-name"}, "is not a Hub address"),
        ([], {"checkpoint": "s3:/bucket/model.nemo"}, "s3://bucket/model.nemo"),
    ],
)
def test_for_a_cluster_all_else_is_still_checked(check, flags, args, expected):
    status, printed = check(flags=["--for-cluster", *flags], **args)
    assert status == 1
    assert expected in printed
