"""The refusals of a kind of model, or of a value of a setting, that no family can express."""

import re
import reprlib

from nemoserve.checkpoint.retrieval import is_retrieval_class
from nemoserve.checkpoint.training_config import TrainingConfig
from nemoserve.errors import UnsupportedError

_SPEECH_CLASS = re.compile(r"\.(asr|tts|audio|speechlm\d?)\.")
_EMBEDDER_OR_RERANKER_CLASS = re.compile(r"Embedding|Re[Rr]anker")


def refuse_other_models(config: TrainingConfig) -> None:
    """Refuse a speech model, for instance, by saying what it is, before its settings are found wanting one by one."""
    model_class = config.model_class
    if _SPEECH_CLASS.search(model_class) or config.peek("preprocessor").value:
        raise UnsupportedError(
            f"This is a speech model ({model_class or 'it has an audio preprocessor'}). "
            "nemoserve serves language models only; run it with NeMo or Riva."
        )
    if _EMBEDDER_OR_RERANKER_CLASS.search(model_class) and not is_retrieval_class(model_class):
        raise UnsupportedError(
            f"This embedding or reranking model ({model_class}) is not supported. Of those, NeMo 2's "
            "LlamaEmbeddingModel and ReRankerModel are. Serve it with NeMo."
        )
    config.stack.refuse_other_models(config)


def inexpressible(key: str, value: object) -> UnsupportedError:
    """Make the error for a setting that would be lost in conversion."""
    return UnsupportedError(
        f"The model was trained with {key}={reprlib.repr(value)}, which no supported family can express, so its "
        f"answers would change. If the record is wrong, correct it with `--set {key}=VALUE` or `overrides`."
    )
