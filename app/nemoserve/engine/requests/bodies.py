"""What a replica needs to know of a request's body, or to add to it."""

from collections.abc import Sequence
from typing import Any

from nemoserve.errors import RefusedError
from nemoserve.protocol.sampling import ADD_BOS, FIT_CONTEXT

# With only these, the next token depends on the text so far and not on where the prompt ended.
_RESUMABLE_KEYS = frozenset(
    """model messages prompt stream stream_options user metadata store priority request_id cache_salt
    max_tokens max_completion_tokens min_tokens temperature top_p top_k min_p repetition_penalty logit_bias
    allowed_token_ids stop stop_token_ids ignore_eos include_stop_str_in_output skip_special_tokens
    spaces_between_special_tokens add_special_tokens add_generation_prompt continue_final_message
    chat_template_kwargs truncate_prompt_tokens parallel_tool_calls""".split()
)
_HARMLESS_VALUES: dict[str, tuple[Any, ...]] = {
    "n": (1,),
    "best_of": (1,),
    "presence_penalty": (0,),
    "frequency_penalty": (0,),
    "tool_choice": ("none",),
    "response_format": ({"type": "text"},),
    "vllm_xargs": ({FIT_CONTEXT: 1}, {FIT_CONTEXT: 1, ADD_BOS: 1}),
}
_MAX_LENGTH_PENALTY = 40  # It is an exponent of the length, and must not overflow for ten million tokens.


def refuse_what_vllm_trips_over(body: dict[str, Any]) -> None:
    """vLLM uses these fields before it has checked them, and would answer 500."""
    if not isinstance(body.get("structured_outputs"), dict | None):
        message = '`structured_outputs` must be an object, such as {"choice": ["yes", "no"]}.'
        raise RefusedError(message, 400, "invalid_input")
    if body.get("use_beam_search") and not _is_moderate(body.get("length_penalty", 1)):
        message = f"`length_penalty` must be a number from -{_MAX_LENGTH_PENALTY} to {_MAX_LENGTH_PENALTY}."
        raise RefusedError(message, 400, "invalid_input")


def _is_moderate(length_penalty: Any) -> bool:
    try:
        return abs(float(length_penalty)) <= _MAX_LENGTH_PENALTY  # vLLM takes "2" for 2.
    except (TypeError, ValueError):
        return False


def why_not_resumable(body: dict[str, Any]) -> str | None:
    """Keys that are not known to be safe count as unsafe, so a new feature of vLLM's cannot resume wrongly."""
    for key, value in body.items():
        unset = value is None or value is False or value in ([], {}, *_HARMLESS_VALUES.get(key, ()))
        if not (unset or key in _RESUMABLE_KEYS or (key == "seed" and body.get("temperature") == 0)):
            return f"it uses `{key[:40]}`"
    return None


def brings_template(body: dict[str, Any]) -> bool:
    options = body.get("chat_template_kwargs")
    return body.get("chat_template") is not None or (
        isinstance(options, dict) and options.get("chat_template") is not None
    )


def with_stops(body: dict[str, Any], stops: Sequence[str]) -> dict[str, Any]:
    """Add the strings that end the model's turn. They stand in for EOS, so `ignore_eos` turns them off too."""
    given = body.get("stop") or []
    if body.get("ignore_eos") or not isinstance(given, str | list):
        return body
    given = [given] if isinstance(given, str) else given
    return body | {"stop": [*given, *(stop for stop in stops if stop not in given)]}
