"""Read a SentencePiece model, and restate it as a `tokenizers` pipeline that gives the same ids."""

import base64
import re
from typing import Any

from nemoserve.checkpoint.tokenizers.pipeline import Tokenizer, bpe_model, merges_by_priority, split_stage
from nemoserve.errors import UnsupportedError
from nemoserve.json_types import JsonObject
from nemoserve.storage.blobs import Blob

_ModelProto = Any  # protobuf makes SentencePiece's class of this name at run time, so it has no static type.

_SPACE = "▁"  # How SentencePiece spells a space. Its "dummy prefix" is one of these, put before each text.

# The values of `ModelProto.SentencePiece.Type`.
_NORMAL = 1
_UNKNOWN = 2
_CONTROL = 3
_USER_DEFINED = 4
_TEXT_PIECE_TYPES = (_NORMAL, _USER_DEFINED)  # Pieces of the other types are reserved, and no text spells them.

# The values of `TrainerSpec.ModelType`.
_UNIGRAM = 1
_BPE = 2

_RESERVED_SCORE_FACTOR = 1000  # A reserved piece scores worse than this many of the worst piece together.


def read_sentencepiece(file: Blob, *, prefix_only_first: bool = False) -> Tokenizer:
    """Read a `.model` file.

    `prefix_only_first` is transformers' `legacy: false`: text after a special token gets no dummy prefix.
    """
    model = _parse(file)
    ids = {piece.piece: index for index, piece in enumerate(model.pieces) if isinstance(piece.piece, str)}
    if not ids or len(ids) != len(model.pieces):
        raise ValueError("its pieces are missing, repeated or not text")
    trainer = model.trainer_spec
    if trainer.model_type not in (_UNIGRAM, _BPE) or trainer.treat_whitespace_as_suffix:
        raise UnsupportedError(
            f"{file.name} is a word, character or space-as-suffix SentencePiece model, which is not supported. "
            "Give an equivalent tokenizer.json by `--tokenizer`."
        )
    tokenizer = Tokenizer("SentencePiece", ids, lambda: _stages(model, prefix_only_first), parses_special_tokens=False)
    for piece in model.pieces:
        if piece.type in (_UNKNOWN, _CONTROL):
            tokenizer.add_token(piece.piece)
    role_ids = {
        "unk_token": trainer.unk_id,
        "bos_token": trainer.bos_id,
        "eos_token": trainer.eos_id,
        "pad_token": trainer.pad_id,
    }
    for role, token_id in role_ids.items():
        if 0 <= token_id < len(model.pieces):  # It is -1 if the model has no such token.
            tokenizer.roles[role] = model.pieces[token_id].piece
    return tokenizer


def _parse(file: Blob) -> _ModelProto:
    from google.protobuf.message import DecodeError
    from sentencepiece import sentencepiece_model_pb2

    model = sentencepiece_model_pb2.ModelProto()  # type: ignore[attr-defined]
    try:
        model.ParseFromString(file.read())
    except DecodeError as error:
        raise ValueError(f"it is not a SentencePiece model: {error}") from None
    return model


def _stages(model: _ModelProto, prefix_only_first: bool) -> JsonObject:
    model_stage = _bpe_stage(model) if model.trainer_spec.model_type == _BPE else _unigram_stage(model)
    return {
        "normalizer": _normalizer(model, prefix_only_first),
        "pre_tokenizer": _pre_tokenizer(model, prefix_only_first),
        "model": model_stage | {"byte_fallback": model.trainer_spec.byte_fallback},
        "decoder": _decoder(model),
    }


def _normalizer(model: _ModelProto, prefix_only_first: bool) -> JsonObject:
    spec = model.normalizer_spec
    steps: list[JsonObject] = []
    if spec.precompiled_charsmap:
        character_map = base64.b64encode(spec.precompiled_charsmap).decode()
        steps.append({"type": "Precompiled", "precompiled_charsmap": character_map})
    if spec.remove_extra_whitespaces:
        steps.append(_replace({"Regex": rf"\A +|[ {_SPACE}]+\z"}, ""))
        steps.append(_replace({"Regex": " {2,}"}, " "))
    if spec.add_dummy_prefix and not prefix_only_first:
        steps.append({"type": "Prepend", "prepend": _SPACE})
    steps.append(_replace({"String": " "}, _SPACE))
    return {"type": "Sequence", "normalizers": steps}


def _pre_tokenizer(model: _ModelProto, prefix_only_first: bool) -> JsonObject | None:
    steps: list[JsonObject] = []
    if model.normalizer_spec.add_dummy_prefix and prefix_only_first:
        steps.append({"type": "Metaspace", "replacement": _SPACE, "prepend_scheme": "first", "split": False})
    # User-defined pieces are kept whole by splitting them off, longest first. As added tokens, they would each be
    # followed by a dummy prefix that SentencePiece does not add.
    patterns = [_escape(piece) for piece in sorted(_user_defined_pieces(model), key=len, reverse=True)]
    if model.trainer_spec.model_type == _UNIGRAM:
        patterns += _cuts_in_reserved_pieces(model)
    if patterns:
        steps.append(split_stage("|".join(patterns)))
    return {"type": "Sequence", "pretokenizers": steps} if steps else None


def _bpe_stage(model: _ModelProto) -> JsonObject:
    vocabulary = {piece.piece: index for index, piece in enumerate(model.pieces)}
    priorities = {piece.piece: -piece.score for piece in model.pieces if piece.type == _NORMAL}
    return bpe_model(
        vocabulary,
        merges_by_priority(priorities),
        unk_token=model.pieces[model.trainer_spec.unk_id].piece,
        fuse_unk=True,
        ignore_merges=bool(_user_defined_pieces(model)),  # No merge leads to those, so they must be looked up whole.
    )


def _unigram_stage(model: _ModelProto) -> JsonObject:
    # Control and byte pieces score 0, and must never win as the spelling of a text.
    reserved_score = _RESERVED_SCORE_FACTOR * min(piece.score for piece in model.pieces) - 1
    vocabulary = [
        [piece.piece, piece.score if piece.type in _TEXT_PIECE_TYPES else reserved_score] for piece in model.pieces
    ]
    return {"type": "Unigram", "vocab": vocabulary, "unk_id": model.trainer_spec.unk_id}


def _decoder(model: _ModelProto) -> JsonObject:
    steps = [_replace({"String": _SPACE}, " "), {"type": "ByteFallback"}, {"type": "Fuse"}]
    if model.normalizer_spec.add_dummy_prefix:
        steps.append({"type": "Strip", "content": " ", "start": 1, "stop": 0})
    return {"type": "Sequence", "decoders": steps}


def _user_defined_pieces(model: _ModelProto) -> list[str]:
    return [piece.piece for piece in model.pieces if piece.type == _USER_DEFINED]


def _cuts_in_reserved_pieces(model: _ModelProto) -> list[str]:
    """Patterns that keep a text such as "</s>" from being read as the reserved piece of that spelling.

    Even the lowest score beats an unknown character. So such a text is cut at its first unknown character, if any.
    """
    normal_pieces = {piece.piece for piece in model.pieces if piece.type == _NORMAL}
    reserved_pieces = [piece.piece for piece in model.pieces if piece.type not in _TEXT_PIECE_TYPES]
    patterns = []
    for spelling in reserved_pieces:
        unknown_characters = [character for character in spelling if character not in normal_pieces]
        if unknown_characters:
            before, unknown, after = spelling.partition(unknown_characters[0])
            patterns.append(f"(?<={_escape(before)}){_escape(unknown)}(?={_escape(after)})")
    return patterns


def _replace(pattern: JsonObject, content: str) -> JsonObject:
    return {"type": "Replace", "pattern": pattern, "content": content}


def _escape(text: str) -> str:
    """Make a text match itself in a regular expression of the `tokenizers` library."""
    return re.sub(r"[\\^$.|?*+()\[\]{}]", r"\\\g<0>", text)
