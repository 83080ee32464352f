"""Llama 2 to 3.2, and the embedding and reranking models that NeMo builds on them."""

from nemoserve.checkpoint.model_code import nvidia_classes
from nemoserve.checkpoint.retrieval import Retrieval
from nemoserve.families.family import Family
from nemoserve.families.rules import Rule
from nemoserve.families.settings.architecture import Architecture
from nemoserve.families.shared_rules import llama_decoder, mlp
from nemoserve.families.traits import EITHER, LLAMA_LIKE, NEVER
from nemoserve.json_types import JsonObject


def _tensor_table(model: Architecture) -> list[Rule]:
    return llama_decoder(model) + mlp(model)


def _config(model: Architecture) -> JsonObject:
    config: JsonObject = {
        "rms_norm_eps": model.norm.epsilon,
        "attention_bias": model.linear_bias,
        "mlp_bias": model.linear_bias,
    }
    if model.retrieval:
        config |= _retrieval_config(model.retrieval)
    return config


def _retrieval_config(retrieval: Retrieval) -> JsonObject:
    """The model type stays `llama`, since NVIDIA's own `llama_bidirec` needs remote code."""
    config = {"is_causal": False, "pooling": retrieval.pooling, "tie_word_embeddings": True}
    if retrieval.task == "embed":
        return {**config, "architectures": ["LlamaBidirectionalModel"]}
    return {
        **config,
        "architectures": ["LlamaBidirectionalForSequenceClassification"],
        # The head gives one raw score, with no sigmoid.
        "id2label": {"0": "score"},
        "problem_type": "regression",
    }


FAMILY = Family(
    name="llama",
    hf_class="LlamaForCausalLM",
    allowed_traits={
        **LLAMA_LIKE,
        "a reward head": EITHER,
        "add_bias_linear": EITHER,
        "bidirectional attention": EITHER,
        "heads that do not divide hidden_size": NEVER,
    },
    presets=nvidia_classes("(Code|MLPerfLoRA)?Llama(2|3|31|32)?|LlamaNemotron|Llama31Nemotron(Nano8B|70B)|Baichuan2"),
    tensor_table=_tensor_table,
    own_config=_config,
    adds_bos=True,
)
