"""A converted Hugging Face tokenizer folder gives the ids that the original gives."""

import shutil

import pytest
import tokenizers
from transformers import AutoTokenizer

from nemoserve import convert
from tests.checkpoint.tokenizers.comparing import assert_same_ids, byte_level_bpe
from tests.support.references import TRAINED, Reference


@pytest.mark.parametrize(
    "name", [TRAINED.name, "nemo2-qwen2", "nemo2-qwen3-tp2", "nemo2-mistral-window", "nemo2-starcoder2-tp2"]
)
def test_a_tokenizer_json_is_used_as_written(name, tmp_path):
    original = tokenizers.Tokenizer.from_file(str(Reference(name).path / "context/nemo_tokenizer/tokenizer.json"))
    tokenizer = AutoTokenizer.from_pretrained(convert(Reference(name).path, tmp_path / "out"))
    assert_same_ids(tokenizer, lambda text: original.encode(text, add_special_tokens=False).ids)


def test_a_slow_llama_folder_encodes_as_its_fast_form_does(tmp_path):
    folder = Reference("nemo2-mistral-window").unpacked(tmp_path / "source") / "context/nemo_tokenizer"
    original = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    (folder / "tokenizer.json").unlink()
    tokenizer = AutoTokenizer.from_pretrained(convert(tmp_path / "source", tmp_path / "out"))
    assert_same_ids(tokenizer, lambda text: original.encode(text, add_special_tokens=False).ids)


def test_a_slow_qwen_folder_encodes_as_it_does_in_transformers(tmp_path):
    folder = Reference("nemo2-qwen2").unpacked(tmp_path / "source") / "context/nemo_tokenizer"
    shutil.rmtree(folder)
    folder.mkdir()
    byte_level_bpe().save_model(str(folder))
    (folder / "tokenizer_config.json").write_text('{"tokenizer_class": "Qwen2Tokenizer"}')
    original = AutoTokenizer.from_pretrained(folder)
    out = convert(tmp_path / "source", tmp_path / "out")
    converted = tokenizers.Tokenizer.from_file(str(out / "tokenizer.json"))
    assert_same_ids(original, lambda text: converted.encode(text).ids)
