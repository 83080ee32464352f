"""The converted tokenizer formats a prompt as the training config says that the training data was formatted."""

import pytest
import sentencepiece
from jinja2 import TemplateError
from transformers import AutoTokenizer

from nemoserve import convert
from tests.support.references import TRAINED, ZARR, Reference, edit_config

QUESTION = {"role": "user", "content": "Why?"}


def converted_tokenizer(reference, folder, **config_changes):
    source = edit_config(reference.unpacked(folder / "source"), **config_changes)
    return AutoTokenizer.from_pretrained(convert(source, folder / "out"))


@pytest.mark.parametrize(
    ("name", "changes", "has_bos"),
    [
        (ZARR.name, {"data": {"train_ds": {"add_bos": False}}}, False),
        (ZARR.name, {"data": {"train_ds": {"prompt_template": "{input} {output}"}}}, False),
        (TRAINED.name, {"add_bos": False}, False),
        ("nemo2-nemotron", {"add_bos": True}, True),
    ],
)
def test_a_recorded_add_bos_wins(name, changes, has_bos, tmp_path):
    tokenizer = converted_tokenizer(Reference(name), tmp_path, **changes)
    prompt = Reference(name).expected["prompts"][0]
    ids_with_bos = prompt["input_ids"]
    assert tokenizer(prompt["prompt"]).input_ids == (ids_with_bos if has_bos else ids_with_bos[1:])


@pytest.fixture
def instruction_tokenizer(tmp_path):
    data = {"train_ds": {"prompt_template": 'Q "%}": {input}\\nA: {output}', "add_bos": True}}
    return converted_tokenizer(ZARR, tmp_path, data=data)


def test_an_instruction_format_becomes_a_chat_template(instruction_tokenizer, tmp_path):
    original = sentencepiece.SentencePieceProcessor(str(next(tmp_path.glob("source/*.model"))))
    ids = instruction_tokenizer.apply_chat_template([QUESTION])["input_ids"]
    assert ids == [1, *original.encode('Q "%}": Why?\nA:')]


def test_an_instruction_format_takes_only_one_message(instruction_tokenizer):
    with pytest.raises(TemplateError, match="exactly one user message"):
        instruction_tokenizer.apply_chat_template([QUESTION, QUESTION])


@pytest.fixture
def chat_tokenizer(tmp_path):
    markers = {
        "system_turn_start": "{{ 7*7 }}'",
        "turn_start": "<|start_header_id|>",
        "end_of_name": ": ",
        "end_of_turn": "\\",
    }
    return converted_tokenizer(TRAINED, tmp_path, data={"chat": True, "chat_prompt_tokens": markers})


def test_chat_markers_are_not_read_as_jinja(chat_tokenizer):
    text = chat_tokenizer.apply_chat_template([{"role": "user", "content": "Hi"}], tokenize=False)
    assert text == "{{ 7*7 }}'System: \\<|start_header_id|>User: Hi\\"


def test_a_special_token_that_is_a_chat_marker_is_not_skipped_in_decoding(chat_tokenizer):
    assert chat_tokenizer.decode([497], skip_special_tokens=True) == "<|start_header_id|>"
