"""nemoserve's own model class in plain vLLM, against the references and against a plain forward pass."""

import pytest
import torch
from safetensors.torch import load_file

from nemoserve import convert
from tests.engine.megatron_gpt import generated
from tests.engine.megatron_gpt.plain_megatron import PlainMegatron
from tests.support import plain_vllm
from tests.support.megatron_weights import stored_tensors
from tests.support.references import GENERATIVE, WITHOUT_STANDARD_CLASS, Reference, read_json

OWN_CLASS = "megatron_gpt"
# These have layers that are not those of Megatron's GPT: latent attention, Mamba, a delta net, sinks or images.
OTHER_LAYERS = ("deepseek_v2", "deepseek_v3", "nemotron_h", "qwen3_next", "qwen3_5_text", "gpt_oss", "qwen2_5_vl")
FORCED = [reference for reference in GENERATIVE if reference.family not in OTHER_LAYERS]


@pytest.fixture(scope="module")
def in_vllm():
    with plain_vllm.vllm_process() as run:
        yield run


def assert_same_logits(found, expected):
    torch.testing.assert_close(torch.tensor(found), expected[:-1], atol=2e-4, rtol=0)


def assert_gives_the_reference(in_vllm, folder, reference):
    expected = load_file(reference.folder / "expected.safetensors")
    prompts = reference.expected["prompts"]
    token_ids = expected["input_ids"][0].tolist()
    logits, answers = in_vllm(plain_vllm.logits_and_answers, folder, token_ids, [case["input_ids"] for case in prompts])
    assert_same_logits(logits, expected["logits"][0])
    assert [answer[: len(case["greedy_ids"])] for answer, case in zip(answers, prompts, strict=True)] == [
        case["greedy_ids"][:16] for case in prompts
    ]


def assert_gives_the_plain_logits(in_vllm, source, expected):
    folder = convert(source, source.parent / "out")
    assert read_json(folder / "config.json")["model_type"] == OWN_CLASS
    logits, _ = in_vllm(plain_vllm.logits_and_answers, folder, generated.TOKEN_IDS, [])
    assert_same_logits(logits, expected[:, : read_json(folder / "config.json")["vocab_size"]])


@pytest.mark.parametrize("reference", WITHOUT_STANDARD_CLASS, ids=lambda reference: reference.name)
def test_a_reference_with_no_standard_class_gives_its_outputs(reference, in_vllm, tmp_path):
    assert_gives_the_reference(in_vllm, convert(reference.path, tmp_path), reference)


@pytest.mark.slow
@pytest.mark.parametrize("reference", FORCED, ids=lambda reference: reference.name)
def test_forced_onto_a_reference_that_has_one_it_gives_the_same(reference, in_vllm, tmp_path):
    folder = convert(reference.path, tmp_path, model_type=OWN_CLASS, tokenizer=reference.tokenizer)
    assert_gives_the_reference(in_vllm, folder, reference)


@pytest.mark.slow
def test_it_takes_a_reward_head(in_vllm, tmp_path):
    reference = Reference("nemo1-nemotron-reward-tp2")
    folder = convert(reference.path, tmp_path, model_type=OWN_CLASS)
    scores = in_vllm(plain_vllm.scores, folder, [case["input_ids"] for case in reference.expected["prompts"]])
    expected = load_file(reference.folder / "expected.safetensors")["scores"]
    torch.testing.assert_close(torch.tensor(scores), expected, atol=1e-4, rtol=0)


@pytest.mark.slow
@pytest.mark.parametrize("name", generated.SETTINGS)
def test_settings_that_no_reference_has(name, in_vllm, tmp_path):
    assert_gives_the_plain_logits(in_vllm, *generated.with_settings(generated.SETTINGS[name], tmp_path / "source"))


@pytest.mark.parametrize("layer_scaling", [False, True], ids=["plain", "growing with depth"])
def test_alibi(layer_scaling, in_vllm, tmp_path):
    assert_gives_the_plain_logits(in_vllm, *generated.with_alibi(tmp_path / "source", layer_scaling=layer_scaling))


def test_linear_replacements_and_a_first_layer_without_attention(in_vllm, tmp_path):
    assert_gives_the_plain_logits(in_vllm, *generated.with_linear_replacements(tmp_path / "source"))


def test_the_plain_forward_pass_gives_a_references_logits():
    reference = Reference("nemo2-gpt-mix-tp2")
    mixture = {"normalization": "LayerNorm", "add_bias_linear": True, "rotary_percent": 0.5, "rotary_interleaved": True}
    model = PlainMegatron(mixture)
    model.tensors = stored_tensors(reference)
    expected = load_file(reference.folder / "expected.safetensors")
    logits = model.logits(expected["input_ids"][0])[:, : reference.expected["tokenizer_vocab_size"]]
    torch.testing.assert_close(logits, expected["logits"][0], atol=1e-4, rtol=0)
