"""Byte-level BPE: GPT-2's vocabulary and merges, and NeMo's tiktoken vocabularies."""

import base64

from nemoserve.checkpoint.tokenizers.pipeline import Json, Tokenizer, bpe_model, merges_by_priority, split_stage
from nemoserve.errors import CheckpointError
from nemoserve.storage.blobs import Blob

QWEN_PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_UPPER, _LOWER, _LEAD = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]", r"[^\r\n\p{L}\p{N}]?"
TIKTOKEN_PATTERNS = {
    "v1": rf"{_LEAD}+\p{{L}}+|\p{{N}}| ?[^\s\p{{L}}\p{{N}}]++[\r\n]*|\s*[\r\n]|\s+(?!\S)|\s+",
    "v2": rf"{_LEAD}{_UPPER}*{_LOWER}+|{_LEAD}{_UPPER}+{_LOWER}*|\p{{N}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+",
}
TIKTOKEN_ROLES = {"unk_token": "<unk>", "bos_token": "<s>", "eos_token": "</s>"}

# Byte-level vocabularies spell each byte as a visible character: itself if it is one, else the next from U+0100.
_INVISIBLE = [byte for byte in range(256) if byte <= 32 or 127 <= byte <= 160 or byte == 173]
_VISIBLE_SPELLING = {byte: 256 + index for index, byte in enumerate(_INVISIBLE)}


def read_gpt2(vocabulary_file: Blob, merges_file: Blob, *, qwen: bool = False) -> Tokenizer:
    vocabulary = vocabulary_file.json()
    lines = [line for line in merges_file.text().splitlines() if line.strip()]
    pairs = [line.split() for line in lines if not line.startswith("#version")]
    merges = [(left, right) for left, right in pairs]
    if unknown := next((pair for pair in merges if "".join(pair) not in vocabulary), None):
        raise CheckpointError(
            f"{merges_file.name} merges {unknown}, which {vocabulary_file.name} lacks. "
            "Use the two files of one tokenizer."
        )
    stages = _stages(bpe_model(vocabulary, merges), QWEN_PATTERN if qwen else None)
    stages["normalizer"] = {"type": "NFC"} if qwen else None
    tokenizer = Tokenizer("GPT-2 BPE", dict(vocabulary), lambda: stages, adds_bos=False)
    if "<|endoftext|>" in vocabulary:
        for role in ("eos_token",) if qwen else ("bos_token", "eos_token"):
            tokenizer.set_role(role, "<|endoftext|>")
    return tokenizer


def read_tiktoken(file: Blob, pattern: str, size: int, reserved: int, named: list[str]) -> Tokenizer:
    """The first `reserved` ids are special tokens, of which the first are `named`; the ranks follow them."""
    if reserved > min(size, 100_000) or len(named) > reserved:
        raise ValueError(f"{reserved} special tokens do not fit")
    special = named + [f"<SPECIAL_{index}>" for index in range(len(named), reserved)]
    ranks: dict[str, float] = {
        base64.b64decode(entry["token_bytes"]).decode("latin-1").translate(_VISIBLE_SPELLING): entry["rank"]
        for entry in file.json()[: size - reserved]
    }
    ids = {token: index for index, token in enumerate(special)} | {
        piece: int(rank) + reserved for piece, rank in ranks.items()
    }
    if len(ids) != reserved + len(ranks):
        raise ValueError("a special token is also an ordinary one")

    def stages() -> Json:
        # tiktoken takes a word that is in the vocabulary whole, without trying merges.
        return _stages(bpe_model(ids, merges_by_priority(ranks), ignore_merges=True), pattern)

    tokenizer = Tokenizer("tiktoken", dict(ids), stages, parses_special_tokens=False)
    for token in special:
        tokenizer.add_token(token)
    tokenizer.roles = {role: token for role, token in TIKTOKEN_ROLES.items() if token in special}
    return tokenizer


def _stages(model: Json, pattern: str | None) -> Json:
    to_bytes = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": pattern is None}
    words = to_bytes if pattern is None else {"type": "Sequence", "pretokenizers": [split_stage(pattern), to_bytes]}
    return {"model": model, "pre_tokenizer": words, "decoder": to_bytes}
