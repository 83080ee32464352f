"""Conversions against what NVIDIA's own code computed."""

import functools

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoTokenizer

from nemoserve import convert
from nemoserve.conversion import shards
from nemoserve.families import registry
from tests.support.references import ATLAS, GENERATIVE, TRAINED, ZARR, Reference, contents, read_json

TRAINED_WITHOUT_BOS = ("atlas", "nemo2-nemotron", "nemo1-premcore-gpt2b")
IMAGE_TOKENS = {"bridge-qwen25-vl": 4}  # Its `tokenizer_vocab_size` leaves them out.


def read_weights(folder):
    (shard,) = folder.glob("*.safetensors")
    return load_file(shard)


@pytest.fixture(scope="module")
def converted(tmp_path_factory):
    """Gives a reference's converted folder, which the tests share and therefore do not change."""

    @functools.cache
    def folder_of(reference):
        return convert(reference.path, tmp_path_factory.mktemp(reference.name), tokenizer=reference.tokenizer)

    return folder_of


every_generative_reference = pytest.mark.parametrize("reference", GENERATIVE, ids=lambda reference: reference.name)


def test_no_reference_is_passed_over():
    assert len(GENERATIVE) == 43


def test_every_family_has_a_reference():
    """Those of nemoserve's own class are compared on vLLM, since transformers cannot run them."""
    assert {reference.family for reference in GENERATIVE} == registry.FAMILIES.keys() - {"megatron_gpt"}


@every_generative_reference
def test_a_reference_gives_its_logits(reference, converted):
    assert reference.logit_error(converted(reference)) < 1e-3


@every_generative_reference
def test_a_reference_is_converted_to_its_family(reference, converted):
    config = read_json(converted(reference) / "config.json")
    assert config["model_type"] == reference.family


@every_generative_reference
def test_a_reference_stops_at_its_eos(reference, converted):
    generation_config = read_json(converted(reference) / "generation_config.json")
    assert generation_config["eos_token_id"] == reference.expected["eos_token_id"]


@every_generative_reference
def test_a_references_tokenizer_gives_its_ids(reference, converted):
    tokenizer = AutoTokenizer.from_pretrained(converted(reference))
    assert len(tokenizer) == reference.expected["tokenizer_vocab_size"] + IMAGE_TOKENS.get(reference.name, 0)
    for prompt in reference.expected["prompts"]:
        expected_ids = prompt["input_ids"][1:] if reference.name in TRAINED_WITHOUT_BOS else prompt["input_ids"]
        assert tokenizer(prompt["prompt"]).input_ids == expected_ids


@pytest.mark.parametrize("reference", [ZARR, TRAINED], ids=lambda reference: reference.name)
def test_the_logit_check_notices_swapped_keys_and_values(reference, tmp_path):
    out = convert(reference.path, tmp_path / "out")
    (shard,) = out.glob("*.safetensors")
    weights = {name: tensor.clone() for name, tensor in load_file(shard).items()}
    key, value = (f"model.layers.1.self_attn.{part}_proj.weight" for part in "kv")
    weights[key], weights[value] = weights[value], weights[key]
    save_file(weights, shard, {"format": "pt"})
    assert reference.logit_error(out) > 0.1


def test_the_logit_check_notices_dropped_rope_scaling(tmp_path):
    out = convert(TRAINED.path, tmp_path / "out", overrides={"scale_factor": None})
    assert TRAINED.logit_error(out) > 0.1


def test_atlas_gets_the_chat_format_it_was_trained_on(converted):
    tokenizer = AutoTokenizer.from_pretrained(converted(ATLAS))
    for chat in ATLAS.expected["chats"]:
        encoded = tokenizer.apply_chat_template(chat["messages"], add_generation_prompt=True)
        assert encoded["input_ids"] == chat["input_ids"]


def test_atlas_stops_where_the_next_turn_starts(converted):
    generation_config = read_json(converted(ATLAS) / "generation_config.json")
    assert generation_config["stop_strings"][0] == "\n<extra_id_1>"


def test_a_tokenizers_chat_template_carries_over(converted):
    messages = [{"role": "user", "content": "Hi"}]
    original = AutoTokenizer.from_pretrained(TRAINED.path / "context/nemo_tokenizer")
    ours = AutoTokenizer.from_pretrained(converted(TRAINED))
    assert ours.apply_chat_template(messages)["input_ids"] == original.apply_chat_template(messages)["input_ids"]


def test_the_same_input_gives_the_same_bytes(tmp_path):
    copy = TRAINED.unpacked(tmp_path / "elsewhere")
    assert contents(convert(TRAINED.path, tmp_path / "a")) == contents(convert(copy, tmp_path / "b"))


def test_the_manifest_has_its_format_version(converted):
    assert read_json(converted(ZARR) / "nemoserve.json")["format_version"] == 1


def test_the_manifest_accounts_for_every_source_tensor(converted, tmp_path):
    weights_folder = ZARR.unpacked(tmp_path / "source") / "model_weights"
    stored_keys = {path.name for path in weights_folder.iterdir() if path.is_dir()}
    assert read_json(converted(ZARR) / "nemoserve.json")["source_tensors"].keys() == stored_keys


def test_the_manifest_names_the_source_of_every_output_tensor(converted):
    source_tensors = read_json(converted(ZARR) / "nemoserve.json")["source_tensors"]
    mapped = [name for record in source_tensors.values() for name in record.get("mapped", [])]
    assert sorted(mapped) == sorted(read_weights(converted(ZARR)))


def test_optimizer_state_is_dropped_with_that_reason(converted):
    source_tensors = read_json(converted(TRAINED) / "nemoserve.json")["source_tensors"]
    optimizer_keys = [key for key in source_tensors if key.startswith("optimizer.")]
    assert optimizer_keys, "The reference holds no optimizer state."
    for key in optimizer_keys:
        assert source_tensors[key] == {"dropped": "optimizer state"}, key


def test_several_shards_and_small_slices_give_the_same_model(tmp_path, monkeypatch):
    monkeypatch.setattr(shards, "MAX_SHARD_BYTES", 100_000)
    monkeypatch.setattr("nemoserve.conversion.streaming._LOCAL_SLICE_BYTES", 1300)
    out = convert(TRAINED.path, tmp_path / "out")
    assert len(list(out.glob("*.safetensors"))) > 4
    assert TRAINED.logit_error(out) < 1e-3


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_a_cast_rounds_as_torch_does(dtype, converted, tmp_path):
    out = convert(ZARR.path, tmp_path / "out", dtype=dtype)
    cast = read_weights(out)
    for name, stored in read_weights(converted(ZARR)).items():
        assert torch.equal(cast[name], stored.to(getattr(torch, dtype))), name
    assert read_json(out / "config.json")["torch_dtype"] == dtype


def test_presoftmax_mixtral_converts_once_the_user_opts_in(tmp_path):
    reference = Reference("nemo2-mixtral-presoftmax")
    out = convert(reference.path, tmp_path / "out", overrides={"moe_router_pre_softmax": False})
    manifest = read_json(out / "nemoserve.json")
    assert manifest["choices"]["moe_router_pre_softmax"] == {"value": False, "origin": "override"}
    assert reference.logit_error(out) > 1e-3  # This one was not an import, so by default it gets another class.
