"""The inputs and outputs of every generative model, and the documents that describe them."""

from importlib.metadata import version
from typing import Any

MAX_BATCH_SIZE = 256
# Those of NeMo 2.4's exporter, then the others that its clients send, then those of Export-Deploy's.
INPUTS = {
    "prompts": "BYTES",
    "max_output_len": "INT64",
    "top_k": "INT64",
    "top_p": "FP32",
    "temperature": "FP32",
    "lora_uids": "BYTES",
    "output_generation_logits": "BOOL",
    "output_context_logits": "BOOL",
    "min_output_len": "INT64",
    "random_seed": "INT64",
    "no_repeat_ngram_size": "FP32",
    "repetition_penalty": "FP32",
    **dict.fromkeys(("stop_words_list", "bad_words_list", "end_strings", "task_id"), "BYTES"),
    **dict.fromkeys(("use_greedy", "add_BOS", "all_probs", "compute_logprob"), "BOOL"),
    **dict.fromkeys(("max_tokens", "min_tokens", "seed", "n_log_probs", "n_prompt_log_probs"), "INT64"),
}
OUTPUTS = dict.fromkeys(("outputs", "sentences", "log_probs", "prompt_log_probs"), "BYTES")
_PLATFORM = "vllm"
_VERSION = version("nemoserve")  # Once, since it reads files.


def server_metadata() -> dict[str, Any]:
    extensions = ["binary_tensor_data", "generate", "model_configuration", "parameters"]
    return {"name": "nemoserve", "version": _VERSION, "extensions": extensions}


def model_metadata(name: str, model_version: int) -> dict[str, Any]:
    def described(tensors: dict[str, str]) -> list[dict[str, Any]]:
        return [{"name": each, "datatype": datatype, "shape": [-1, -1]} for each, datatype in tensors.items()]

    facts = {"name": name, "versions": [str(model_version)], "platform": _PLATFORM}
    return facts | {"inputs": described(INPUTS), "outputs": described(OUTPUTS)}


def model_config(name: str, *, decoupled: bool) -> dict[str, Any]:
    def described(each: str, datatype: str) -> dict[str, Any]:
        return {"name": each, "data_type": f"TYPE_{datatype.replace('BYTES', 'STRING')}", "dims": [-1]}

    return {
        "name": name,
        "backend": _PLATFORM,
        "max_batch_size": MAX_BATCH_SIZE,
        "input": [described(*each) | {"optional": each[0] != "prompts"} for each in INPUTS.items()],
        "output": [described(*each) for each in OUTPUTS.items()],
        "model_transaction_policy": {"decoupled": decoupled},
    }
