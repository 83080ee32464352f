"""The choice of a family for a checkpoint."""

import pytest

from nemoserve import convert
from tests.support.references import BRIDGE, TRAINED, ZARR, Reference, edit_config, read_json
from tests.support.refused_conversions import assert_refused

NEMO_MODELS = "nemo.collections.llm.gpt.model"
BLOCK_SPEC = "megatron.core.models.gpt.gpt_layer_specs.get_gpt_decoder_block_spec"


@pytest.fixture
def llama_of_an_unknown_class(tmp_path):
    source = TRAINED.unpacked(tmp_path / "source")
    config = source / "context/model.yaml"
    config.write_text(config.read_text().replace("llama.LlamaModel", "llama.LlamaXModel"))
    return source


def test_a_mix_of_traits_that_no_standard_family_has_gets_nemoserves_own_class(tmp_path):
    manifest = read_json(ZARR.converted_with(tmp_path, rotary_percentage=0.5) / "nemoserve.json")
    assert manifest["family"] == "megatron_gpt"
    assert "The nearest, llama, cannot express rotary_percent" in manifest["notes"][0]


def test_a_misspelt_model_type_is_refused_with_the_right_spelling():
    assert_refused(ZARR.path, "Did you mean 'llama'", flags=["--model-type", "lama"])


def test_a_model_type_that_cannot_express_the_model_is_refused():
    assert_refused(ZARR.path, "qk_layernorm", flags=["--model-type", "qwen3"])


def test_an_unknown_model_class_is_refused(llama_of_an_unknown_class):
    assert_refused(llama_of_an_unknown_class, "LlamaXModel", "--model-type")


def test_an_unknown_model_class_converts_once_its_family_is_named(llama_of_an_unknown_class, tmp_path):
    out = convert(llama_of_an_unknown_class, tmp_path / "out", model_type="Llama")
    assert TRAINED.logit_error(out) < 1e-3


@pytest.mark.parametrize(
    ("reference", "changes", "named"),
    [
        (BRIDGE, {"transformer_layer_spec": {"_target_": "mylab.specs.parallel_block_spec"}}, "parallel_block_spec"),
        (BRIDGE, {"transformer_layer_spec": {"_target_": BLOCK_SPEC, "qk_l2_norm": True}}, "qk_l2_norm"),
        (TRAINED, {"_target_": "mylab.models.ScaledLlamaConfig"}, "ScaledLlamaConfig"),
        (TRAINED, {"_target_": "mylab.models.LlamaConfig"}, "mylab.models.LlamaConfig"),
        (TRAINED, {"_target_": f"{NEMO_MODELS}.llama_embedding.Llama32EmbeddingConfig1B"}, "Embedding"),
        (ZARR, {"name": "te_gpt_hyena"}, "te_gpt_hyena"),
    ],
    ids=["layer spec", "argument of a spec", "config class", "namesake", "bidirectional config", "NeMo 1's layer"],
)
def test_unknown_code_is_refused_until_the_family_is_named(reference, changes, named, tmp_path):
    source = edit_config(reference.unpacked(tmp_path / "source"), **changes)
    assert_refused(source, named, "--model-type")
    assert reference.logit_error(convert(source, tmp_path / "out", model_type="llama")) < 1e-3


@pytest.mark.parametrize(
    "changes",
    [
        {"_target_": "megatron.bridge.models.qwen.qwen_provider.Qwen25ModelProvider7B"},
        {"_target_": "megatron.bridge.models.nemotron.nemotron_provider.Nemotron4ModelProvider15B"},
        {"_target_": "megatron.bridge.models.mistral.mistral_provider.MistralSmall3ModelProvider24B"},
        {"transformer_layer_spec": {"_target_": "megatron.bridge.models.gpt_provider.transformer_engine_layer_spec"}},
        {"transformer_layer_spec": {"_target_": BLOCK_SPEC, "_partial_": True, "use_transformer_engine": True}},
    ],
    ids=str,
)
def test_nvidias_presets_and_layer_specs_need_no_flag(changes, tmp_path):
    assert BRIDGE.logit_error(BRIDGE.converted_with(tmp_path, **changes)) < 1e-3


def test_code_gemma_scales_its_embeddings_as_gemma_does(tmp_path):
    gemma = Reference("nemo2-gemma")
    source = gemma.unpacked(tmp_path / "source")
    config = source / "context/model.yaml"
    config.write_text(config.read_text().replace("gemma.GemmaModel", "gemma.CodeGemmaModel"))
    assert gemma.logit_error(convert(source, tmp_path / "out")) < 1e-3


def test_a_phi3_still_converts_as_a_llama_if_that_is_asked_for(tmp_path):
    phi3 = Reference("nemo2-phi3")
    out = convert(phi3.path, tmp_path / "out", model_type="llama")
    assert read_json(out / "config.json")["model_type"] == "llama"
    assert phi3.logit_error(out) < 1e-3
