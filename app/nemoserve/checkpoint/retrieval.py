"""NeMo's embedding and reranking models: Llamas whose attention runs both ways, which only their class says."""

from dataclasses import dataclass
from typing import Literal

from nemoserve.checkpoint.training_config import TrainingConfig, flag, number, text
from nemoserve.errors import UnsupportedError

EMBEDDER_CLASS, RERANKER_CLASS = ".LlamaEmbeddingModel", ".ReRankerModel"
# What NeMo's datasets put around the texts in training.
PREFIXES = {"query": "query: ", "passage": "passage: "}
PAIR_TEMPLATE = "{{- 'question:' + messages[0]['content'] + ' \\n \\n passage:' + messages[1]['content'] -}}\n"


@dataclass(frozen=True)
class Retrieval:
    task: Literal["embed", "rerank"]
    pooling: str
    temperature: float  # A reranker's score is divided by it.
    add_eos: bool


def read_retrieval(settings: TrainingConfig) -> Retrieval | None:
    if not settings.model_class.endswith((EMBEDDER_CLASS, RERANKER_CLASS)):
        return None
    add_eos = settings.get(flag, "add_eos", default=False)
    if settings.model_class.endswith(EMBEDDER_CLASS):
        return Retrieval("embed", "avg", 1.0, add_eos)
    if (pooling := settings.get(text, "pool_type", default="avg")) not in ("avg", "cls", "last"):
        raise UnsupportedError(
            f"The reranker was trained with pool_type={pooling!r}, and vLLM pools only by avg, cls or last. "
            "If the record is wrong, correct it with `--set pool_type=VALUE` or `overrides`."
        )
    return Retrieval("rerank", pooling, settings.get(number, "temperature", default=1.0), add_eos)
