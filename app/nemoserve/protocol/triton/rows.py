"""Turn the tensors of a Triton request into rows: one prompt each, with its sampling options and its adapter.

Every input that would change an answer is either honoured or refused. None is ignored.
"""

import reprlib
from collections.abc import Collection, Sequence
from typing import cast

from nemoserve.errors import ArgumentError, did_you_mean
from nemoserve.json_types import JsonObject
from nemoserve.protocol.sampling import Row, Sampling
from nemoserve.protocol.triton.schema import INPUTS, MAX_BATCH_SIZE, OUTPUTS
from nemoserve.protocol.triton.tensors import InferRequest, TritonTensor, encode_strings, malformed

BASE_UID = "-1"  # In `lora_uids`, it stands for the base model.

_WORD_LIST_INPUTS = ("stop_words_list", "end_strings", "bad_words_list")
_NO_LOGITS = "Logits are not sent over Triton. Ask for n_log_probs, or call vLLMExporter.forward"
# These may be sent as false or empty, but not otherwise.
_REFUSED_INPUTS = {
    "task_id": "Prompt tuning is not supported. Use a LoRA adapter",
    "output_context_logits": _NO_LOGITS,
    "output_generation_logits": _NO_LOGITS,
    "all_probs": _NO_LOGITS,
}
# These parameters of a request concern its delivery. Any other is read as an input.
_TRANSPORT_PARAMETERS = ("binary_data_output", "triton_enable_empty_final_response", "priority", "timeout", "stream")

# All the inputs that NemoQueryvLLM, the client of NeMo's Export-Deploy, can send. Its server has other defaults.
_EXPORT_DEPLOY_INPUTS = {
    "prompts",
    "top_k",
    "top_p",
    "temperature",
    "max_tokens",
    "min_tokens",
    "seed",
    "n_log_probs",
    "n_prompt_log_probs",
}
_EXPORT_DEPLOY_DEFAULTS = {"max_tokens": 16, "top_p": 0.1}

# Comparing spellings is slow, and these sizes are a client's to choose.
_MAX_CHARACTERS_TO_COMPARE = 200
_MAX_NAMES_TO_COMPARE = 200


def read_rows(request: InferRequest, lora_uids: Sequence[str | None], adapters: Collection[str]) -> list[Row]:
    """Return a row for each prompt of the request.

    A client may call the adapters in `lora_uids` by their position, and all those in `adapters` by their name. A
    position that is None is not this client's to use.
    """
    inputs = _inputs_by_name(request)
    # NemoQueryvLLM may send prompts alone, but it asks for `sentences`. NemoQueryLLM always sends an older name.
    from_export_deploy = inputs.keys() <= _EXPORT_DEPLOY_INPUTS and "sentences" in request.outputs
    defaults = _EXPORT_DEPLOY_DEFAULTS if from_export_deploy else {}
    from_query_llm = "output_context_logits" in inputs  # NemoQueryLLM.query_llm sends this input by default.

    prompts = inputs.pop("prompts")
    row_count = len(prompts.values)
    if not 1 <= row_count <= MAX_BATCH_SIZE or prompts.shape not in ((row_count, 1), (row_count,), ()):
        raise malformed("prompts", f"must have the shape [N, 1], with N from 1 to {MAX_BATCH_SIZE}")
    uids = _uid_per_row(inputs.pop("lora_uids", None), row_count)

    columns: dict[str, Sequence[object]] = {}
    for name, tensor in inputs.items():
        if name in _WORD_LIST_INPUTS:
            columns[name] = _word_list_per_row(tensor, row_count, from_query_llm)
        else:
            columns[name] = _value_per_row(tensor, row_count)

    rows = []
    for index, prompt in enumerate(_texts(prompts)):
        options = {name: column[index] for name, column in columns.items()}
        rows.append(Row(prompt, _sampling(options, defaults), adapter_for_uid(uids[index], lora_uids, adapters)))
    return rows


def adapter_for_uid(uid: str, lora_uids: Sequence[str | None], adapters: Collection[str]) -> str | None:
    """Return the name of the adapter that a client means by a position or a name, or None for the base model."""
    if uid == BASE_UID:
        return None
    names_by_position = {str(position): name for position, name in enumerate(lora_uids) if name is not None}
    if uid in names_by_position:
        return names_by_position[uid]
    if uid in adapters:
        return uid
    positions = f"0 to {len(lora_uids) - 1}" if None not in lora_uids else ", ".join(names_by_position)
    numbered = f"{positions} are the numbered adapters" if names_by_position else "no adapter has a number"
    hint = did_you_mean(uid[:_MAX_CHARACTERS_TO_COMPARE], list(adapters)[:_MAX_NAMES_TO_COMPARE])
    raise ArgumentError(f"lora_uids: {reprlib.repr(uid)} names no adapter. -1 is the base model, and {numbered}.{hint}")


def _inputs_by_name(request: InferRequest) -> dict[str, TritonTensor]:
    """Check every name in the request, and return its inputs, with those that came as parameters."""
    for name, output_parameters in request.outputs.items():
        _require_known("output", name, OUTPUTS)
        for key, value in output_parameters.items():
            if value and key != "binary_data":
                raise ArgumentError(f"The parameter {reprlib.repr(key)} of {name} is not supported. Leave it out.")

    parameters = {name: value for name, value in request.parameters.items() if name not in _TRANSPORT_PARAMETERS}
    for tensor in request.inputs:
        _require_known("input", tensor.name, INPUTS)
    for name in parameters:
        _require_known("input", name, INPUTS)

    parameter_tensors = [_parameter_as_tensor(name, value) for name, value in parameters.items() if value is not None]
    inputs: dict[str, TritonTensor] = {}
    for tensor in request.inputs + parameter_tensors:
        if tensor.name in inputs:
            raise malformed(tensor.name, "is given twice")
        inputs[tensor.name] = tensor
    if "prompts" not in inputs:
        raise malformed("prompts", "is missing")
    return inputs


def _require_known(kind: str, name: str, known: Collection[str]) -> None:
    if name not in known:
        hint = did_you_mean(name[:_MAX_CHARACTERS_TO_COMPARE], known) or f" The {kind}s are: {', '.join(known)}."
        raise ArgumentError(f"The model has no {kind} {reprlib.repr(name)}.{hint}")


def _parameter_as_tensor(name: str, value: object) -> TritonTensor:
    """Make an input of a JSON value or a flat list of them, as `generate` and a request's parameters give one."""
    values = encode_strings(value if type(value) is list else [value])
    if name == "lora_uids":
        values = [b"%d" % uid if type(uid) is int else uid for uid in values]
    is_one_list = name == "lora_uids" or name in _WORD_LIST_INPUTS
    shape = (1, len(values)) if is_one_list else (len(values), 1)
    return TritonTensor(name, INPUTS[name], shape, values)


def _checked_values(tensor: TritonTensor) -> list[object]:
    """Check that the values are of the input's type, and return them with their strings decoded."""
    datatype = INPUTS[tensor.name]
    # Any type of number will do for any other, since NeMo's clients differ over them.
    allowed_types = {"BYTES": (bytes,), "BOOL": (bool,)}.get(datatype, (int, float))
    if not all(type(value) in allowed_types for value in tensor.values):
        raise malformed(tensor.name, f"must be of the type {datatype}")
    try:
        return [value.decode() if type(value) is bytes else value for value in tensor.values]
    except UnicodeDecodeError:
        raise malformed(tensor.name, "must be UTF-8 text") from None


def _texts(tensor: TritonTensor) -> list[str]:
    """Return the values of an input whose type is BYTES."""
    return cast("list[str]", _checked_values(tensor))


def _text_table(tensor: TritonTensor) -> list[list[str]]:
    """Return the values of an input whose type is BYTES, row by row. With fewer than two axes they are one row."""
    texts = _texts(tensor)
    if len(tensor.shape) > 2:
        raise malformed(tensor.name, "must have one or two axes")
    if len(tensor.shape) < 2 or not texts:
        return [texts]
    width = tensor.shape[1]
    return [texts[start : start + width] for start in range(0, len(texts), width)]


def _value_per_row(tensor: TritonTensor, row_count: int) -> list[object]:
    values = _checked_values(tensor)
    if len(values) == 1:
        return values * row_count
    if len(values) != row_count:
        raise malformed(tensor.name, f"has {len(values)} values for {row_count} prompts. Give one, or one for each")
    return values


def _word_list_per_row(tensor: TritonTensor, row_count: int, from_query_llm: bool) -> list[list[str]]:
    table = _text_table(tensor)
    is_column = len(table[0]) == 1
    # `query_llm` sends its one list as a column, which may happen to be as long as the batch.
    is_one_list_as_column = is_column and (from_query_llm or len(table) != row_count)
    if len(table) == 1 or is_one_list_as_column:
        words = [word for table_row in table for word in table_row]
        return [words] * row_count
    if len(table) != row_count:
        raise malformed(tensor.name, f"has {len(table)} rows for {row_count} prompts. Give one, or one for each")
    return table


def _uid_per_row(tensor: TritonTensor | None, row_count: int) -> list[str]:
    if tensor is None:
        return [BASE_UID] * row_count
    table = _text_table(tensor)
    # NeMo's clients repeat the caller's whole list in every row.
    is_repeated_list = all(table_row == table[0] for table_row in table)
    uids = table[0] if is_repeated_list else [uid for table_row in table for uid in table_row]
    if len(uids) not in (1, row_count) or len(table) not in (1, row_count):
        raise malformed("lora_uids", f"has {len(uids)} ids for {row_count} prompts. Give one for all, or one for each")
    return uids * row_count if len(uids) == 1 else uids


def _sampling(options: JsonObject, defaults: JsonObject) -> Sampling:
    """Make one row's `Sampling`, after restating in `options` those inputs that are no alias of one of its fields."""
    for name, reason in _REFUSED_INPUTS.items():
        if options.pop(name, None):
            raise ArgumentError(f"{name} cannot be honoured. {reason}.")
    options["stop_words_list"] = [*options.get("stop_words_list", ()), *options.pop("end_strings", ())]
    if options.pop("use_greedy", False):
        options["top_k"] = 1
    if options.pop("compute_logprob", False):
        options.setdefault("n_log_probs", 0)
    return Sampling.from_options(options, **defaults)
