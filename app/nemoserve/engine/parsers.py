"""Choose vLLM's parsers for tool calls and reasoning, where a model's family and chat template leave no doubt."""

from typing import NamedTuple

from nemoserve.conversion.hf_files import TEMPLATE_FILE
from nemoserve.json_types import JsonObject
from nemoserve.storage.blobs import Tree

_QWEN = (
    "qwen2",
    "qwen2_moe",
    "qwen2_5_vl",
    "qwen3",
    "qwen3_moe",
    "qwen3_next",
    "qwen3_5",
    "qwen3_5_text",
    "qwen3_5_moe",
)
_DEEPSEEK = ("deepseek_v2", "deepseek_v3")


class _Rule(NamedTuple):
    parser: str
    model_types: tuple[str, ...] | None  # None if the template alone decides.
    marks: tuple[str, ...]  # What the template must all have.


# The first rule that fits is taken. A template shows how calls are written, since it writes the earlier ones.
_TOOL_RULES = (
    _Rule("qwen3_coder", None, ("<tool_call>", "<function=", "<parameter=")),
    _Rule("glm45", ("glm4_moe",), ("<tool_call>", "<arg_key>")),
    _Rule("hermes", None, ("<tool_call>", "</tool_call>", "tool_calls", "arguments", '{"name"')),
    _Rule("hermes", None, ("<tool_call>", "</tool_call>", "tool_calls", "arguments", '{\\"name\\"')),
    _Rule("mistral", ("mistral", "mixtral"), ("[TOOL_CALLS]", "[AVAILABLE_TOOLS]")),
    _Rule("llama3_json", ("llama",), ("ipython", "tool_calls", '"parameters": ')),
    _Rule("deepseek_v3", _DEEPSEEK, ("<｜tool▁calls▁begin｜>", "```json")),
    _Rule("deepseek_v31", _DEEPSEEK, ("<｜tool▁calls▁begin｜>", "<｜tool▁sep｜>")),
    _Rule("openai", ("gpt_oss",), ("<|channel|>",)),
)
# Templates of models that never reason may mention `<think>` too, to strip it from earlier turns.
_REASONING_RULES = (
    _Rule("qwen3", _QWEN, ("<think>", "enable_thinking")),
    _Rule("qwen3", _QWEN, ("<|im_start|>assistant\\n<think>\\n' }}",)),
    _Rule("glm45", ("glm4_moe",), ("<think>", "enable_thinking")),
    _Rule("nemotron_v3", ("nemotron_h",), ("<think>", "enable_thinking", "<function=")),
    _Rule("deepseek_r1", None, ("<｜Assistant｜><think>\\n",)),
)


def parser_options(files: Tree, engine_options: JsonObject) -> JsonObject:
    """vLLM's options for the parsers that the user has not chosen."""
    if "chat_template" in engine_options or "config.json" not in files:
        return {}
    model_type = files["config.json"].json().get("model_type")
    template = _chat_template(files)
    options: JsonObject = {}
    if "tool_call_parser" not in engine_options and (parser := _first_that_fits(_TOOL_RULES, model_type, template)):
        options |= {"enable_auto_tool_choice": True, "tool_call_parser": parser}
    if parser := _first_that_fits(_REASONING_RULES, model_type, template):
        options["reasoning_parser"] = parser
    return options


def _first_that_fits(rules: tuple[_Rule, ...], model_type: object, template: str) -> str | None:
    for rule in rules:
        is_for_family = rule.model_types is None or model_type in rule.model_types
        if is_for_family and all(mark in template for mark in rule.marks):
            return rule.parser
    return None


def _chat_template(files: Tree) -> str:
    """A tokenizer with several named templates counts as having none."""
    if TEMPLATE_FILE in files:
        return files[TEMPLATE_FILE].text()
    template = files["tokenizer_config.json"].json().get("chat_template") if "tokenizer_config.json" in files else None
    return template if isinstance(template, str) else ""
