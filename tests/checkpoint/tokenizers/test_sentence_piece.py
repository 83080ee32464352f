"""A converted SentencePiece model gives the ids that SentencePiece itself gives."""

import io

import pytest
import sentencepiece
from transformers import AutoTokenizer

from nemoserve import convert
from tests.checkpoint.tokenizers.comparing import CORPUS, assert_same_ids, convert_with_tokenizer
from tests.support.references import ZARR, Reference

SETTINGS = {"library": "sentencepiece", "model": "nemo:t.model"}
VERBATIM = {"normalization_rule_name": "identity", "remove_extra_whitespaces": False, "byte_fallback": True}
TRAINER_OPTIONS = {
    "user-defined pieces": {
        "model_type": "bpe",
        "user_defined_symbols": ["<extra_id_1>", "a+b", "\n", "▁▁▁"],
        **VERBATIM,
    },
    "runs of spaces": {"model_type": "bpe", "allow_whitespace_only_pieces": True, **VERBATIM},
    "no byte fallback": {"model_type": "bpe", "normalization_rule_name": "identity", "vocab_size": 200},
    "unigram": {"model_type": "unigram", "user_defined_symbols": ["<extra_id_1>"], **VERBATIM},
    "NFKC": {"model_type": "bpe", "byte_fallback": True},
}


def train_sentencepiece(**options):
    model = io.BytesIO()
    options = {"vocab_size": 450, "hard_vocab_limit": False, "minloglevel": 2, "num_threads": 1} | options
    sentencepiece.SentencePieceTrainer.train(sentence_iterator=iter(CORPUS), model_writer=model, **options)
    return model.getvalue()


@pytest.mark.parametrize(
    "name", ["atlas", ZARR.name, "nemo1-gemma-zarr", "nemo2-nemotron", "nemo2-mistral-first-release"]
)
def test_each_reference_model_encodes_and_decodes_as_sentencepiece_does(name, tmp_path):
    source = Reference(name).unpacked(tmp_path / "source")
    original = sentencepiece.SentencePieceProcessor(str(next(source.rglob("*.model"))))
    tokenizer = AutoTokenizer.from_pretrained(convert(source, tmp_path / "out"))
    assert_same_ids(tokenizer, original.encode)
    ids = original.encode(" Ünï  日本語 🙂\n")
    assert tokenizer.decode(ids) == original.decode(ids)


@pytest.mark.parametrize("kind", TRAINER_OPTIONS)
def test_other_kinds_of_model_encode_as_sentencepiece_does(kind, tmp_path):
    model = train_sentencepiece(**TRAINER_OPTIONS[kind])
    tokenizer = convert_with_tokenizer(tmp_path, SETTINGS, {"t.model": model})
    assert_same_ids(tokenizer, sentencepiece.SentencePieceProcessor(model_proto=model).encode)


def test_legacy_special_tokens_get_new_ids_and_split_the_text(tmp_path):
    model = train_sentencepiece(model_type="bpe", **VERBATIM)
    original = sentencepiece.SentencePieceProcessor(model_proto=model)
    settings = SETTINGS | {"special_tokens": {"pad_token": "<pad>", "eos_token": "<end>"}}
    tokenizer = convert_with_tokenizer(tmp_path, settings, {"t.model": model})
    first_new_id = len(original)
    assert tokenizer.pad_token_id == first_new_id
    assert tokenizer.eos_token_id == first_new_id + 1
    expected = [original.bos_id(), *original.encode("the"), tokenizer.eos_token_id, *original.encode("capital")]
    assert tokenizer("the<end>capital").input_ids == expected
