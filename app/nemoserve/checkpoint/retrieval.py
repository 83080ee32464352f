"""NeMo's embedding and reranking models: Llamas whose attention runs both ways, which only their class says."""

import re
from dataclasses import dataclass
from typing import Literal

from nemoserve.checkpoint.setting_types import flag, number, text
from nemoserve.checkpoint.training_config import TrainingConfig
from nemoserve.errors import UnsupportedError

EMBEDDER_CLASS = ".LlamaEmbeddingModel"
RERANKER_CLASS = ".ReRankerModel"
_RETRIEVAL_CODE = re.compile(r"nemo\.collections\.llm\.gpt\.model\.(llama_embedding|reranker)\.\w+")
# What NeMo's datasets put around the texts in training: an embedder's prefixes, and a reranker's template.
PREFIXES = {"query": "query: ", "passage": "passage: "}
PAIR_TEMPLATE = "{{- 'question:' + messages[0]['content'] + ' \\n \\n passage:' + messages[1]['content'] -}}\n"


@dataclass(frozen=True)
class Retrieval:
    """How a model turns the hidden states of a text into an embedding or a score."""

    task: Literal["embed", "rerank"]
    pooling: str
    temperature: float  # A reranker's score is divided by it.
    add_eos: bool


def is_retrieval_class(model_class: str) -> bool:
    """Say whether a model class is one of the two retrieval models that can be converted."""
    return model_class.endswith((EMBEDDER_CLASS, RERANKER_CLASS))


def is_retrieval_code(name: str, model_class: str) -> bool:
    """Say whether a class or a layer spec is NeMo's own for the retrieval model that `model_class` is."""
    return is_retrieval_class(model_class) and _RETRIEVAL_CODE.fullmatch(name) is not None


def read_retrieval(config: TrainingConfig) -> Retrieval | None:
    """Read the settings of an embedder or a reranker. Return None for a model that generates text."""
    if not is_retrieval_class(config.model_class):
        return None
    config.pass_over("share_embeddings_and_output_weights", because="a retrieval model has no output layer")
    add_eos = config.get(flag, "add_eos", default=False)
    if config.model_class.endswith(EMBEDDER_CLASS):
        config.pass_over("temperature", because="it scales only the loss")
        return Retrieval("embed", pooling="avg", temperature=1.0, add_eos=add_eos)
    pooling = config.get(text, "pool_type", default="avg")
    if pooling not in ("avg", "cls", "last"):
        raise UnsupportedError(
            f"The reranker was trained with pool_type={pooling!r}, and vLLM pools only by avg, cls or last. "
            "If the record is wrong, correct it with `--set pool_type=VALUE` or `overrides`."
        )
    temperature = config.get(number, "temperature", default=1.0)
    return Retrieval("rerank", pooling, temperature, add_eos)
