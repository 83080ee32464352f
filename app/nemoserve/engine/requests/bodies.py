"""Checks and changes the JSON body of an OpenAI request, before vLLM gets it."""

from collections.abc import Sequence

from nemoserve.errors import RefusedError
from nemoserve.json_types import JsonObject
from nemoserve.protocol.calls import CHAT_PATH, MESSAGES_PATH
from nemoserve.protocol.sampling import ADD_BOS, FIT_CONTEXT

# Another replica resumes a stream by taking the tokens so far as its prompt. With only these keys that is exact: the
# next token depends on the text so far, and not on where the prompt ended.
_RESUMABLE_KEYS = frozenset(
    """model messages prompt stream stream_options user metadata store priority request_id cache_salt
    max_tokens max_completion_tokens min_tokens temperature top_p top_k min_p repetition_penalty logit_bias
    allowed_token_ids stop stop_token_ids ignore_eos include_stop_str_in_output skip_special_tokens
    spaces_between_special_tokens add_special_tokens add_generation_prompt continue_final_message
    chat_template_kwargs truncate_prompt_tokens parallel_tool_calls safety_identifier service_tier prompt_cache_key
    input instructions max_output_tokens truncation system stop_sequences""".split()
)
# With these it is exact too, once the parsers and the grammar have been taken through those tokens.
_PARSED_KEYS = frozenset(
    """tools tool_choice response_format structured_outputs text output_config reasoning reasoning_effort thinking
    include_reasoning max_tool_calls logprobs top_logprobs return_token_ids return_tokens_as_token_ids""".split()
)
# Other keys prevent resuming, unless they have one of these values.
_RESUMABLE_VALUES: dict[str, tuple[object, ...]] = {
    "n": (1,),
    "best_of": (1,),
    "presence_penalty": (0,),
    "frequency_penalty": (0,),
    "include": (["reasoning.encrypted_content"],),  # Agents ask for it, and vLLM ignores it.
    "vllm_xargs": ({FIT_CONTEXT: 1}, {FIT_CONTEXT: 1, ADD_BOS: 1}),
}
_PLAIN_VALUES: dict[str, object] = {"tool_choice": "none", "response_format": {"type": "text"}}
_KEYS_FOR_STORED_STATE = ("previous_response_id", "background", "conversation")
_TRANSFER_KEYS = ("kv_transfer_params", "ec_transfer_params")
_MAX_LENGTH_PENALTY = 40  # It is an exponent of the length, and must not overflow for ten million tokens.
_MAX_QUOTED_KEY_LENGTH = 40


def refuse_fields_vllm_does_not_check(body: JsonObject) -> None:
    """Answers 400 where vLLM would answer 500, because it uses these fields before it has checked them."""
    if not isinstance(body.get("structured_outputs"), dict | None):
        message = '`structured_outputs` must be an object, such as {"choice": ["yes", "no"]}.'
        raise RefusedError(message, 400, "invalid_input")
    if body.get("use_beam_search") and not _is_valid_length_penalty(body.get("length_penalty", 1)):
        message = f"`length_penalty` must be a number from -{_MAX_LENGTH_PENALTY} to {_MAX_LENGTH_PENALTY}."
        raise RefusedError(message, 400, "invalid_input")


def without_transfer_params(body: JsonObject) -> JsonObject:
    """They name an address for the engine to dial, and blocks for it to take as its own."""
    extra_args = body.get("vllm_xargs")
    if isinstance(extra_args, dict) and (kept_args := without_transfer_params(extra_args)) is not extra_args:
        body = body | {"vllm_xargs": kept_args}
    if body.keys().isdisjoint(_TRANSFER_KEYS):
        return body
    return {key: value for key, value in body.items() if key not in _TRANSFER_KEYS}


def refuse_stored_state(body: JsonObject) -> None:
    """The next request may reach another replica, so none keeps a response."""
    for key in _KEYS_FOR_STORED_STATE:
        if body.get(key):
            message = (
                f"nemoserve stores no responses, so `{key}` cannot be used. Send the whole conversation as `input`."
            )
            raise RefusedError(message, 400, "stored_state_unsupported")


def path_of_invocation(body: JsonObject, routes: Sequence[str]) -> str:
    """SageMaker has one route for everything. The model's task and the body's fields say which is meant."""
    if "documents" in body and "query" in body:
        return "/rerank"
    if body.keys() & {"text_1", "data_1", "queries"}:
        return "/score"
    for_text = CHAT_PATH if "messages" in body else "/v1/completions"
    return next((path for path in (for_text, "/v1/embeddings", "/classify") if path in routes), "/pooling")


def _is_valid_length_penalty(value: object) -> bool:
    if not isinstance(value, int | float | str):  # vLLM takes "2" for 2.
        return False
    try:
        return abs(float(value)) <= _MAX_LENGTH_PENALTY
    except ValueError:
        return False


def why_not_resumable(body: JsonObject) -> str | None:
    """Returns why another replica could not continue this request's stream exactly, or None if it could.

    A key that is not known to be safe counts as unsafe, so a new feature of vLLM's cannot resume wrongly.
    """
    for key, value in body.items():
        if key in _RESUMABLE_KEYS or key in _PARSED_KEYS or _is_unset(value) or value in _RESUMABLE_VALUES.get(key, ()):
            continue
        if key == "seed" and body.get("temperature") == 0:  # Greedy decoding does not use the seed.
            continue
        return f"it uses `{key[:_MAX_QUOTED_KEY_LENGTH]}`"
    return None


def asks_for_plain_text(path: str, body: JsonObject) -> bool:
    """Whether the answer's events have only text, and all the same id."""
    asked = _PARSED_KEYS.intersection(body)
    return path.endswith("/completions") and all(
        _is_unset(body[key]) or body[key] == _PLAIN_VALUES.get(key) for key in asked
    )


def _is_unset(value: object) -> bool:
    return value is None or value is False or value in ([], {})


def brings_template(body: JsonObject) -> bool:
    """Whether the client sent a chat template of its own, in either of the two places where vLLM takes one."""
    if body.get("chat_template") is not None:
        return True
    template_options = body.get("chat_template_kwargs")
    return isinstance(template_options, dict) and template_options.get("chat_template") is not None


def with_stops(path: str, body: JsonObject, stops: Sequence[str]) -> tuple[JsonObject, list[str]]:
    """Adds the strings that end the model's turn, and returns those too. Like EOS, they yield to `ignore_eos`."""
    key = "stop_sequences" if path == MESSAGES_PATH else "stop"
    client_stops = body.get(key) or []
    if isinstance(client_stops, str):
        client_stops = [client_stops]
    if body.get("ignore_eos") or not isinstance(client_stops, list):
        return body, []
    missing_stops = [stop for stop in stops if stop not in client_stops]
    return body | {key: client_stops + missing_stops}, missing_stops
