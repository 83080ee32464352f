"""Compare a converted tokenizer, as transformers loads it, with the library that tokenized the training data."""

from functools import cache

import tokenizers
from hypothesis import example, given
from hypothesis import strategies as st
from transformers import AutoTokenizer

from nemoserve import convert
from tests.support.references import ATLAS, ZARR, edit_config

# Pieces of text on which tokenizers tend to differ.
FRAGMENTS = [
    *"the capital of France is Paris What isn't I'll DON'T camelCase 12345 3.14 é e\u0301 Ünïcödé".split(),
    *"ß ﬁ ½ Ａ".split(),
    *"日本語 中文 한국어 привет مرحبا 🙂 👩‍👩‍👧 🇫🇷".split(),
    *"▁ <s> </s> <unk> <bos> <0x41> <extra_id_1> <|endoftext|> a+b".split(),
    *[" ", "  ", "   ", "     ", "\n", "\n\n", "\r\n", "\t", "\u00a0", "\u3000"],
]
FRAGMENT_OR_NOISE = st.sampled_from(FRAGMENTS) | st.text(st.characters(codec="utf-8"), max_size=4)
TEXTS = st.lists(FRAGMENT_OR_NOISE, max_size=12).map("".join)
# What the tests train their own tokenizers on.
CORPUS = [" ".join(FRAGMENTS[start::step]) for start in range(8) for step in range(1, 9)]
CORPUS += [chat["answer"] + "    " + chat["messages"][0]["content"] for chat in ATLAS.expected["chats"]] * 5


def convert_with_tokenizer(tmp_path, settings, files):
    """Give a reference model these tokenizer settings and files, convert it, and load the tokenizer that results."""
    source = edit_config(ZARR.unpacked(tmp_path / "source"), tokenizer=settings)
    for name, content in files.items():
        (source / name).write_bytes(content)
    return AutoTokenizer.from_pretrained(convert(source, tmp_path / "out"))


@cache
def byte_level_bpe():
    """A small tokenizer of GPT-2's kind. Its first id is a special token, and the next 256 are the bytes."""
    trained = tokenizers.ByteLevelBPETokenizer()
    trained.train_from_iterator(CORPUS, vocab_size=480, special_tokens=["<|endoftext|>"], show_progress=False)
    return trained


def assert_same_ids(tokenizer, encode):
    """Check on many texts that a transformers tokenizer gives the ids that the function `encode` gives."""

    @given(TEXTS)
    @example("")
    @example("  two leading spaces, five     inside, and one after ")
    @example("<extra_id_1>User\nHi</s><s>")
    def check(text):
        found = tokenizer(text, add_special_tokens=False).input_ids
        expected = encode(text)
        assert found == expected, f"{text!r} gave {found}, not {expected}"

    check()
