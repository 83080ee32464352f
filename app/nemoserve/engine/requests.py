"""What a replica needs to know of a request's body, or to add to it."""

from collections.abc import Sequence
from typing import Any

from nemoserve.sampling import ADD_BOS, FIT_CONTEXT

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
