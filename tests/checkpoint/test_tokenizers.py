"""Converted tokenizers, loaded by transformers, against the libraries that tokenized the training data."""

import base64
import io
import json
import shutil
from functools import cache

import pytest
import sentencepiece
import tiktoken
import tokenizers
from hypothesis import example, given
from hypothesis import strategies as st
from jinja2 import TemplateError
from transformers import AutoTokenizer

from nemoserve import convert
from tests.support.references import ATLAS, TRAINED, ZARR, Reference, edit_config

FRAGMENTS = [
    *"the capital of France is Paris What isn't I'll DON'T camelCase 12345 3.14 é e\u0301 Ünïcödé".split(),
    *"ß ﬁ ½ Ａ".split(),
    *"日本語 中文 한국어 привет مرحبا 🙂 👩‍👩‍👧 🇫🇷".split(),
    *"▁ <s> </s> <unk> <bos> <0x41> <extra_id_1> <|endoftext|> a+b".split(),
    *[" ", "  ", "   ", "     ", "\n", "\n\n", "\r\n", "\t", "\u00a0", "\u3000"],
]
TEXTS = st.lists(st.sampled_from(FRAGMENTS) | st.text(st.characters(codec="utf-8"), max_size=4), max_size=12).map(
    "".join
)
CORPUS = [" ".join(FRAGMENTS[start::step]) for start in range(8) for step in range(1, 9)]
CORPUS += [chat["answer"] + "    " + chat["messages"][0]["content"] for chat in ATLAS.expected["chats"]] * 5
TIKTOKEN_PATTERN = (
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+|"
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*|"
    r"\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
VERBATIM = {"normalization_rule_name": "identity", "remove_extra_whitespaces": False, "byte_fallback": True}
TRAINED_HERE = {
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


def with_tokenizer(tmp_path, settings, files, **changes):
    """A reference model whose tokenizer is replaced."""
    source = edit_config(ZARR.unpacked(tmp_path / "source"), tokenizer=settings, **changes)
    for name, content in files.items():
        (source / name).write_bytes(content)
    return AutoTokenizer.from_pretrained(convert(source, tmp_path / "out"))


def train_sentencepiece(**options):
    model = io.BytesIO()
    options = {"vocab_size": 450, "hard_vocab_limit": False, "minloglevel": 2, "num_threads": 1} | options
    sentencepiece.SentencePieceTrainer.train(sentence_iterator=iter(CORPUS), model_writer=model, **options)
    return model.getvalue()


@cache
def byte_level_bpe():
    trained = tokenizers.ByteLevelBPETokenizer()
    trained.train_from_iterator(CORPUS, vocab_size=480, special_tokens=["<|endoftext|>"], show_progress=False)
    return trained


def assert_same_ids(tokenizer, encode, texts=TEXTS):
    @given(texts)
    @example("")
    @example("  two leading spaces, five     inside, and one after ")
    @example("<extra_id_1>User\nHi</s><s>")
    def check(text):
        assert tokenizer(text, add_special_tokens=False).input_ids == encode(text)

    check()


@pytest.mark.parametrize(
    "name", ["atlas", ZARR.name, "nemo1-gemma-zarr", "nemo2-nemotron", "nemo2-mistral-first-release"]
)
def test_reference_sentencepiece_models(name, tmp_path):
    source = Reference(name).unpacked(tmp_path / "source")
    original = sentencepiece.SentencePieceProcessor(str(next(source.rglob("*.model"))))
    tokenizer = AutoTokenizer.from_pretrained(convert(source, tmp_path / "out"))
    assert_same_ids(tokenizer, original.encode)
    text = " Ünï  日本語 🙂\n"
    assert tokenizer.decode(original.encode(text)) == original.decode(original.encode(text))


@pytest.mark.parametrize("kind", TRAINED_HERE)
def test_other_sentencepiece_models(kind, tmp_path):
    model = train_sentencepiece(**TRAINED_HERE[kind])
    tokenizer = with_tokenizer(tmp_path, {"library": "sentencepiece", "model": "nemo:t.model"}, {"t.model": model})
    assert_same_ids(tokenizer, sentencepiece.SentencePieceProcessor(model_proto=model).encode)


def test_legacy_special_tokens_get_new_ids_and_split_the_text(tmp_path):
    model = train_sentencepiece(model_type="bpe", **VERBATIM)
    original = sentencepiece.SentencePieceProcessor(model_proto=model)
    special = {"pad_token": "<pad>", "eos_token": "<end>"}
    settings = {"library": "sentencepiece", "model": "nemo:t.model", "special_tokens": special}
    tokenizer = with_tokenizer(tmp_path, settings, {"t.model": model})
    assert (tokenizer.pad_token_id, tokenizer.eos_token_id) == (len(original), len(original) + 1)
    assert tokenizer("the<end>capital").input_ids == [
        1,
        *original.encode("the"),
        len(original) + 1,
        *original.encode("capital"),
    ]


def test_tiktoken(tmp_path):
    from transformers.convert_slow_tokenizer import bytes_to_unicode

    byte_of = {character: byte for byte, character in bytes_to_unicode().items()}
    vocabulary = sorted(byte_level_bpe().get_vocab().items(), key=lambda item: item[1])
    learned = [bytes(map(byte_of.get, piece)) for piece, _ in vocabulary[257:]]
    pieces = [bytes([byte]) for byte in range(256)] + learned
    listed = [
        {"rank": rank, "token_bytes": base64.b64encode(p).decode(), "token_str": None} for rank, p in enumerate(pieces)
    ]
    settings = {"library": "tiktoken", "vocab_file": "nemo:v.json", "num_special_tokens": 20, "vocab_size": 470}
    tokenizer = with_tokenizer(tmp_path, settings, {"v.json": json.dumps(listed).encode()})
    ranks = {piece: rank for rank, piece in enumerate(pieces[:450])}
    original = tiktoken.Encoding("test", pat_str=TIKTOKEN_PATTERN, mergeable_ranks=ranks, special_tokens={})
    assert (len(tokenizer), tokenizer.bos_token_id, tokenizer.eos_token_id) == (470, 1, 2)
    assert_same_ids(tokenizer, lambda text: [rank + 20 for rank in original.encode(text)])


def test_gpt2_bpe(tmp_path):
    original = byte_level_bpe()
    original.save_model(str(tmp_path))
    files = {name: (tmp_path / name).read_bytes() for name in ("vocab.json", "merges.txt")}
    files["merges.txt"] = files["merges.txt"].replace(b"\n", b"\r\n")
    settings = {
        "library": "megatron",
        "type": "GPT2BPETokenizer",
        "vocab_file": "nemo:vocab.json",
        "merge_file": "nemo:merges.txt",
    }
    tokenizer = with_tokenizer(tmp_path, settings, files)
    assert tokenizer.eos_token == "<|endoftext|>"
    assert_same_ids(tokenizer, lambda text: original.encode(text).ids)


@pytest.mark.parametrize(
    "name", [TRAINED.name, "nemo2-qwen2", "nemo2-qwen3-tp2", "nemo2-mistral-window", "nemo2-starcoder2-tp2"]
)
def test_a_tokenizer_json_is_used_as_written(name, tmp_path):
    original = tokenizers.Tokenizer.from_file(str(Reference(name).path / "context/nemo_tokenizer/tokenizer.json"))
    tokenizer = AutoTokenizer.from_pretrained(convert(Reference(name).path, tmp_path / "out"))
    assert_same_ids(tokenizer, lambda text: original.encode(text, add_special_tokens=False).ids)


def test_a_slow_llama_tokenizer_folder(tmp_path):
    folder = Reference("nemo2-mistral-window").unpacked(tmp_path / "source") / "context/nemo_tokenizer"
    original = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    (folder / "tokenizer.json").unlink()
    tokenizer = AutoTokenizer.from_pretrained(convert(tmp_path / "source", tmp_path / "out"))
    assert_same_ids(tokenizer, lambda text: original.encode(text, add_special_tokens=False).ids)


def test_a_slow_qwen_tokenizer_folder(tmp_path):
    folder = Reference("nemo2-qwen2").unpacked(tmp_path / "source") / "context/nemo_tokenizer"
    shutil.rmtree(folder)
    folder.mkdir()
    byte_level_bpe().save_model(str(folder))
    (folder / "tokenizer_config.json").write_text('{"tokenizer_class": "Qwen2Tokenizer"}')
    original = AutoTokenizer.from_pretrained(folder)
    out = convert(tmp_path / "source", tmp_path / "out")
    converted = tokenizers.Tokenizer.from_file(str(out / "tokenizer.json"))
    assert_same_ids(original, lambda text: converted.encode(text).ids)


def test_a_tokenizer_json_that_comes_alone_still_stops(tmp_path):
    reference = Reference("nemo1-llama31-torchdist")
    shutil.copy(reference.tokenizer / "tokenizer.json", tmp_path)
    out = convert(shutil.copy(reference.path, tmp_path), tmp_path / "out")
    assert json.loads((out / "generation_config.json").read_text())["eos_token_id"] == [499, 496]
    assert (
        json.loads((out / "nemoserve.json").read_text())["choices"]["kind of tokenizer"]["origin"]
        == "beside the checkpoint"
    )
    prompt = reference.expected["prompts"][0]
    assert AutoTokenizer.from_pretrained(out)(prompt["prompt"]).input_ids == prompt["input_ids"]


def test_tokens_that_nemo_added_and_every_stop_id_carry_over(tmp_path):
    source = TRAINED.unpacked(tmp_path / "source")
    config = source / "context/model.yaml"
    config.write_text(config.read_text().replace("  pad_token: null", "  pad_token: <pad>"))
    (source / "context/artifacts").mkdir()
    (source / "context/artifacts/generation_config.json").write_text(
        '{"eos_token_id": [496, 499], "top_p": 0.9, "do_sample": true}'
    )
    out = convert(source, tmp_path / "out")
    assert AutoTokenizer.from_pretrained(out).pad_token_id == 500
    assert json.loads((out / "config.json").read_text())["vocab_size"] == 501
    generation = json.loads((out / "generation_config.json").read_text())
    assert (sorted(generation["eos_token_id"]), generation["top_p"]) == ([496, 499], 0.9)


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
    source = edit_config(Reference(name).unpacked(tmp_path / "source"), **changes)
    prompt = Reference(name).expected["prompts"][0]
    ids = AutoTokenizer.from_pretrained(convert(source, tmp_path / "out"))(prompt["prompt"]).input_ids
    assert ids == prompt["input_ids"][not has_bos :]


def test_an_instruction_format_becomes_a_chat_template(tmp_path):
    data = {"train_ds": {"prompt_template": 'Q "%}": {input}\\nA: {output}', "add_bos": True}}
    source = edit_config(ZARR.unpacked(tmp_path / "source"), data=data)
    original = sentencepiece.SentencePieceProcessor(str(next(source.glob("*.model"))))
    tokenizer = AutoTokenizer.from_pretrained(convert(source, tmp_path / "out"))
    question = {"role": "user", "content": "Why?"}
    assert tokenizer.apply_chat_template([question])["input_ids"] == [1, *original.encode('Q "%}": Why?\nA:')]
    with pytest.raises(TemplateError, match="exactly one user message"):
        tokenizer.apply_chat_template([question, question])


def test_chat_markers_stay_text_and_a_special_one_stays_visible(tmp_path):
    markers = {
        "system_turn_start": "{{ 7*7 }}'",
        "turn_start": "<|start_header_id|>",
        "end_of_name": ": ",
        "end_of_turn": "\\",
    }
    source = edit_config(TRAINED.unpacked(tmp_path / "source"), data={"chat": True, "chat_prompt_tokens": markers})
    tokenizer = AutoTokenizer.from_pretrained(convert(source, tmp_path / "out"))
    text = tokenizer.apply_chat_template([{"role": "user", "content": "Hi"}], tokenize=False)
    assert text == "{{ 7*7 }}'System: \\<|start_header_id|>User: Hi\\"
    assert tokenizer.decode([497], skip_special_tokens=True) == "<|start_header_id|>"
