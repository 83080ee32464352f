"""Conversions against what NVIDIA's own code computed."""

import json

import pytest
from safetensors.torch import load_file, save_file
from transformers import AutoTokenizer

from nemoserve import convert
from nemoserve.conversion import shards
from nemoserve.families import registry
from tests.support.references import ATLAS, CHECKPOINTS, TRAINED, ZARR, Reference, contents

ALL = [Reference(folder.name) for folder in sorted(CHECKPOINTS.iterdir()) if folder.is_dir()]
GENERATIVE = [each for each in ALL if not {"task", "base", "note"} & each.expected.keys()]
TRAINED_WITHOUT_BOS = ("atlas", "nemo2-nemotron")


def test_no_reference_is_passed_over():
    assert len(GENERATIVE) == 20
    assert {each.expected["family"] for each in GENERATIVE} == registry.FAMILIES.keys()


@pytest.mark.parametrize("reference", GENERATIVE, ids=lambda reference: reference.name)
def test_reference_gives_its_logits_and_ids(reference, tmp_path):
    out = convert(reference.path, tmp_path / "out", tokenizer=reference.tokenizer)
    expected = reference.expected
    assert reference.logit_error(out) < 1e-3
    assert json.loads((out / "config.json").read_text())["model_type"] == expected["family"]
    assert json.loads((out / "generation_config.json").read_text())["eos_token_id"] == expected["eos_token_id"]
    tokenizer = AutoTokenizer.from_pretrained(out)
    assert len(tokenizer) == expected["tokenizer_vocab_size"]
    for prompt in expected["prompts"]:
        ids = prompt["input_ids"][reference.name in TRAINED_WITHOUT_BOS :]
        assert tokenizer(prompt["prompt"]).input_ids == ids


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


def test_atlas_gets_the_chat_format_it_was_trained_on(tmp_path):
    out = convert(ATLAS.path, tmp_path / "out")
    tokenizer = AutoTokenizer.from_pretrained(out)
    for chat in ATLAS.expected["chats"]:
        assert (
            tokenizer.apply_chat_template(chat["messages"], add_generation_prompt=True)["input_ids"]
            == chat["input_ids"]
        )
    assert json.loads((out / "generation_config.json").read_text())["stop_strings"][0] == "\n<extra_id_1>"


def test_a_tokenizers_chat_template_carries_over(tmp_path):
    messages = [{"role": "user", "content": "Hi"}]
    original = AutoTokenizer.from_pretrained(TRAINED.path / "context/nemo_tokenizer")
    converted = AutoTokenizer.from_pretrained(convert(TRAINED.path, tmp_path / "out"))
    assert converted.apply_chat_template(messages)["input_ids"] == original.apply_chat_template(messages)["input_ids"]


def test_the_same_input_gives_the_same_bytes(tmp_path):
    copy = TRAINED.unpacked(tmp_path / "elsewhere")
    assert contents(convert(TRAINED.path, tmp_path / "a")) == contents(convert(copy, tmp_path / "b"))


def test_the_manifest_accounts_for_every_source_tensor(tmp_path):
    manifest = json.loads((convert(ZARR.path, tmp_path / "out") / "nemoserve.json").read_text())
    stored = {path.name for path in (ZARR.unpacked(tmp_path / "source") / "model_weights").iterdir() if path.is_dir()}
    assert manifest["format_version"] == 1
    assert manifest["source_tensors"].keys() == stored
    mapped = [name for fate in manifest["source_tensors"].values() for name in fate.get("mapped", [])]
    assert sorted(mapped) == sorted(load_file(next((tmp_path / "out").glob("*.safetensors"))))


def test_optimizer_state_is_dropped_with_that_reason(tmp_path):
    fates = json.loads((convert(TRAINED.path, tmp_path / "out") / "nemoserve.json").read_text())["source_tensors"]
    reasons = [fate for key, fate in fates.items() if key.startswith("optimizer.")]
    assert reasons
    assert all(fate == {"dropped": "optimizer state"} for fate in reasons)


def test_several_shards_and_small_slices_give_the_same_model(tmp_path, monkeypatch):
    monkeypatch.setattr(shards, "MAX_SHARD_BYTES", 100_000)
    monkeypatch.setattr("nemoserve.conversion.streaming._LOCAL_SLICE_BYTES", 1300)
    out = convert(TRAINED.path, tmp_path / "out")
    assert len(list(out.glob("*.safetensors"))) > 4
    assert TRAINED.logit_error(out) < 1e-3


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_a_cast_rounds_as_torch_does(dtype, tmp_path):
    import torch

    stored, cast = (
        load_file(next(convert(ZARR.path, tmp_path / str(each), dtype=each).glob("*.safetensors")))
        for each in (None, dtype)
    )
    assert all(torch.equal(cast[name], tensor.to(getattr(torch, dtype))) for name, tensor in stored.items())
    assert json.loads((tmp_path / dtype / "config.json").read_text())["torch_dtype"] == dtype


def test_presoftmax_mixtral_converts_once_the_user_opts_in(tmp_path):
    reference = Reference("nemo2-mixtral-presoftmax")
    out = convert(reference.path, tmp_path / "out", overrides={"moe_router_pre_softmax": False})
    manifest = json.loads((out / "nemoserve.json").read_text())
    assert manifest["choices"]["moe_router_pre_softmax"] == {"value": False, "origin": "override"}
    assert reference.logit_error(out) > 1e-3  # This one was not an import, which is why it is refused by default.
