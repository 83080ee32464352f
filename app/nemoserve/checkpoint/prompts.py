"""The prompt formats that NeMo 1's fine-tuning records under `data`, restated as Jinja chat templates."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar

from nemoserve.checkpoint.setting_types import flag, text, texts
from nemoserve.checkpoint.training_config import TrainingConfig
from nemoserve.errors import UnsupportedError
from nemoserve.json_types import JsonObject

# A field of an instruction template, such as `{input}`.
_TEMPLATE_FIELD = re.compile(r"\{[^{}]+\}")
_DEFAULT_CHAT_MARKERS = {
    "system_turn_start": "<extra_id_0>",
    "turn_start": "<extra_id_1>",
    "end_of_name": "\n",
    "end_of_turn": "\n",
}

# The system turn is there even when it is empty.
_CHAT_TEMPLATE = """\
{%- set has_system = messages[0]['role'] in ('system', 'developer') -%}
{{- system_turn_start + 'System' + end_of_name + (messages[0]['content'] if has_system else '') + end_of_turn -}}
{%- for message in (messages[1:] if has_system else messages) -%}
  {%- if message['role'] not in ('user', 'assistant') -%}
    {{- raise_exception('This model was trained on one system message, then user and assistant turns only.') -}}
  {%- endif -%}
  {{- turn_start + message['role'].capitalize() + end_of_name + (message['content'] or '') + end_of_turn -}}
{%- endfor -%}
{%- if add_generation_prompt -%}{{- turn_start + 'Assistant' + end_of_name -}}{%- endif -%}
"""
_INSTRUCTION_TEMPLATE = """\
{%- if messages | length != 1 or messages[0]['role'] != 'user' -%}
  {{- raise_exception('This model was trained on single prompts. Send exactly one user message.') -}}
{%- endif -%}
{{- (bos_token if add_bos else '') + before + messages[0]['content'] + after -}}
"""


@dataclass(frozen=True)
class PromptFormat:
    """How prompts were written in fine-tuning. None leaves the choice to the tokenizer and the family."""

    chat_template: str | None = None
    add_bos: bool | None = None
    stops: tuple[str, ...] = ()  # The strings that end an answer.

    FORMAT_VERSION: ClassVar[int] = 1

    @classmethod
    def from_json(cls, fields: JsonObject) -> "PromptFormat":
        """Read the `prompt_format.json` of a converted adapter."""
        version = fields["format_version"]
        if version != cls.FORMAT_VERSION:
            raise UnsupportedError(f"The adapter's prompt format has version {version}. Upgrade nemoserve to read it.")
        template = fields["chat_template"]
        add_bos = fields["add_bos"]
        return cls(
            chat_template=text(template) if template else template,
            add_bos=None if add_bos is None else flag(add_bos),
            stops=tuple(texts(fields["stops"])),
        )


def read_prompt_format(config: TrainingConfig, *, spell_bos: bool = True) -> PromptFormat:
    """Read the format that a model was fine-tuned on. Without `spell_bos`, its template never writes the BOS token."""
    if config.get(flag, "data.chat", default=None):
        return _read_chat_format(config)
    return _read_instruction_format(config, spell_bos)


def steerlm_scoring_template() -> str:
    """The format in which SteerLM's reward models see a chat. They score the marker after its last turn."""
    return _with_constants(_CHAT_TEMPLATE, _DEFAULT_CHAT_MARKERS) + "{{- '<extra_id_2>' -}}\n"


def _read_chat_format(config: TrainingConfig) -> PromptFormat:
    markers = {
        name: config.get(text, f"data.chat_prompt_tokens.{name}", default=default)
        for name, default in _DEFAULT_CHAT_MARKERS.items()
    }
    # An answer ends where the next turn starts, because such a model never learned EOS.
    stops = (markers["end_of_turn"] + markers["turn_start"], markers["turn_start"])
    return PromptFormat(
        chat_template=_with_constants(_CHAT_TEMPLATE, markers),
        add_bos=False,  # NeMo's chat dataset ignores the setting.
        stops=tuple(stop for stop in stops if stop),
    )


def _read_instruction_format(config: TrainingConfig, spell_bos: bool) -> PromptFormat:
    """Restate a template such as "Question: {input} Answer: {output}", in which the label is the model's answer."""
    template = config.get(text, "data.train_ds.prompt_template", default=None)
    default_add_bos = None if template is None else False
    add_bos = config.get(flag, "add_bos", "data.train_ds.add_bos", default=default_add_bos)
    label_key = config.get(text, "data.train_ds.label_key", default=None) or "output"

    unescaped = (template or "").replace("\\n", "\n")
    prompt, label, _ = unescaped.partition("{" + label_key + "}")
    around_fields = _TEMPLATE_FIELD.split(prompt)
    has_one_field = len(around_fields) == 2
    if not label or not has_one_field:  # A message cannot fill several fields. Completions still work.
        return PromptFormat(add_bos=add_bos)

    before, after = around_fields
    constants = {
        "before": before,
        "after": after.rstrip(" "),  # The space before the label belongs to the answer's first token.
        "add_bos": bool(add_bos and spell_bos),
    }
    return PromptFormat(_with_constants(_INSTRUCTION_TEMPLATE, constants), add_bos)


def _with_constants(template: str, constants: Mapping[str, object]) -> str:
    """Define variables at the top of a template. They are written as literals, so no recorded text is read as Jinja."""
    lines = [f"{{%- set {name} = {json.dumps(value, ensure_ascii=False)} -%}}\n" for name, value in constants.items()]
    return "".join(lines) + template
