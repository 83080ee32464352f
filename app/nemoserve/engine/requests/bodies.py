"""Checks and changes the JSON body of an OpenAI request, before vLLM gets it."""

from collections.abc import Sequence

from nemoserve.errors import RefusedError
from nemoserve.json_types import JsonObject
from nemoserve.protocol.sampling import ADD_BOS, FIT_CONTEXT

# Another replica resumes a stream by taking the tokens so far as its prompt. With only these keys that is exact: the
# next token depends on the text so far, and not on where the prompt ended.
_RESUMABLE_KEYS = frozenset(
    """model messages prompt stream stream_options user metadata store priority request_id cache_salt
    max_tokens max_completion_tokens min_tokens temperature top_p top_k min_p repetition_penalty logit_bias
    allowed_token_ids stop stop_token_ids ignore_eos include_stop_str_in_output skip_special_tokens
    spaces_between_special_tokens add_special_tokens add_generation_prompt continue_final_message
    chat_template_kwargs truncate_prompt_tokens parallel_tool_calls""".split()
)
# Other keys prevent resuming, unless they have one of these values.
_RESUMABLE_VALUES: dict[str, tuple[object, ...]] = {
    "n": (1,),
    "best_of": (1,),
    "presence_penalty": (0,),
    "frequency_penalty": (0,),
    "tool_choice": ("none",),
    "response_format": ({"type": "text"},),
    "vllm_xargs": ({FIT_CONTEXT: 1}, {FIT_CONTEXT: 1, ADD_BOS: 1}),
}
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
        if key in _RESUMABLE_KEYS or _is_unset(value) or value in _RESUMABLE_VALUES.get(key, ()):
            continue
        if key == "seed" and body.get("temperature") == 0:  # Greedy decoding does not use the seed.
            continue
        return f"it uses `{key[:_MAX_QUOTED_KEY_LENGTH]}`"
    return None


def _is_unset(value: object) -> bool:
    return value is None or value is False or value in ([], {})


def brings_template(body: JsonObject) -> bool:
    """Whether the client sent a chat template of its own, in either of the two places where vLLM takes one."""
    if body.get("chat_template") is not None:
        return True
    template_options = body.get("chat_template_kwargs")
    return isinstance(template_options, dict) and template_options.get("chat_template") is not None


def with_stops(body: JsonObject, stops: Sequence[str]) -> JsonObject:
    """Adds the strings that end the model's turn. They stand in for EOS, so `ignore_eos` turns them off too."""
    client_stops = body.get("stop") or []
    if isinstance(client_stops, str):
        client_stops = [client_stops]
    if body.get("ignore_eos") or not isinstance(client_stops, list):
        return body
    missing_stops = [stop for stop in stops if stop not in client_stops]
    return body | {"stop": client_stops + missing_stops}
