"""Tell from its files whether a model generates text, or *pools*: gives an embedding or a score for its input."""

from nemoserve.conversion.manifest import manifest_in
from nemoserve.json_types import JsonObject
from nemoserve.storage.blobs import Tree

_SENTENCE_TRANSFORMERS_FILE = "modules.json"  # It marks an embedder, whatever the architecture is called.
# A bare `Model` is not among these, since `ChatGLMModel` and others generate.
_POOLING_SUFFIXES = (
    "Classification",
    "RewardModel",
    "ForRewardModeling",
    "EmbeddingModel",
    "BertModel",
    "RobertaModel",
)


def is_known_to_generate(files: Tree) -> bool:
    """For a Hugging Face model. One of an unusual architecture is known neither to generate nor to pool."""
    return _architecture(files).endswith("ForCausalLM") and _SENTENCE_TRANSFORMERS_FILE not in files


def is_known_to_pool(files: Tree) -> bool:
    if manifest := manifest_in(files):
        return manifest.get("task", "generate") != "generate"
    return _SENTENCE_TRANSFORMERS_FILE in files or _architecture(files).endswith(_POOLING_SUFFIXES)


def is_run_as_pooling(engine_options: JsonObject) -> bool:
    """Whether the options have vLLM pool with a model that could generate."""
    is_converted = engine_options.get("convert", "auto") not in ("auto", "none")
    return is_converted or engine_options.get("runner") == "pooling"


def _architecture(files: Tree) -> str:
    architectures = files["config.json"].json().get("architectures") or [""]
    return str(architectures[0])
