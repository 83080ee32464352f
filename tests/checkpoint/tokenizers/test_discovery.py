"""A tokenizer is put together from all that a checkpoint has of it, or has beside it."""

import shutil

import pytest
from transformers import AutoTokenizer

from nemoserve import convert
from tests.support.references import TRAINED, ZARR, Reference, editing_config, read_json

ONLY_NAMES_ITS_TOKENIZER = Reference("nemo1-llama31-torchdist")


@pytest.fixture
def converted_with_lone_tokenizer_json(tmp_path):
    """The conversion of a checkpoint that has a `tokenizer.json` beside it, and no other file of the tokenizer."""
    shutil.copy(ONLY_NAMES_ITS_TOKENIZER.tokenizer / "tokenizer.json", tmp_path)
    return convert(shutil.copy(ONLY_NAMES_ITS_TOKENIZER.path, tmp_path), tmp_path / "out")


def test_a_lone_tokenizer_json_still_gives_the_model_its_stop_tokens(converted_with_lone_tokenizer_json):
    assert read_json(converted_with_lone_tokenizer_json / "generation_config.json")["eos_token_id"] == [499, 496]


def test_a_lone_tokenizer_json_encodes_the_reference_prompt(converted_with_lone_tokenizer_json):
    tokenizer = AutoTokenizer.from_pretrained(converted_with_lone_tokenizer_json)
    prompt = ONLY_NAMES_ITS_TOKENIZER.expected["prompts"][0]
    assert tokenizer(prompt["prompt"]).input_ids == prompt["input_ids"]


def test_the_manifest_says_that_the_tokenizer_lay_beside_the_checkpoint(converted_with_lone_tokenizer_json):
    choices = read_json(converted_with_lone_tokenizer_json / "nemoserve.json")["choices"]
    assert choices["kind of tokenizer"]["origin"] == "beside the checkpoint"


def test_a_token_that_nemo_added_gets_the_next_id(tmp_path):
    source = TRAINED.unpacked(tmp_path / "source")
    config = source / "context/model.yaml"
    config.write_text(config.read_text().replace("  pad_token: null", "  pad_token: <pad>"))
    out = convert(source, tmp_path / "out")
    assert AutoTokenizer.from_pretrained(out).pad_token_id == 500
    assert read_json(out / "config.json")["vocab_size"] == 501


def test_the_checkpoints_generation_config_carries_over(tmp_path):
    artifacts = TRAINED.unpacked(tmp_path / "source") / "context/artifacts"
    artifacts.mkdir()
    (artifacts / "generation_config.json").write_text('{"eos_token_id": [496, 499], "top_p": 0.9, "do_sample": true}')
    generation_config = read_json(convert(tmp_path / "source", tmp_path / "out") / "generation_config.json")
    assert sorted(generation_config["eos_token_id"]) == [496, 499]
    assert generation_config["top_p"] == 0.9


def zarr_with_tokenizer_settings(folder, **changes):
    source = ZARR.unpacked(folder / "source")
    with editing_config(source) as document:
        document["tokenizer"] |= changes
    return AutoTokenizer.from_pretrained(convert(source, folder / "out"))


def test_tokens_that_nemo1_adds_to_sentencepiece_keep_their_rows(tmp_path):
    tokenizer = zarr_with_tokenizer_settings(
        tmp_path, sentencepiece_legacy=True, additional_special_tokens=["<tool>", "</tool>"]
    )
    assert tokenizer.convert_tokens_to_ids(["<tool>", "</tool>"]) == [500, 501]
    assert read_json(tmp_path / "out/config.json")["vocab_size"] == 502


def test_megatrons_name_for_sentencepiece_finds_the_file_in_the_archive(tmp_path):
    tokenizer = zarr_with_tokenizer_settings(tmp_path, library="megatron", type="GPTSentencePieceTokenizer")
    prompt = ZARR.expected["prompts"][0]
    assert tokenizer(prompt["prompt"]).input_ids == prompt["input_ids"]
