"""From a request's tensors to its rows. Whatever would change an answer is honoured or refused."""

import reprlib
from collections.abc import Collection, Sequence
from typing import Any

from nemoserve.errors import ArgumentError, did_you_mean
from nemoserve.protocol.sampling import Row, Sampling
from nemoserve.protocol.triton.schema import INPUTS, MAX_BATCH_SIZE, OUTPUTS
from nemoserve.protocol.triton.tensors import InferRequest, TritonTensor, malformed

BASE_UID = "-1"
_WORD_LISTS = ("stop_words_list", "end_strings", "bad_words_list")
_NO_LOGITS = "Logits are not sent over Triton. Ask for n_log_probs, or call vLLMExporter.forward"
_REFUSED = {
    "task_id": "Prompt tuning is not supported. Use a LoRA adapter",
    **dict.fromkeys(("output_context_logits", "output_generation_logits", "all_probs"), _NO_LOGITS),
}
_HARMLESS_PARAMETERS = ("binary_data_output", "triton_enable_empty_final_response", "priority", "timeout", "stream")
_NEWER_NAMES = {"max_tokens", "min_tokens", "seed", "n_log_probs", "n_prompt_log_probs"}
_SHARED_NAMES = {"prompts", "top_k", "top_p", "temperature"}
_NEWER_DEFAULTS = {"max_tokens": 16, "top_p": 0.1}


def read_rows(request: InferRequest, lora_uids: Sequence[str], adapters: Collection[str]) -> list[Row]:
    """`lora_uids` are the adapters that have a position, and `adapters` all that may be named."""
    inputs = _inputs(request)
    # NemoQueryvLLM may send prompts alone, but it asks for `sentences`. NemoQueryLLM always sends an older name.
    newer = inputs.keys() <= _SHARED_NAMES | _NEWER_NAMES and "sentences" in request.outputs
    from_query_llm = "output_context_logits" in inputs
    prompts = inputs.pop("prompts")
    count = len(prompts.values)
    if not 1 <= count <= MAX_BATCH_SIZE or prompts.shape not in ((count, 1), (count,), ()):
        raise malformed("prompts", f"must have the shape [N, 1], with N from 1 to {MAX_BATCH_SIZE}")
    uids = _uids(inputs.pop("lora_uids"), count) if "lora_uids" in inputs else [BASE_UID] * count
    columns = {
        name: _word_lists(tensor, count, from_query_llm) if name in _WORD_LISTS else _column(tensor, count)
        for name, tensor in inputs.items()
    }
    return [
        Row(
            prompt,
            _sampling({name: column[index] for name, column in columns.items()}, newer),
            adapter_of(uids[index], lora_uids, adapters),
        )
        for index, prompt in enumerate(_values(prompts))
    ]


def adapter_of(uid: str, lora_uids: Sequence[str], adapters: Collection[str]) -> str | None:
    positions = {BASE_UID: None} | {str(position): name for position, name in enumerate(lora_uids)}
    if uid in positions or uid in adapters:
        return positions.get(uid, uid)
    numbered = f"0 to {len(lora_uids) - 1} are the numbered adapters" if lora_uids else "no adapter has a number"
    hint = did_you_mean(uid[:200], list(adapters)[:200])
    raise ArgumentError(f"lora_uids: {reprlib.repr(uid)} names no adapter. -1 is the base model, and {numbered}.{hint}")


def tensor_of(name: str, value: Any) -> TritonTensor:
    """Of a JSON value or a flat list of them, as `generate` and a request's parameters give an input."""
    values = [each.encode() if isinstance(each, str) else each for each in (value if type(value) is list else [value])]
    if name == "lora_uids":
        values = [b"%d" % each if type(each) is int else each for each in values]
    shape = (1, len(values)) if name in (*_WORD_LISTS, "lora_uids") else (len(values), 1)
    return TritonTensor(name, INPUTS[name], shape, values)


def _inputs(request: InferRequest) -> dict[str, TritonTensor]:
    for name, parameters in request.outputs.items():
        _require_known("output", name, OUTPUTS)
        if unknown := [key for key, value in parameters.items() if value and key != "binary_data"]:
            raise ArgumentError(f"The parameter {reprlib.repr(unknown[0])} of {name} is not supported. Leave it out.")
    inputs: dict[str, TritonTensor] = {}
    parameters = {key: value for key, value in request.parameters.items() if key not in _HARMLESS_PARAMETERS}
    for name in [*(tensor.name for tensor in request.inputs), *parameters]:
        _require_known("input", name, INPUTS)
    for tensor in [*request.inputs, *(tensor_of(*each) for each in parameters.items() if each[1] is not None)]:
        if inputs.setdefault(tensor.name, tensor) is not tensor:
            raise malformed(tensor.name, "is given twice")
    if "prompts" not in inputs:
        raise malformed("prompts", "is missing")
    return inputs


def _require_known(kind: str, name: str, known: Collection[str]) -> None:
    if name not in known:
        hint = did_you_mean(name[:200], known) or f" The {kind}s are: {', '.join(known)}."
        raise ArgumentError(f"The model has no {kind} {reprlib.repr(name)}.{hint}")


def _values(tensor: TritonTensor) -> list[Any]:
    """Any type of number will do for any other, since NeMo's clients differ over them."""
    kinds = {"BYTES": (bytes,), "BOOL": (bool,)}.get(INPUTS[tensor.name], (int, float))
    if not all(type(value) in kinds for value in tensor.values):
        raise malformed(tensor.name, f"must be of the type {INPUTS[tensor.name]}")
    try:
        return [value.decode() if type(value) is bytes else value for value in tensor.values]
    except UnicodeDecodeError:
        raise malformed(tensor.name, "must be UTF-8 text") from None


def _column(tensor: TritonTensor, count: int) -> list[Any]:
    if len(values := _values(tensor)) not in (1, count):
        raise malformed(tensor.name, f"has {len(values)} values for {count} prompts. Give one, or one for each")
    return values * (count // len(values))


def _table(tensor: TritonTensor) -> list[list[Any]]:
    values = _values(tensor)
    if len(tensor.shape) > 2:
        raise malformed(tensor.name, "must have one or two axes")
    if len(tensor.shape) < 2 or not values:
        return [values]
    return [values[start : start + tensor.shape[1]] for start in range(0, len(values), tensor.shape[1])]


def _word_lists(tensor: TritonTensor, count: int, from_query_llm: bool) -> list[list[str]]:
    """`query_llm` sends its one list as a column, which may happen to be as long as the batch."""
    table = _table(tensor)
    if len(table) == 1 or (len(table[0]) == 1 and (from_query_llm or len(table) != count)):
        return [[word for row in table for word in row]] * count
    if len(table) != count:
        raise malformed(tensor.name, f"has {len(table)} rows for {count} prompts. Give one, or one for each")
    return table


def _uids(tensor: TritonTensor, count: int) -> list[str]:
    """NeMo's clients repeat the caller's whole list in every row."""
    table = _table(tensor)
    uids = table[0] if all(row == table[0] for row in table) else [uid for row in table for uid in row]
    if len(uids) not in (1, count) or len(table) not in (1, count):
        raise malformed("lora_uids", f"has {len(uids)} ids for {count} prompts. Give one for all, or one for each")
    return uids * (count // len(uids))


def _sampling(given: dict[str, Any], newer: bool) -> Sampling:
    for name, why in _REFUSED.items():
        if given.pop(name, None):
            raise ArgumentError(f"{name} cannot be honoured. {why}.")
    given["stop_words_list"] = [*given.get("stop_words_list", ()), *given.pop("end_strings", ())]
    if given.pop("use_greedy", False):
        given["top_k"] = 1
    if given.pop("compute_logprob", False):
        given.setdefault("n_log_probs", 0)
    return Sampling.of(given, **_NEWER_DEFAULTS if newer else {})
