"""The inputs and outputs that every generative model has over Triton, and the documents that describe them."""

from importlib.metadata import version

from nemoserve.json_types import JsonObject

MAX_BATCH_SIZE = 256

# Each input's datatype. Only `prompts` is required.
INPUTS = {
    # Those of NeMo 2.4's exporter.
    "prompts": "BYTES",
    "max_output_len": "INT64",
    "top_k": "INT64",
    "top_p": "FP32",
    "temperature": "FP32",
    "lora_uids": "BYTES",
    "output_generation_logits": "BOOL",
    "output_context_logits": "BOOL",
    # The others that NeMo 2.4's clients send.
    "min_output_len": "INT64",
    "random_seed": "INT64",
    "no_repeat_ngram_size": "FP32",
    "repetition_penalty": "FP32",
    "stop_words_list": "BYTES",
    "bad_words_list": "BYTES",
    "end_strings": "BYTES",
    "task_id": "BYTES",
    "use_greedy": "BOOL",
    "add_BOS": "BOOL",
    "all_probs": "BOOL",
    "compute_logprob": "BOOL",
    # Those of the exporter in NeMo's Export-Deploy.
    "max_tokens": "INT64",
    "min_tokens": "INT64",
    "seed": "INT64",
    "n_log_probs": "INT64",
    "n_prompt_log_probs": "INT64",
}
OUTPUTS = {"outputs": "BYTES", "sentences": "BYTES", "log_probs": "BYTES", "prompt_log_probs": "BYTES"}

_PLATFORM = "vllm"
_NEMOSERVE_VERSION = version("nemoserve")  # Looked up once, since that reads files.


def server_metadata() -> JsonObject:
    """Return the answer to `GET /v2`, and to gRPC's ServerMetadata."""
    extensions = ["binary_tensor_data", "generate", "model_configuration", "parameters"]
    return {"name": "nemoserve", "version": _NEMOSERVE_VERSION, "extensions": extensions}


def model_metadata(name: str, model_version: int) -> JsonObject:
    """Return the answer to `GET /v2/models/NAME`, and to gRPC's ModelMetadata."""
    return {
        "name": name,
        "versions": [str(model_version)],
        "platform": _PLATFORM,
        "inputs": _tensor_metadata(INPUTS),
        "outputs": _tensor_metadata(OUTPUTS),
    }


def _tensor_metadata(datatypes: dict[str, str]) -> list[JsonObject]:
    return [{"name": name, "datatype": datatype, "shape": [-1, -1]} for name, datatype in datatypes.items()]


def model_config(name: str, *, decoupled: bool) -> JsonObject:
    """Return the answer to `GET /v2/models/NAME/config`, and to gRPC's ModelConfig.

    A `decoupled` model is one that may send many replies to one request.
    """
    inputs = [
        _tensor_config(input_name, datatype) | {"optional": input_name != "prompts"}
        for input_name, datatype in INPUTS.items()
    ]
    return {
        "name": name,
        "backend": _PLATFORM,
        "max_batch_size": MAX_BATCH_SIZE,
        "input": inputs,
        "output": [_tensor_config(output_name, datatype) for output_name, datatype in OUTPUTS.items()],
        "model_transaction_policy": {"decoupled": decoupled},
    }


def _tensor_config(name: str, datatype: str) -> JsonObject:
    config_type = "TYPE_STRING" if datatype == "BYTES" else f"TYPE_{datatype}"
    return {"name": name, "data_type": config_type, "dims": [-1]}
