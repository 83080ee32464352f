"""Converted tiktoken and GPT-2 vocabularies give the ids that their own libraries give."""

import base64
import json

import tiktoken
from transformers.convert_slow_tokenizer import bytes_to_unicode

from tests.checkpoint.tokenizers.comparing import assert_same_ids, byte_level_bpe, convert_with_tokenizer

TIKTOKEN_PATTERN = (
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+|"
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*|"
    r"\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)


def tiktoken_pieces():
    """The bytes of each piece, by rank: first the single bytes, then what `byte_level_bpe` learned."""
    byte_of = {character: byte for byte, character in bytes_to_unicode().items()}
    ids = byte_level_bpe().get_vocab()
    learned_spellings = sorted(ids, key=ids.get)[1 + 256 :]
    learned = [bytes(byte_of[character] for character in spelling) for spelling in learned_spellings]
    return [bytes([byte]) for byte in range(256)] + learned


def test_a_tiktoken_vocabulary_encodes_as_tiktoken_does_after_its_special_tokens(tmp_path):
    vocab_size = 470
    num_special_tokens = 20
    pieces = tiktoken_pieces()
    entries = [
        {"rank": rank, "token_bytes": base64.b64encode(piece).decode(), "token_str": None}
        for rank, piece in enumerate(pieces)
    ]
    settings = {
        "library": "tiktoken",
        "vocab_file": "nemo:v.json",
        "num_special_tokens": num_special_tokens,
        "vocab_size": vocab_size,
    }
    tokenizer = convert_with_tokenizer(tmp_path, settings, {"v.json": json.dumps(entries).encode()})
    assert len(tokenizer) == vocab_size
    assert tokenizer.bos_token_id == 1
    assert tokenizer.eos_token_id == 2

    ranks = {piece: rank for rank, piece in enumerate(pieces[: vocab_size - num_special_tokens])}
    original = tiktoken.Encoding("test", pat_str=TIKTOKEN_PATTERN, mergeable_ranks=ranks, special_tokens={})
    assert_same_ids(tokenizer, lambda text: [num_special_tokens + rank for rank in original.encode(text)])


def test_gpt2_files_encode_as_the_tokenizer_that_wrote_them(tmp_path):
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
    tokenizer = convert_with_tokenizer(tmp_path, settings, files)
    assert tokenizer.eos_token == "<|endoftext|>"
    assert_same_ids(tokenizer, lambda text: original.encode(text).ids)
