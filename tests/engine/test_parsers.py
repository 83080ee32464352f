"""Parsers are chosen from the lines by which a template writes tool calls and opens the reasoning."""

import json

import pytest

from nemoserve.engine.parsers import parser_options
from nemoserve.storage.blobs import memory_blob

JSON_CALLS = (
    """{% for call in message.tool_calls %}<tool_call>\n{"name": "{{ call.name }}", "arguments": </tool_call>"""
)
XML_CALLS = "<tool_call>\n<function={{ call.name }}>\n<parameter={{ name }}>"
MAY_THINK = "{% if enable_thinking is false %}<think>\n\n</think>{% endif %}"


def options_for(model_type, template, engine=None):
    texts = {"config.json": json.dumps({"model_type": model_type}), "chat_template.jinja": template}
    return parser_options({name: memory_blob(name, text.encode()) for name, text in texts.items()}, engine or {})


@pytest.mark.parametrize(
    ("model_type", "template", "tools", "reasoning"),
    [
        ("qwen2", JSON_CALLS, "hermes", None),
        ("qwen3", JSON_CALLS + MAY_THINK, "hermes", "qwen3"),
        ("qwen3", JSON_CALLS + "{{ content.split('<think>') }}", "hermes", None),
        ("qwen3_5_text", XML_CALLS + MAY_THINK, "qwen3_coder", "qwen3"),
        ("llama", """ipython {% if message.tool_calls %}{"name": "x", "parameters": """, "llama3_json", None),
        ("mistral", "[AVAILABLE_TOOLS][TOOL_CALLS]", "mistral", None),
        ("gemma2", "[AVAILABLE_TOOLS][TOOL_CALLS]" + MAY_THINK, None, None),
        ("llama", "<extra_id_1>User", None, None),
    ],
)
def test_a_parser_is_chosen_only_where_there_is_no_doubt(model_type, template, tools, reasoning):
    options = options_for(model_type, template)
    assert (options.get("tool_call_parser"), options.get("reasoning_parser")) == (tools, reasoning)


@pytest.mark.parametrize("engine", [{"chat_template": "/other.jinja"}, {"tool_call_parser": "pythonic"}])
def test_the_users_own_choice_is_left_alone(engine):
    assert options_for("qwen2", JSON_CALLS, engine) == {}
