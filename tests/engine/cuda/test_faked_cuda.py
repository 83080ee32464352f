"""The CUDA path as far as it goes with no GPU: vLLM's configs and checks, and our hooks on its CUDA model runner."""

import json
import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import pytest
import yaml

from nemoserve import convert, vLLMExporter
from nemoserve.config import ModelArgs, parse
from nemoserve.engine.model_folder import prepare_folder
from nemoserve.engine.options import engine_spec, sequences_at_once
from nemoserve.engine.sizing.model_shape import ModelShape
from nemoserve.local import model
from nemoserve_ray.model.placement import plan_placement
from nemoserve_ray.serve_config import models_of
from tests.engine.cuda import probes
from tests.engine.cuda.faked_platform import GPUS_A_NODE, fake_cuda
from tests.support.references import ATLAS, LORA, ROOT, ZARR, Reference
from tests.support.retrieval import EMBEDDER, RERANKER

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
LLAMA_8B_SIZES = {
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "dtype": "bfloat16",
    "torch_dtype": "bfloat16",
}


@pytest.fixture(scope="module")
def on_cuda():
    """A function that runs a probe in the process whose platform is faked, and returns its result."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), initializer=fake_cuda) as process:
        yield lambda probe, *arguments: process.submit(probe, *arguments).result()


@pytest.fixture(scope="module")
def large_llama(tmp_path_factory):
    """A folder whose config has the sizes of an 8B model. No weight of it is read."""
    folder = convert(ATLAS.path, tmp_path_factory.mktemp("large"))
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | LLAMA_8B_SIZES))
    return folder


def spec_of(args, folder=None):
    """The engine spec, as a replica or a batch's worker on CUDA would get it."""
    folder = folder or prepare_folder(args).folder
    shape = ModelShape.from_folder(folder)
    shape.check(args, "cuda")
    return engine_spec(args, "cuda", folder, shape, stage_bundles=plan_placement(args, "cuda").stage_bundles)


def assert_starts(started, args, gpus_a_node=GPUS_A_NODE):
    assert started["cuda_runner"]
    assert started["devices"] == [f"cuda:{rank % gpus_a_node}" for rank in range(args.workers)]
    assert started["lora"] == args.has_adapters
    assert started["zeroes_kv_blocks"] == args.has_adapters
    assert started["max_num_seqs"] <= sequences_at_once(args, "cuda")  # Or the ingress would starve the engine.
    assert len(started["stages"]) == args.pipeline_parallel_size
    for stage in started["stages"]:
        assert stage["reports_its_process"]
        assert "Error" in stage["absent_adapter_failure"]


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, {"executor": "UniProcExecutor", "async_scheduling": True, "memory_share": 0.9}),
        ({"gpu_fraction": 0.25}, {"memory_share": 0.225}),
        ({"tensor_parallel_size": 8}, {"executor": "RayExecutorV2", "async_scheduling": True}),
        ({"pipeline_parallel_size": 4}, {"executor": "RayExecutorV2"}),
        ({"tensor_parallel_size": 2, "pipeline_parallel_size": 2}, {"executor": "BundleExecutor"}),
        ({"tensor_parallel_size": 16}, {"executor": "RayExecutorV2"}),
        ({"tensor_parallel_size": 8, "pipeline_parallel_size": 2}, {"executor": "BundleExecutor"}),
        ({"tensor_parallel_size": 4, "pipeline_parallel_size": 3, "devices_per_node": 4}, {"async_scheduling": True}),
        ({"adapter_dir": "/adapters", "tensor_parallel_size": 2}, {"lora": True}),
        ({"quantization": "fp8"}, {"dtype": "torch.bfloat16", "quantization": "fp8"}),
    ],
    ids=["one", "a share", "TP", "PP", "TP x PP", "TP on 2 nodes", "TP x PP on 2 nodes", "3 nodes", "LoRA", "fp8"],
)
def test_each_layout_starts(on_cuda, large_llama, settings, expected):
    args = parse(ModelArgs, {"checkpoint": "unused"} | settings)
    gpus_a_node = args.devices_per_node or GPUS_A_NODE
    started = on_cuda(probes.start, spec_of(args, large_llama), gpus_a_node)
    assert_starts(started, args, gpus_a_node)
    assert {key: started[key] for key in expected} == expected


@pytest.mark.parametrize("reference", [EMBEDDER, RERANKER], ids=lambda reference: reference.name)
def test_pooling_models_start(on_cuda, reference):
    args = ModelArgs(checkpoint=str(reference.path))
    started = on_cuda(probes.start, spec_of(args), GPUS_A_NODE)
    assert_starts(started, args)
    assert started["runner_type"] == "pooling"


@pytest.mark.slow
@pytest.mark.parametrize("name", ["bridge-qwen3-moe-ep2", "bridge-nemotron3-moe", "bridge-qwen3-next"])
def test_experts_and_hybrids_start_at_tp2(on_cuda, name):
    args = ModelArgs(checkpoint=str(Reference(name).path), tensor_parallel_size=2)
    assert_starts(on_cuda(probes.start, spec_of(args), GPUS_A_NODE), args)


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings",
    [
        {"checkpoint": str(Reference("nemo2-llama-nemotron-nas").path), "quantization": "fp8"},
        {"checkpoint": str(Reference("nemo2-mixtral-presoftmax").path), "adapter_dir": "/adapters"},
        {"checkpoint": str(Reference("nemo1-nemotron-reward-tp2").path)},
        {"checkpoint": str(ZARR.path), "adapter_dir": "/adapters", "pipeline_parallel_size": 2},
        {
            "checkpoint": str(Reference("bridge-qwen3-moe-ep2").path),
            "adapter_dir": "/adapters",
            "adapt_experts": True,
        },
    ],
    ids=["own class in fp8", "own class with experts", "reward", "p-tuning", "LoRA on experts"],
)
def test_the_rarer_kinds_of_model_start_at_tp2(on_cuda, settings):
    args = ModelArgs(tensor_parallel_size=2, **settings)
    assert_starts(on_cuda(probes.start, spec_of(args), GPUS_A_NODE), args)


def shipped_configs():
    """The text of each serve config that the project ships, by where it is."""
    configs = {}
    for path in (ROOT / "serve_config.yaml", *ROOT.glob("examples/*/serve_config.yaml")):
        configs[str(path.relative_to(ROOT))] = path.read_text()
    for path in ROOT.glob("cluster/examples/*/ray.yaml"):
        spec = yaml.safe_load(path.read_text())["spec"]
        job_variables = yaml.safe_load(spec.get("runtimeEnvYAML", "env_vars: {}"))["env_vars"]
        if config := spec.get("serveConfigV2") or job_variables.get("NEMOSERVE_BATCH_CONFIG"):
            configs[path.parent.name] = config
    return configs


def shipped_models():
    """Every model of a shipped config that would run on CUDA."""
    for source, config in sorted(shipped_configs().items()):
        for name, args in models_of(yaml.safe_load(config), served=False).items():
            if args.device in ("auto", "cuda"):
                yield pytest.param(args, id=f"{source}: {name}")


@pytest.mark.parametrize("args", list(shipped_models()))
def test_each_shipped_example_starts(on_cuda, large_llama, args, monkeypatch):
    monkeypatch.chdir(ROOT)
    is_the_users_own = args.checkpoint.startswith(("/checkpoints/", "s3://"))
    spec = spec_of(args, large_llama if is_the_users_own else None)
    assert_starts(on_cuda(probes.start, spec, GPUS_A_NODE), args)


class WouldStartError(Exception):
    """Carries the engine spec out of the call that would have started the engine."""


def test_the_exporter_scores_prompts_as_logits_on_the_last_stage_alone(on_cuda, tmp_path, monkeypatch):
    async def instead_of_starting(spec, name, environment):
        raise WouldStartError(spec)

    monkeypatch.setattr(model, "start_vllm_in_users_program", instead_of_starting)
    layout = {"tensor_parallel_size": 2, "pipeline_parallel_size": 2}
    with pytest.raises(WouldStartError) as caught:
        vLLMExporter().export(ZARR.path, tmp_path, "llama", device="cuda", lora_checkpoints=[LORA.path], **layout)
    (spec,) = caught.value.args
    started = on_cuda(probes.start, spec, GPUS_A_NODE)
    assert started["executor"] == "MultiprocExecutor"
    assert [stage["prompt_scores"] for stage in started["stages"]] == [None, "raw_logits"]
    assert [stage["answer_scores"] for stage in started["stages"]] == [None, "raw_logprobs"]


def test_we_refuse_exactly_what_would_end_a_cuda_engine(on_cuda):
    def ids(count):
        return list(range(100, 100 + count))

    harmless = [
        {"logit_bias": dict.fromkeys(ids(1024), 1.0)},
        {"allowed_token_ids": ids(1024)},
        {"stop_token_ids": ids(127), "min_tokens": 1},  # The model's own end is one more.
        {"stop_token_ids": ids(2000)},
        {"bad_words": ["7" * 512]},  # A token a digit.
        {"bad_words": ["7" * 1024]},
        {"seed": 2**63 - 1, "top_k": 2**40, "logprob_token_ids": ids(128)},
    ]
    fatal = [
        {"logit_bias": dict.fromkeys(ids(1025), 1.0)},
        {"allowed_token_ids": ids(1025)},
        {"stop_token_ids": ids(128), "min_tokens": 1},
        {"stop_token_ids": ids(128), "min_tokens": 1, "ignore_eos": True},
        {"bad_words": ["7" * 1025]},
        {"bad_words": ["7" * 513, "8" * 512]},
    ]
    verdicts = on_cuda(probes.verdicts, spec_of(ModelArgs(checkpoint=SMOLLM)), harmless + fatal)
    expected = [False] * len(harmless) + [True] * len(fatal)
    assert [verdict.fatal_to_vllm for verdict in verdicts] == expected
    assert [verdict.refused_by_us for verdict in verdicts] == expected
