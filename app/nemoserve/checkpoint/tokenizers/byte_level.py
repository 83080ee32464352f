"""Read byte-level BPE tokenizers: GPT-2's `vocab.json` with `merges.txt`, and NeMo's tiktoken vocabularies."""

import base64

from nemoserve.checkpoint.tokenizers.pipeline import Tokenizer, bpe_model, merges_by_priority, split_stage
from nemoserve.errors import CheckpointError
from nemoserve.json_types import JsonObject
from nemoserve.storage.blobs import Blob

# Each of these patterns cuts a text into words, before BPE is run on each word. The vocabulary files do not hold them.
QWEN_PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_LEAD = r"[^\r\n\p{L}\p{N}]?"  # A space or a punctuation mark before a word.
TIKTOKEN_PATTERNS = {
    "v1": rf"{_LEAD}+\p{{L}}+|\p{{N}}| ?[^\s\p{{L}}\p{{N}}]++[\r\n]*|\s*[\r\n]|\s+(?!\S)|\s+",
    "v2": rf"{_LEAD}{_UPPER}*{_LOWER}+|{_LEAD}{_UPPER}+{_LOWER}*|\p{{N}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+",
}
TIKTOKEN_ROLES = {"unk_token": "<unk>", "bos_token": "<s>", "eos_token": "</s>"}

_END_OF_TEXT = "<|endoftext|>"
_MAX_SPECIAL_TOKENS = 100_000
# Byte-level vocabularies spell each byte as a visible character: itself if it is one, else the next from U+0100.
_INVISIBLE_BYTES = [byte for byte in range(256) if byte <= 32 or 127 <= byte <= 160 or byte == 173]
_VISIBLE_SPELLING = {byte: 0x100 + index for index, byte in enumerate(_INVISIBLE_BYTES)}


def read_gpt2(vocabulary_file: Blob, merges_file: Blob, *, qwen: bool = False) -> Tokenizer:
    """Read GPT-2's two files. Qwen uses the same files, but normalizes text, cuts it differently and has no BOS."""
    vocabulary = vocabulary_file.json()
    merges = _read_merges(merges_file)
    for merge in merges:
        if "".join(merge) not in vocabulary:
            raise CheckpointError(
                f"{merges_file.name} merges {merge}, which {vocabulary_file.name} lacks. "
                "Use the two files of one tokenizer."
            )
    stages = _byte_level_stages(bpe_model(vocabulary, merges), QWEN_PATTERN if qwen else None)
    stages["normalizer"] = {"type": "NFC"} if qwen else None
    tokenizer = Tokenizer("GPT-2 BPE", dict(vocabulary), lambda: stages, adds_bos=False)
    if _END_OF_TEXT in vocabulary:
        if not qwen:
            tokenizer.set_role("bos_token", _END_OF_TEXT)
        tokenizer.set_role("eos_token", _END_OF_TEXT)
    return tokenizer


def _read_merges(file: Blob) -> list[tuple[str, str]]:
    merges = []
    for line in file.text().splitlines():
        if line.strip() and not line.startswith("#version"):
            left, right = line.split()
            merges.append((left, right))
    return merges


def read_tiktoken(
    file: Blob, pattern: str, *, vocab_size: int, num_special_tokens: int, special_tokens: list[str]
) -> Tokenizer:
    """Read NeMo's JSON list of tiktoken pieces.

    The first `num_special_tokens` ids are special. They start with `special_tokens`, and the rest are placeholders.
    The file's pieces follow in the order of their ranks, until there are `vocab_size` ids.
    """
    if num_special_tokens > min(vocab_size, _MAX_SPECIAL_TOKENS) or len(special_tokens) > num_special_tokens:
        raise ValueError(f"{num_special_tokens} special tokens do not fit")
    placeholders = [f"<SPECIAL_{index}>" for index in range(len(special_tokens), num_special_tokens)]
    all_special_tokens = special_tokens + placeholders
    entries = file.json()[: vocab_size - num_special_tokens]
    ranks: dict[str, float] = {_spell(base64.b64decode(entry["token_bytes"])): entry["rank"] for entry in entries}

    ids = {token: index for index, token in enumerate(all_special_tokens)}
    ids |= {piece: num_special_tokens + int(rank) for piece, rank in ranks.items()}
    if len(ids) != num_special_tokens + len(ranks):
        raise ValueError("a special token is also an ordinary one")

    def stages() -> JsonObject:
        # tiktoken takes a word that is in the vocabulary whole, without trying merges.
        return _byte_level_stages(bpe_model(ids, merges_by_priority(ranks), ignore_merges=True), pattern)

    tokenizer = Tokenizer("tiktoken", dict(ids), stages, parses_special_tokens=False)
    for token in all_special_tokens:
        tokenizer.add_token(token)
    tokenizer.roles = {role: token for role, token in TIKTOKEN_ROLES.items() if token in all_special_tokens}
    return tokenizer


def _spell(piece: bytes) -> str:
    return piece.decode("latin-1").translate(_VISIBLE_SPELLING)


def _byte_level_stages(model: JsonObject, pattern: str | None) -> JsonObject:
    """With no `pattern`, words are cut by GPT-2's, which is built into the `ByteLevel` stage."""
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": pattern is None}
    pre_tokenizer: JsonObject = byte_level
    if pattern is not None:
        pre_tokenizer = {"type": "Sequence", "pretokenizers": [split_stage(pattern), byte_level]}
    return {"model": model, "pre_tokenizer": pre_tokenizer, "decoder": byte_level}
