"""Read a tokenizer's files as NeMo did in training.

NeMo wraps each kind of tokenizer in a class of its own, whose settings in the training config add tokens and so change
the ids. The files alone do not give the tokenizer that the model knows.
"""

from nemoserve.checkpoint.setting_types import count, flag, text, texts
from nemoserve.checkpoint.tokenizers.byte_level import TIKTOKEN_PATTERNS, TIKTOKEN_ROLES, read_tiktoken
from nemoserve.checkpoint.tokenizers.hugging_face import read_hugging_face
from nemoserve.checkpoint.tokenizers.pipeline import Tokenizer
from nemoserve.checkpoint.tokenizers.sentence_piece import read_sentencepiece
from nemoserve.checkpoint.training_config import TrainingConfig
from nemoserve.storage.blobs import Blob, Tree

# NeMo's wrapper adds the tokens that a vocabulary lacks in this order, which decides their ids.
_WRAPPER_ROLES = ("unk_token", "mask_token", "pad_token", "sep_token", "eos_token", "bos_token", "cls_token")
_USUAL_EOS_TOKENS = ("</s>", "<eos>", "<|eot_id|>", "<|im_end|>", "<|end_of_text|>", "<|endoftext|>")
# The defaults of NeMo's tiktoken wrapper.
_TIKTOKEN_VOCAB_SIZE = 2**17
_TIKTOKEN_NUM_SPECIAL_TOKENS = 1000


def read_as_trained(files: Tree | Blob, config: TrainingConfig) -> Tokenizer:
    """Read a Hugging Face folder, a tiktoken vocabulary or a SentencePiece model, and apply the run's settings."""
    if not isinstance(files, Blob):
        return _hugging_face(files, config)
    if files.starts_with_text("["):  # A tiktoken vocabulary is a JSON list.
        return _tiktoken(files, config)
    return _sentencepiece(files, config)


def _hugging_face(folder: Tree, config: TrainingConfig) -> Tokenizer:
    tokenizer = read_hugging_face(folder)
    for role in _WRAPPER_ROLES:
        if token := config.get(text, f"tokenizer.{role}", f"tokenizer.special_tokens.{role}", default=None):
            tokenizer.set_role(role, token)
    additional_tokens = config.get(
        texts, "tokenizer.additional_special_tokens", "tokenizer.special_tokens.additional_special_tokens", default=None
    )
    for token in additional_tokens or []:
        tokenizer.add_token(token)
    if "eos_token" not in tokenizer.roles:
        _find_eos_by_spelling(tokenizer, config)
    return tokenizer


def _find_eos_by_spelling(tokenizer: Tokenizer, config: TrainingConfig) -> None:
    """A tokenizer.json that comes alone names no EOS, and a model with none would never stop."""
    eos_tokens = [token for token in _USUAL_EOS_TOKENS if token in tokenizer.added]
    if not eos_tokens:
        return
    config.choose("tokenizer.eos_token", eos_tokens[0], "by its usual spelling")
    tokenizer.set_role("eos_token", eos_tokens[0])
    tokenizer.generation_config.setdefault("eos_token_id", [tokenizer.ids[token] for token in eos_tokens])


def _sentencepiece(file: Blob, config: TrainingConfig) -> Tokenizer:
    tokenizer = read_sentencepiece(file)
    special_tokens: dict[str, str] = {}
    for key in ("tokenizer.special_tokens", "tokenizer.additional_special_tokens"):
        if tokens := config.get(_tokens_by_role, key, default=None):
            special_tokens |= tokens
    if not special_tokens:
        return tokenizer
    # Only in its legacy mode does the wrapper add special tokens, and look for them in a text.
    legacy_keys = ("tokenizer.sentencepiece_legacy", "tokenizer.legacy", "tokenizer.legacy_tokenizer")
    is_legacy_by_default = config.dialect == "NeMo 1" and config.peek("tokenizer.library").value != "megatron"
    if config.get(flag, *legacy_keys, default=is_legacy_by_default):
        tokenizer.parses_special_tokens = True
        for role, token in special_tokens.items():
            tokenizer.add_token(token)
            if role in _WRAPPER_ROLES:
                tokenizer.set_role(role, token)
    return tokenizer


def _tokens_by_role(value: object) -> dict[str, str]:
    """Parse `special_tokens`, which maps roles to tokens or just lists tokens. A listed token is its own key."""
    if isinstance(value, dict):
        return dict(zip(value, texts(list(value.values())), strict=True))
    return {token: token for token in texts(value)}


def _tiktoken(file: Blob, config: TrainingConfig) -> Tokenizer:
    pattern = config.get(text, "tokenizer.pattern", "tokenizer.tiktoken_pattern", default="v2")
    num_special_tokens_keys = ("tokenizer.num_special_tokens", "tokenizer.tiktoken_num_special_tokens")
    special_tokens_keys = ("tokenizer.special_tokens", "tokenizer.tiktoken_special_tokens")
    return read_tiktoken(
        file,
        TIKTOKEN_PATTERNS.get(pattern, pattern),  # The setting is a pattern's name, or the pattern itself.
        vocab_size=config.get(count, "tokenizer.vocab_size", default=_TIKTOKEN_VOCAB_SIZE),
        num_special_tokens=config.get(count, *num_special_tokens_keys, default=_TIKTOKEN_NUM_SPECIAL_TOKENS),
        special_tokens=config.get(texts, *special_tokens_keys, default=list(TIKTOKEN_ROLES.values())),
    )
