"""SentencePiece models, restated as a `tokenizers` pipeline that gives the same ids."""

import base64
import re
from typing import Any

from nemoserve.checkpoint.tokenizers.pipeline import Json, Tokenizer, bpe_model, merges_by_priority, split_stage
from nemoserve.errors import UnsupportedError
from nemoserve.storage.blobs import Blob

_SPACE = "▁"
_NORMAL, _UNKNOWN, _CONTROL, _USER_DEFINED = 1, 2, 3, 4
_UNIGRAM, _BPE = 1, 2


def read_sentencepiece(file: Blob, *, prefix_only_first: bool = False) -> Tokenizer:
    """`prefix_only_first` is transformers' `legacy: false`: text after a special token gets no dummy prefix."""
    from google.protobuf.message import DecodeError
    from sentencepiece import sentencepiece_model_pb2

    model = sentencepiece_model_pb2.ModelProto()  # type: ignore[attr-defined]
    try:
        model.ParseFromString(file.read())
    except DecodeError as error:
        raise ValueError(f"it is not a SentencePiece model: {error}") from None
    ids = {piece.piece: index for index, piece in enumerate(model.pieces) if isinstance(piece.piece, str)}
    if not ids or len(ids) != len(model.pieces):
        raise ValueError("its pieces are missing, repeated or not text")
    trained = model.trainer_spec
    if trained.model_type not in (_UNIGRAM, _BPE) or trained.treat_whitespace_as_suffix:
        raise UnsupportedError(
            f"{file.name} is a word, character or space-as-suffix SentencePiece model, which is not supported. "
            "Give an equivalent tokenizer.json by `--tokenizer`."
        )
    tokenizer = Tokenizer("SentencePiece", ids, lambda: _stages(model, prefix_only_first), parses_special_tokens=False)
    for piece in model.pieces:
        if piece.type in (_UNKNOWN, _CONTROL):
            tokenizer.add_token(piece.piece)
    for role in ("unk", "bos", "eos", "pad"):
        if 0 <= (index := getattr(trained, f"{role}_id")) < len(model.pieces):
            tokenizer.roles[f"{role}_token"] = model.pieces[index].piece
    return tokenizer


def _stages(model: Any, prefix_only_first: bool) -> Json:
    spec, trained = model.normalizer_spec, model.trainer_spec
    normalizers: list[Json] = []
    splitters: list[Json] = []
    if spec.precompiled_charsmap:
        normalizers.append(
            {"type": "Precompiled", "precompiled_charsmap": base64.b64encode(spec.precompiled_charsmap).decode()}
        )
    if spec.remove_extra_whitespaces:
        normalizers += [_replace({"Regex": rf"\A +|[ {_SPACE}]+\z"}, ""), _replace({"Regex": " {2,}"}, " ")]
    if spec.add_dummy_prefix and prefix_only_first:
        splitters.append({"type": "Metaspace", "replacement": _SPACE, "prepend_scheme": "first", "split": False})
    elif spec.add_dummy_prefix:
        normalizers.append({"type": "Prepend", "prepend": _SPACE})
    normalizers.append(_replace({"String": " "}, _SPACE))

    # As added tokens, user-defined pieces would each be followed by a dummy prefix that SentencePiece does not add.
    whole = sorted((piece.piece for piece in model.pieces if piece.type == _USER_DEFINED), key=len, reverse=True)
    if isolated := [
        *map(_escaped, whole),
        *(_cuts_in_reserved_pieces(model) if trained.model_type == _UNIGRAM else ()),
    ]:
        splitters.append(split_stage("|".join(isolated)))

    if trained.model_type == _BPE:
        pieces = bpe_model(
            {piece.piece: index for index, piece in enumerate(model.pieces)},
            merges_by_priority({piece.piece: -piece.score for piece in model.pieces if piece.type == _NORMAL}),
            unk_token=model.pieces[trained.unk_id].piece,
            fuse_unk=True,
            ignore_merges=bool(whole),
        )
    else:
        # Control and byte pieces score 0, and must never win as the spelling of a text.
        never = 1000 * min(piece.score for piece in model.pieces) - 1
        scored = [[p.piece, p.score if p.type in (_NORMAL, _USER_DEFINED) else never] for p in model.pieces]
        pieces = {"type": "Unigram", "vocab": scored, "unk_id": trained.unk_id}

    decoders = [_replace({"String": _SPACE}, " "), {"type": "ByteFallback"}, {"type": "Fuse"}]
    if spec.add_dummy_prefix:
        decoders.append({"type": "Strip", "content": " ", "start": 1, "stop": 0})
    return {
        "normalizer": {"type": "Sequence", "normalizers": normalizers},
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": splitters} if splitters else None,
        "model": pieces | {"byte_fallback": trained.byte_fallback},
        "decoder": {"type": "Sequence", "decoders": decoders},
    }


def _replace(pattern: Json, content: str) -> Json:
    return {"type": "Replace", "pattern": pattern, "content": content}


def _cuts_in_reserved_pieces(model: Any) -> list[str]:
    """Even the lowest score beats an unknown character, so a text such as "</s>" is cut where it has one."""
    known = {piece.piece for piece in model.pieces if piece.type == _NORMAL}
    cuts = []
    for spelling in (piece.piece for piece in model.pieces if piece.type not in (_NORMAL, _USER_DEFINED)):
        if unknown := next((character for character in spelling if character not in known), None):
            before, _, after = map(_escaped, spelling.partition(unknown))
            cuts.append(f"(?<={before}){_escaped(unknown)}(?={after})")
    return cuts


def _escaped(text: str) -> str:
    return re.sub(r"[\\^$.|?*+()\[\]{}]", r"\\\g<0>", text)
