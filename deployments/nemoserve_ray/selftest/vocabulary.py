"""A tokenizer whose every token is one whole word, so that a plain text tells exactly which tokens it was made of."""

from collections.abc import Iterable
from itertools import islice, product

from sentencepiece import sentencepiece_model_pb2

SIZE = 512
SPECIAL_TOKENS = ("<unk>", "<s>", "</s>")
UNKNOWN, BOS = 0, 1

_SYLLABLES = map("".join, product("bdgklmnprstvz", "aeiou", "bdklmnrs"))
_WORDS = (*SPECIAL_TOKENS, *islice(_SYLLABLES, SIZE - len(SPECIAL_TOKENS)))
_IDS = {word: token for token, word in enumerate(_WORDS)}


def text_of(token_ids: Iterable[int]) -> str:
    return " ".join(_WORDS[token] for token in token_ids)


def tokens_of(text: str) -> list[int]:
    return [_IDS.get(word, UNKNOWN) for word in text.split()]


def sentencepiece_model() -> bytes:
    model = sentencepiece_model_pb2.ModelProto()  # type: ignore[attr-defined]
    model.normalizer_spec.name = "identity"
    model.normalizer_spec.remove_extra_whitespaces = False
    model.trainer_spec.vocab_size = SIZE
    for token, word in enumerate(_WORDS):
        if word in SPECIAL_TOKENS:
            model.pieces.add(piece=word, type="UNKNOWN" if token == UNKNOWN else "CONTROL")
        else:
            model.pieces.add(piece=f"▁{word}", score=-1)
    return bytes(model.SerializeToString())
